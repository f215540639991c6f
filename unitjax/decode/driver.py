"""The host's side of decoding: it compiles sampling and beam search for a model, and runs them on batches.

`continuation` and `sequences` only decide what goes in each batch.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import cast

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from unitjax.backend.sharding import AcrossRows, unstack
from unitjax.data.batching.collate import Arrays
from unitjax.decode import sampling
from unitjax.decode.beam import Found, beam_search
from unitjax.decode.options import DecodeOptions, SamplingOptions
from unitjax.decode.rules import Rules
from unitjax.decode.state import Model, PromptedModel, Prompts, Start, blank_start, read_prompts
from unitjax.models.losses import Inputs
from unitjax.models.parameters import Params

Bind = Callable[[list[Params], Inputs, Rules], Model]
"""Makes the model inside a compiled program, from its members' parameters, the batch and the rules' temperatures."""

_GREEDY_TEMPERATURE = 1e-4  # dividing by much less would overflow a softmax


class Driver:
    """A batch has the arrays of `Prompts`, for sampling "frame_seeds", and whatever the model itself reads.

    The first `prefill` frames of each row are read in one pass. Without any, the cache starts with `slots` empty slots.
    """

    def __init__(self, bind: Bind, params: list[Params], rules: Rules, mesh: Mesh):
        self.bind, self.params, self.rules, self.mesh = bind, params, rules, mesh
        self.sample_batch = AcrossRows(self._sample, mesh, static=("prefill", "slots", "top_k", "chunk"))
        self.search_batch = AcrossRows(self._search, mesh, static=("prefill", "slots", "beam"))

    def sample(
        self, batch: Arrays, rules: Rules, options: DecodeOptions, *, chunk: int, prefill: int = 0, slots: int = 0
    ) -> np.ndarray:
        """Frames [row, sample, channel, time]. A pass scores `chunk` frames."""
        shared = self.params, rules, options.seed, options.top_p
        return self.sample_batch(batch, *shared, prefill=prefill, slots=slots, top_k=options.top_k, chunk=chunk)

    def search(self, batch: Arrays, rules: Rules, beam: int, *, prefill: int = 0, slots: int = 0) -> list[Found]:
        """The beams of each row."""
        found = self.search_batch(batch, self.params, rules, prefill=prefill, slots=slots, beam=beam)
        return unstack(found, len(batch["given"]))

    def rules_for(self, options: SamplingOptions) -> Rules:
        """The model's rules under a call's options. A temperature at or near 0 makes its channel greedy."""
        given = options.temperature
        by_channel = [value for _, value in sorted(given.items())] if isinstance(given, Mapping) else given
        temperature = np.broadcast_to(np.asarray(by_channel, np.float32), len(self.rules.allowed))
        greedy = temperature <= _GREEDY_TEMPERATURE
        return dataclasses.replace(
            self.rules,
            temperature=np.where(greedy, 1, temperature),
            greedy=greedy if greedy.any() else None,
            **options.rule_settings(),
        )

    def _sample(
        self,
        batch: Inputs,
        params: list[Params],
        rules: Rules,
        seed: Array,
        top_p: Array | None,
        *,
        prefill: int,
        slots: int,
        top_k: int | None,
        chunk: int,
    ) -> Array:
        frame_seeds, key = batch["frame_seeds"], jax.random.key(seed)
        model, prompts, start = self._begin(batch, params, rules, frame_seeds.shape[1], prefill, slots)
        samples, _ = sampling.sample(
            model, prompts, rules, start, key, frame_seeds, top_k=top_k, top_p=top_p, chunk=chunk
        )
        return samples.frames

    def _search(
        self, batch: Inputs, params: list[Params], rules: Rules, *, prefill: int, slots: int, beam: int
    ) -> Found:
        model, prompts, start = self._begin(batch, params, rules, beam, prefill, slots)
        return beam_search(model, prompts, rules, start)

    def _begin(
        self, batch: Inputs, params: list[Params], rules: Rules, hypotheses: int, prefill: int, slots: int
    ) -> tuple[Model, Prompts, Start]:
        model = self.bind(params, batch, rules)
        prompts = Prompts(batch["given"], batch["known"], batch["total"], batch.get("shortest"))
        if prefill:
            return model, prompts, read_prompts(cast(PromptedModel, model), prompts, rules, hypotheses, prefill)
        rows, channels, _ = prompts.given.shape
        return model, prompts, blank_start(prompts, hypotheses, model.empty_cache(rows, channels, slots), slots)
