"""Mimi as an encoder. Its units are those of its first codebook, and a frame depends on no later audio."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from unitjax.audio.chunks import ChunkedNetwork
from unitjax.audio.codec import Blocks, Codec
from unitjax.audio.encoder import Encoder, short_name
from unitjax.backend.arrays import product
from unitjax.backend.sharding import local_mesh
from unitjax.core.errors import UserError
from unitjax.data.activity import levels
from unitjax.data.formats.audio import as_floats
from unitjax.data.formats.units import Units
from unitjax.models.layers.causal import StreamState
from unitjax.models.parameters import Params
from unitjax.models.wav2vec import nearest


class CausalEncoder(Encoder):
    """Mimi's encoder and semantic codebook, which also work on live audio."""

    def __init__(self, codec: Codec):
        self._codec, shape = codec, codec.shape
        self.rate, self.hop, self.width = shape.sample_rate, shape.hop, shape.entry_width
        self.units = dataclasses.replace(
            Units.of_centroids(codec.file.codebook(0), codec.name),
            encoder=short_name(codec.name),
            encoder_digest=codec.file.digest,
            frame_rate=shape.frame_rate,
        )

    @property
    def batch_frames(self) -> int:
        rows, frames = self._codec.backend.codec_batch
        return rows * frames * local_mesh().size

    def pieces[K](
        self, streams: Iterable[tuple[K, Blocks]], *, quantize: bool, frames: int | None = None
    ) -> Iterator[tuple[K, np.ndarray, np.ndarray]]:
        network = self._to_units if quantize else self._to_features
        most = None if frames is None else frames // network.frames + 1
        chunks = ((key, itertools.islice(self._codec.chunks(blocks), most)) for key, blocks in streams)
        return network.run(chunks, lambda chunk: levels(chunk.reshape(len(chunk), -1), self.hop))

    def stream(self) -> "UnitStream":
        """Starts encoding live audio, with the results of the whole recording."""
        return UnitStream(self._to_units, self.hop)

    @functools.cached_property
    def _to_units(self) -> ChunkedNetwork:
        return self._network(self.units.centroid_array())

    @functools.cached_property
    def _to_features(self) -> ChunkedNetwork:
        return self._network(None)

    def _network(self, codebook: np.ndarray | None) -> ChunkedNetwork:
        encoder, weights = self._codec.encoder()

        def network(
            params: tuple[Params, Array, Array | None], samples: Array, state: StreamState | None
        ) -> tuple[Array, StreamState]:
            weights, projection, codebook = params
            latent, state = encoder.bind(weights)(samples, state)
            features = product("...d,ed->...e", latent, projection, jnp.float32)
            return features if codebook is None else nearest(features, codebook), state

        params = weights, self._codec.file.semantic_projection(), codebook
        return ChunkedNetwork(network, params, self._codec.backend.codec_batch)


class UnitStream:
    """The units of live audio, each as soon as its frame is whole."""

    def __init__(self, network: ChunkedNetwork, hop: int):
        self._encode, self._hop = network.stream(), hop
        self._held: Float[np.ndarray, "channels time"] | None = None

    def push(self, samples: ArrayLike) -> Int[np.ndarray, "channels frames"]:
        """Takes any number of samples [time] or [time, channel], at the encoder's rate."""
        new = np.atleast_2d(as_floats(samples).T)
        held = new[:, :0] if self._held is None else self._held
        if new.ndim != 2 or len(new) != len(held) or not np.isfinite(new).all():
            raise UserError(f"Pass finite samples [time] or [time, channel], with {len(held)} channel(s).")
        held = np.concatenate([held, new], 1)
        *frames, self._held = np.split(held, range(self._hop, held.shape[1] + 1, self._hop), 1)
        return np.concatenate([np.zeros((len(held), 0), np.int32), *(self._encode(x[:, None]) for x in frames)], 1)
