"""Sampling that goes on as frames arrive, for as long as they do. Axes are those of `state`."""

import abc
import dataclasses
import functools
import gc
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from jaxtyping import Float, Int

from unitjax.backend.sharding import EVERYWHERE
from unitjax.data.batching.collate import window_shift
from unitjax.data.batching.targets import TURN_SPANS
from unitjax.decode import sampling
from unitjax.decode.driver import Driver
from unitjax.decode.options import SamplingOptions
from unitjax.decode.rules import Holds, Rules, track_holds
from unitjax.decode.state import Cache, Hypotheses, Model, Prompts, Start, frames_at
from unitjax.models.ensembles import Prediction
from unitjax.models.layers.cache import Slots, ring_size
from unitjax.models.parameters import Params

_CATCH_UP = 16  # frames that the next window reads in one pass, and spare slots for guesses


class Streamed(NamedTuple):
    """A stretch of a stream."""

    frames: Int[np.ndarray, "C T"]
    turns: Float[np.ndarray, "C T spans"]  # log-odds; zeros if the model predicts none


class _Ring(NamedTuple):
    """A model whose cache holds frame t in slot t, counting round. Its `Cache` also records the turn predictions."""

    model: Model
    context: Array | int  # the frames that each one attends to
    offset: Array | int  # the frame at position 0

    def empty_cache(self, rows: int, channels: int, slots: int) -> Cache:
        return self.model.empty_cache(rows, channels, slots), jnp.zeros((channels, slots, len(TURN_SPANS)))

    def step(
        self, tokens: Array, positions: Array, cache: Cache, write: Array, visible: Array
    ) -> tuple[Prediction, Cache]:
        """A frame's time decides its slot and what it sees, whatever `write` and `visible` say."""
        (cache, turns), times = cache, positions + self.offset
        prediction, cache = self.model.step(tokens, times, cache, *Slots.in_ring(times, turns.shape[1], self.context))
        if prediction.turns is not None:
            turns = turns.at[:, positions[0]].set(prediction.turns[0], unique_indices=True)
        return prediction, (cache, turns)


class StreamPrograms:
    """The compiled programs that all of a model's streams share."""

    def __init__(self, driver: Driver):
        compiled = functools.partial(jax.jit, out_shardings=NamedSharding(driver.mesh, EVERYWHERE))

        def empty(params: list[Params], channels: int, slots: int) -> Cache:
            return _Ring(driver.bind(params, {}, driver.rules), slots, 0).empty_cache(1, channels, slots)

        def extend(
            cache: Cache, params: list[Params], rules: Rules, prompts: Prompts, state: Hypotheses, *rest: Any
        ) -> Any:
            context, offset, seed, frame_seeds, top_p, top_k = rest
            model, start = _Ring(driver.bind(params, {}, rules), context, offset), Start(state, jnp.zeros(()), cache)
            key = jax.random.key(seed)
            state, cache = sampling.sample(model, prompts, rules, start, key, frame_seeds, top_k=top_k, top_p=top_p)
            return state.frames[0, 0], state.holds, cache[1], cache

        def read(
            cache: Cache, params: list[Params], rules: Rules, frames: Array, holds: Holds, first: Array, count: Array
        ) -> Any:
            model, positions = _Ring(driver.bind(params, {}, rules), frames.shape[-1], 0), first + jnp.arange(_CATCH_UP)
            tokens, earlier = (frames_at(frames[None], positions[None] - back, rules.start) for back in (1, 2))
            prediction, cache = model.step(tokens, positions[None], cache, positions, positions)
            holds = track_holds(holds, tokens != earlier, prediction.durations, positions[None], rules)
            return holds.after(count[None]), cache

        self.empty = compiled(empty, static_argnums=(1, 2))
        self.extend = compiled(extend, donate_argnums=0, static_argnums=10)
        self.read = compiled(read, donate_argnums=0)
        self.driver = driver
        self.warm: set[Hashable] = set()  # the kinds of stream for which these have run


