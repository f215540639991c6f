"""Sampling that goes on as frames arrive, for as long as they do. Axes are those of `state`.

Positions are absolute, so a cache cannot slide. While the second half of a window fills, it is also read
into a second cache as the first half of the next window, a few frames at a time. The two then swap.
"""

import functools
import gc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from unitjax.backend.cpu import SLOT_BLOCK
from unitjax.backend.sharding import EVERYWHERE
from unitjax.data.batching.collate import window_shift
from unitjax.decode import sampling
from unitjax.decode.driver import Driver
from unitjax.decode.options import SamplingOptions
from unitjax.decode.rules import Holds, Rules, track_holds
from unitjax.decode.state import Cache, Hypotheses, Model, Prompts, Start, frames_at
from unitjax.models.parameters import Params

_CATCH_UP = 16  # frames that the next window reads in one pass


class StreamPrograms:
    """What all of a model's streams share. Frame t of a window always has slot t."""

    def __init__(self, driver: Driver):
        compiled = functools.partial(jax.jit, out_shardings=NamedSharding(driver.mesh, EVERYWHERE))

        def bind(params: list[Params], rules: Rules) -> Model:
            return driver.bind(params, {}, jnp.asarray(rules.temperature))

        def empty(params: list[Params], channels: int, slots: int) -> Cache:
            return bind(params, driver.rules).empty_cache(1, channels, slots)

        def extend(
            cache: Cache, params: list[Params], rules: Rules, prompts: Prompts, state: Hypotheses, *draw: Any
        ) -> Any:
            (seed, frame_seeds, top_p, top_k), start = draw, Start(state, jnp.zeros(()), cache)
            key = jax.random.key(seed)
            # A pass past the end would write over the first slots, which the stream still needs.
            state, cache = sampling.sample(
                bind(params, rules),
                prompts,
                rules,
                start,
                key,
                frame_seeds,
                top_k=top_k,
                top_p=top_p,
                passes_per_check=1,
            )
            return state.frames[0, 0], state.holds, cache

        def read(
            cache: Cache, params: list[Params], rules: Rules, frames: Array, holds: Holds, first: Array, count: Array
        ) -> Any:
            positions = first + jnp.arange(_CATCH_UP)[None]
            visible = jnp.arange(frames.shape[-1]) <= positions[..., None]
            tokens, earlier = (frames_at(frames[None], positions - back, rules.start) for back in (1, 2))
            prediction, cache = bind(params, rules).step(tokens, positions, cache, positions, visible)
            holds = track_holds(holds, tokens != earlier, prediction.durations, positions, rules)
            return holds.after(count[None]), cache

        self.empty = compiled(empty, static_argnums=(1, 2))
        self.extend = compiled(extend, donate_argnums=0, static_argnums=8)
        self.read = compiled(read, donate_argnums=0)


class Stream:
    def __init__(
        self, programs: StreamPrograms, params: list[Params], rules: Rules, context: int, options: SamplingOptions
    ):
        self._programs, self._params, self._rules, self._options = programs, params, rules, options
        self._context, self._shift = context, window_shift(context)
        channels, slots = len(rules.allowed), -(-(context + _CATCH_UP) // SLOT_BLOCK) * SLOT_BLOCK
        self._cache, self._next_cache = (programs.empty(params, channels, slots) for _ in range(2))
        # Both programs are compiled and run, and the garbage of that collected, before anybody waits for an answer.
        self._reset(channels, slots)
        self._extend(self._frames[:, :1])
        self._catch_up()
        jax.block_until_ready(self._next_cache)
        self._reset(channels, slots)
        gc.collect()

    def _reset(self, channels: int, slots: int) -> None:
        self._frames = np.zeros((channels, slots), np.int32)
        self._length = self._next_length = 0
        self._holds = Holds(*np.zeros((2, 1, 1, channels, 1), np.int32))
        self._next_holds = Holds(*np.zeros((2, 1, channels, 1), np.int32))
        self._frame_seeds = sampling.FrameSeeds(np.zeros(1))

    def push(self, given: np.ndarray) -> np.ndarray:
        """Frames [C, T], negative where the model chooses, with those filled in."""
        parts = [given[:, :0]]
        while given.shape[1]:
            if self._length == self._context:
                self._swap()
            room = self._context - self._length
            parts.append(self._extend(given[:, :room]))
            given = given[:, room:]
            while self._length - self._shift - self._next_length >= _CATCH_UP:
                self._catch_up()
        return np.concatenate(parts, 1)

    def _extend(self, new: np.ndarray) -> np.ndarray:
        (channels, slots), start, end = self._frames.shape, self._length, self._length + new.shape[1]
        given, frame_seeds = np.full((1, channels, slots), -1, np.int32), np.zeros((1, 1, slots), np.uint32)
        given[0, :, start:end], frame_seeds[0, :, start:end] = new, self._frame_seeds(new)
        prompts: Any = Prompts(given, np.int32([start]), np.int32([end]))  # type: ignore[arg-type]
        past = np.arange(slots)[None, None] < start
        state: Any = Hypotheses(self._frames[None, None], np.int32([[start]]), self._holds, past)  # type: ignore[arg-type]
        draw = self._options.seed, frame_seeds, self._options.top_p, self._options.top_k
        *result, self._cache = self._programs.extend(self._cache, self._params, self._rules, prompts, state, *draw)
        (self._frames, self._holds), self._length = jax.device_get(result), end
        return self._frames[:, start:end].copy()

    def _catch_up(self) -> None:
        frames = np.roll(self._frames, -self._shift, 1)
        count = min(_CATCH_UP, max(self._length - self._shift, 0) - self._next_length)
        inputs = frames, self._next_holds, self._next_length, count
        holds, self._next_cache = self._programs.read(self._next_cache, self._params, self._rules, *inputs)
        self._next_holds, self._next_length = jax.device_get(holds), self._next_length + count

    def _swap(self) -> None:
        self._catch_up()
        self._cache, self._next_cache = self._next_cache, self._cache
        self._frames = np.pad(self._frames[:, self._shift :], ((0, 0), (0, self._shift)), "edge")
        # Durations are predicted anew in the new window, as they are when a prompt is read into it.
        self._holds = jax.tree.map(lambda x: x[None], self._next_holds)
        self._next_holds = jax.tree.map(np.zeros_like, self._next_holds)
        self._length, self._next_length = self._length - self._shift, 0
