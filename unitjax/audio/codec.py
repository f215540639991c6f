"""Mimi's two halves with their weights, ready to run over audio of any length."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float

from unitjax.audio.chunks import ChunkedNetwork
from unitjax.backend import runtime
from unitjax.backend.plain import Backend
from unitjax.data.batching.collate import overlapping
from unitjax.interop import hub
from unitjax.interop.mimi import MimiFile, is_mimi
from unitjax.models.layers.causal import StreamState
from unitjax.models.mimi import MimiDecoder, MimiEncoder, MimiQuantizer
from unitjax.models.parameters import AbstractModel, Params

Blocks = Iterable[Float[np.ndarray, "channels time"]]


class Codec:
    """Mimi, from a Hugging Face name or folder. A half is read only when it is used."""

    def __init__(self, name: str, backend: Backend):
        self.file, self.name, self.backend = MimiFile(hub.model_folder(name)), name, backend
        self.shape = self.file.shape

    def encoder(self) -> tuple[AbstractModel[MimiEncoder], Params]:
        return self._part(MimiEncoder, self.file.encoder())

    def decoder(self) -> tuple[AbstractModel[MimiDecoder], Params]:
        return self._part(MimiDecoder, self.file.decoder())

    def chunks(self, blocks: Blocks) -> Iterator[Float[np.ndarray, "channels frames hop"]]:
        """Audio as the chunks that the encoder reads. What follows the last whole frame is dropped."""
        hop = self.shape.hop
        for samples, kept in overlapping(blocks, self.backend.codec_batch[1], 0, hop, hop):
            yield samples[:, : kept.stop * hop].reshape(len(samples), -1, hop)

    def latents[K](self, streams: Iterable[tuple[K, Blocks]]) -> Iterator[tuple[K, Float[np.ndarray, "C T D"]]]:
        """The quantised latents that the decoder takes, a chunk at a time, each with its stream's key."""
        for key, latents, _ in self._to_latents.run((key, self.chunks(blocks)) for key, blocks in streams):
            yield key, latents

    @functools.cached_property
    def _to_latents(self) -> ChunkedNetwork:
        encoder, encoder_params = self.encoder()
        quantizer, quantizer_params = self._part(MimiQuantizer, self.file.quantizer())

        def network(params: list[Params], samples: Array, state: StreamState | None) -> tuple[Array, StreamState]:
            latent, state = encoder.bind(params[0])(samples, state)
            return quantizer.bind(params[1])(latent)[0], state

        return ChunkedNetwork(network, [encoder_params, quantizer_params], self.backend.codec_batch)

    def _part(self, network: type, params: Params) -> tuple[AbstractModel[Any], Params]:
        abstract_model = AbstractModel(lambda rngs: network(self.shape, self.backend, rngs))
        abstract_model.check(params, self.name)
        params = abstract_model.for_inference(params)
        runtime.release_free_memory()
        return abstract_model, params


def is_codec(name: str) -> bool:
    """Whether an encoder's name or folder is that of Mimi."""
    return not Path(name).expanduser().is_file() and is_mimi(hub.model_folder(name, [hub.CONFIG]))
