"""What sampling and beam search share: reading the prompt, and feeding the model a chunk of frames.

Axes: B rows, K hypotheses of a row, C channels, T frames, W a chunk's positions, S cache slots, V units.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from unitjax.backend.runtime import backend_type
from unitjax.decode.rules import Holds, Rules, repeats_ngram, restrict, track_holds
from unitjax.models.ensembles import Prediction

Cache = Any  # the model's own tree of arrays


class Model(Protocol):
    """All that decoding knows of a model."""

    def step(
        self, tokens: Array, positions: Array, cache: Cache, write: Array, visible: Array
    ) -> tuple[Prediction, Cache]:
        """Reads tokens [B, C, n] into the slots `write` [B, n]; each attends to its `visible` [B, n, S]."""

    def empty_cache(self, rows: int, channels: int, slots: int) -> Cache:
        """A cache in which nothing has been read."""


class PromptedModel(Model, Protocol):
    """A model that can also read a prompt in one pass."""

    def prefill(self, tokens: Array, slots: int) -> tuple[Prediction, Cache]:
        """Reads tokens [B, C, position] into the first slots of a new cache."""


class Prompts(NamedTuple):
    """What is given of each row, and how long it is to become."""

    given: Int[Array, "B C T"]  # negative where the model chooses
    known: Int[Array, " B"]  # how many frames at the start are given on every channel
    total: Int[Array, " B"]  # frames to end with, or at most
    shortest: Int[Array, " B"] | None = None  # frames before the model may choose to end


class Hypotheses(NamedTuple):
    """The samples or beams so far."""

    frames: Int[Array, "B K C T"]  # past `length`, a guess
    length: Int[Array, "B K"]  # frames decided; the last of them has not been read yet
    holds: Holds  # [B, K, C, 1]
    visible: Bool[Array, "B K S"]  # the slots that hold its past


class Start(NamedTuple):
    """What a decoding loop begins with."""

    state: Hypotheses
    scores: Float[Array, "B C T"]  # the log-probabilities of the frames read so far
    cache: Cache


class Chunk(NamedTuple):
    """The model's answer at W positions, of which the caller keeps some."""

    scores: Float[Array, "B K C W V"]  # with the rules applied
    holds: Holds  # [B, K, C, 1 + W]
    slots: Int[Array, "B K W"]


def repeat_passes[T](
    unfinished: Callable[[T], Array], extend: Callable[[T], T], state: T, per_check: int | None = None
) -> T:
    """A while loop that may test its condition only once in several passes, by default as suits the hardware.

    A pass past the end must change no result. A GPU waits for the host at each test, but not in a loop of known length.
    """
    per_check = per_check or backend_type().passes_per_check

    innermost = functools.partial(jax.named_call, name="passes")  # as profiles and compiled programs show that loop
    if per_check == 1:
        return innermost(lax.while_loop)(unfinished, extend, state)
    several = functools.partial(innermost(lax.fori_loop), 0, per_check, lambda _, state: extend(state))
    return lax.while_loop(unfinished, several, state)


def frames_at(frames: Array, times: Array, start: int) -> Array:
    """Frames [..., C, T] at `times` [..., W], and the start symbol before time 0."""
    times = times[..., None, :]
    return jnp.where(times < 0, start, jnp.take_along_axis(frames, jnp.maximum(times, 0), -1, mode="clip"))


def blank_start(prompts: Prompts, hypotheses: int, cache: Cache, slots: int) -> Start:
    """A start at which nothing has been read. A row that outgrows the `slots` of `cache` stops short of its end."""
    rows, channels, _ = prompts.given.shape
    nothing = jnp.zeros((rows, channels, 1), jnp.int32)
    one = Hypotheses(
        jnp.maximum(prompts.given, 0), nothing[:, 0, 0], Holds(nothing, nothing), jnp.zeros((rows, slots), bool)
    )
    return Start(_repeated(one, hypotheses), jnp.zeros(prompts.given.shape), cache)


def read_prompts(model: PromptedModel, prompts: Prompts, rules: Rules, hypotheses: int, width: int) -> Start:
    """Prefills `width` positions in one pass, into as many slots as the prompts have frames."""
    rows, channels, slots = prompts.given.shape
    frames = jnp.maximum(prompts.given, 0)
    inputs = jnp.pad(frames[..., :width], ((0, 0), (0, 0), (2, 0)), constant_values=rules.start)
    prediction, cache = model.prefill(inputs[..., 1:-1], slots)

    nothing = jnp.zeros((rows, channels, 1), jnp.int32)
    starts_run = inputs[..., 1:-1] != inputs[..., :-2]
    holds = track_holds(Holds(nothing, nothing), starts_run, prediction.durations, jnp.arange(width), rules)
    known = jnp.arange(slots) < prompts.known[:, None]
    scores = jnp.take_along_axis(prediction.log_probs, frames[..., :width, None], -1)[..., 0]
    scores = jnp.where(known[:, None], jnp.pad(scores, ((0, 0), (0, 0), (0, slots - width))), 0)
    one = Hypotheses(frames, prompts.known, holds.after(prompts.known), known)
    return Start(_repeated(one, hypotheses), scores, cache)