class Stream(abc.ABC):
    """One endless sample. It keeps a window of the latest frames, and a subclass makes room when that is full."""

    def __init__(self, programs: StreamPrograms, context: int, options: SamplingOptions):
        self._programs, self._params = programs, programs.driver.params
        self._options, self._rules = options, programs.driver.rules_for(options)
        self._context, self._channels = context, len(self._rules.allowed)
        self._slots = ring_size(context, _CATCH_UP)
        self._allocate()
        self._reset()
        kind = type(self), context, jax.tree.structure((self._rules, options.top_p)), options.top_k
        if kind not in programs.warm:
            # The programs are compiled and run, and the garbage of that collected, before anybody waits for an answer.
            self._warm_up()
            self._reset()
            gc.collect()
            programs.warm.add(kind)

    def set_temperature(self, temperature: float) -> None:
        """Changes the temperature of all channels, from the next frame on."""
        self._rules = self._programs.driver.rules_for(dataclasses.replace(self._options, temperature=temperature))

    def push(self, given: np.ndarray) -> Streamed:
        """Takes frames [C, T], negative where the model chooses, and returns them filled in."""
        parts = [Streamed(given[:, :0], np.zeros((self._channels, 0, len(TURN_SPANS)), np.float32))]
        while given.shape[1]:
            room = self._make_room()
            parts.append(self._extend(given[:, :room]))
            given = given[:, room:]
        return Streamed(*(np.concatenate(each, 1) for each in zip(*parts, strict=True)))

    @abc.abstractmethod
    def _make_room(self) -> int:
        """Moves the window on if it is full, and returns how many more frames it takes."""

    def _allocate(self) -> None:
        self._cache = self._empty_cache()

    def _empty_cache(self) -> Cache:
        return self._programs.empty(self._params, self._channels, self._slots)

    def _reset(self) -> None:
        self._frames = np.zeros((self._channels, self._slots), np.int32)
        self._length = self._offset = 0
        self._holds = Holds(*np.zeros((2, 1, 1, self._channels, 1), np.int32))
        self._frame_seeds = sampling.FrameSeeds(np.zeros(1))

    def _warm_up(self) -> None:
        self._extend(self._frames[:, :1])

    def _extend(self, new: np.ndarray) -> Streamed:
        (channels, slots), start, end = self._frames.shape, self._length, self._length + new.shape[1]
        given, frame_seeds = np.full((1, channels, slots), -1, np.int32), np.zeros((1, 1, slots), np.uint32)
        given[0, :, start:end], frame_seeds[0, :, start:end] = new, self._frame_seeds(new)
        prompts: Any = Prompts(given, np.int32([start]), np.int32([end]))  # type: ignore[arg-type]
        past = np.arange(slots)[None, None] < start
        state: Any = Hypotheses(self._frames[None, None], np.int32([[start]]), self._holds, past)  # type: ignore[arg-type]
        rest = self._context, self._offset, self._options.seed, frame_seeds, self._options.top_p, self._options.top_k
        *result, self._cache = self._programs.extend(self._cache, self._params, self._rules, prompts, state, *rest)
        (self._frames, self._holds, turns), self._length = jax.device_get(result), end
        return Streamed(self._frames[:, start:end], turns[:, start:end])

    def _drop_frames(self, count: int) -> None:
        self._frames = np.pad(self._frames[:, count:], ((0, 0), (0, count)), "edge")
        self._length -= count


class RingStream(Stream):
    """For relative positions. Each frame attends to the `context` latest ones, and takes the slot of an older one."""

    def _make_room(self) -> int:
        limit = self._slots - _CATCH_UP
        if self._length == limit:
            self._drop_frames(shift := window_shift(limit))
            self._offset += shift
            self._holds = self._holds._replace(until=self._holds.until - shift)
        return limit - self._length


class SwappingStream(Stream):
    """For absolute positions, with which a cache cannot slide.

    While the second half of a window fills, it is also read into a second cache as the first half of the next window,
    a few frames at a time. The two then swap.
    """

    _next_cache: Cache
    _next_holds: Holds

    def _make_room(self) -> int:
        if self._length == self._context:
            self._catch_up()
            self._cache, self._next_cache = self._next_cache, self._cache
            self._drop_frames(window_shift(self._context))
            # Durations are predicted anew in the new window, as they are when a prompt is read into it.
            self._holds = jax.tree.map(lambda x: x[None], self._next_holds)
            self._next_holds, self._next_length = jax.tree.map(np.zeros_like, self._next_holds), 0
        return self._context - self._length

    def _allocate(self) -> None:
        self._cache, self._next_cache = self._empty_cache(), self._empty_cache()

    def _reset(self) -> None:
        super()._reset()
        self._next_holds, self._next_length = Holds(*np.zeros((2, 1, self._channels, 1), np.int32)), 0

    def _warm_up(self) -> None:
        super()._warm_up()
        self._catch_up()

    def _extend(self, new: np.ndarray) -> Streamed:
        streamed = super()._extend(new)
        while self._unread() >= _CATCH_UP:
            self._catch_up()
        return streamed

    def _unread(self) -> int:
        return max(self._length - window_shift(self._context), 0) - self._next_length

    def _catch_up(self) -> None:
        frames, count = np.roll(self._frames, -window_shift(self._context), 1), min(_CATCH_UP, self._unread())
        inputs = frames, self._next_holds, self._next_length, count
        holds, self._next_cache = self._programs.read(self._next_cache, self._params, self._rules, *inputs)
        self._next_holds, self._next_length = jax.device_get(holds), self._next_length + count