def read_chunk(
    model: Model, prompts: Prompts, rules: Rules, state: Hypotheses, cache: Cache, width: int
) -> tuple[Chunk, Cache]:
    """Feeds each hypothesis its last decided frame and the `width` - 1 frames that stand after it."""
    (rows, hypotheses, channels, _), slots = state.frames.shape, state.visible.shape[-1]
    positions = state.length[..., None] + jnp.arange(width)
    inputs = frames_at(state.frames, positions - 1, rules.start)

    # The lowest slots that no hypothesis sees: those of dropped beams and wrong guesses are used again.
    unused = ~state.visible.any(1)
    write = lax.top_k(jnp.where(unused, -jnp.arange(slots, dtype=jnp.float32), -jnp.inf), hypotheses * width)[1]
    own = write.reshape(rows, hypotheses, width)
    visible = jnp.stack([_with_slots(state.visible, own[..., : i + 1]) for i in range(width)], 2)
    prediction, cache = model.step(
        inputs.swapaxes(1, 2).reshape(rows, channels, -1),
        positions.reshape(rows, -1),
        cache,
        write,
        visible.reshape(rows, -1, slots),
    )
    log_probs, durations = jax.tree.map(
        lambda x: x.reshape(rows, channels, hypotheses, width, *x.shape[3:]).swapaxes(1, 2),
        (prediction.log_probs, prediction.durations),
    )

    starts_run = inputs != frames_at(state.frames, positions - 2, rules.start)
    holds = track_holds(state.holds, starts_run, durations, positions, rules)
    forced = frames_at(prompts.given[:, None], positions, rules.start)
    if durations is not None:
        forced = jnp.where((forced < 0) & (positions[:, :, None] < holds.until[..., 1:]), inputs, forced)
    allowed = jnp.asarray(rules.allowed)[:, None]
    if rules.no_repeat_ngram_size:
        repeats = functools.partial(
            repeats_ngram, size=rules.no_repeat_ngram_size, vocabulary=allowed.shape[-1], by_runs=not rules.may_end
        )
        allowed &= ~jnp.vectorize(repeats, signature="(t),()->(v)")(state.frames[..., None, :], positions[:, :, None])
    if prompts.shortest is not None:
        too_soon = (positions < prompts.shortest[:, None, None])[:, :, None, :, None]
        allowed &= ~(too_soon & (jnp.arange(allowed.shape[-1]) == rules.end))
    if rules.penalty is not None:
        log_probs -= rules.penalty
    scores = restrict(log_probs, allowed, forced)
    if rules.greedy is not None:
        staying = rules.stops & (inputs[..., None] == jnp.arange(scores.shape[-1]))
        beaten = ~staying & (scores < jnp.where(staying, -jnp.inf, scores).max(-1, keepdims=True))
        scores = jnp.where(rules.greedy[:, None, None] & beaten, -jnp.inf, scores)
    return Chunk(scores, holds, own), cache


def has_room(state: Hypotheses) -> Array:
    """Whether each row [B, 1] has the slots for one more frame."""
    return (~state.visible.any(1)).sum(-1, keepdims=True) >= state.length.shape[1]


def advance(state: Hypotheses, chunk: Chunk, chosen: Array, count: Array, total: Array) -> Hypotheses:
    """Keeps the first `count` [B, K] of a chunk's positions, whose frames are `chosen` [B, K, C, W]."""
    kept = jnp.arange(chosen.shape[-1]) < count[..., None]
    length = state.length + count
    visible = _with_slots(state.visible, jnp.where(kept, chunk.slots, -1))
    unfinished = length < total[:, None]  # a finished hypothesis gives its slots up, and costs no more attention
    frames = write_frames(state.frames, chosen, state.length)
    return Hypotheses(frames, length, chunk.holds.after(count), visible & unfinished[..., None])


def write_frames(frames: Array, new: Array, start: Array) -> Array:
    """Puts `new` [B, K, C, W] into `frames` from time `start` [B, K] on, and its last frame over all the rest."""
    offset = jnp.arange(frames.shape[-1]) - start[..., None, None]
    for index in range(new.shape[-1]):
        frames = jnp.where(offset >= index, new[..., index, None], frames)
    return frames


def _repeated(one: Hypotheses, hypotheses: int) -> Hypotheses:
    return jax.tree.map(lambda x: jnp.repeat(x[:, None], hypotheses, 1), one)


def _with_slots(visible: Array, slots: Array) -> Array:
    for index in range(slots.shape[-1]):
        visible |= jnp.arange(visible.shape[-1]) == slots[..., index, None]
    return visible
