"""What may come next: small functions from scores to scores.

Position p has frame p - 1 as its input and scores frame p. Arrays end in [channel, position] or
[channel, position, unit].
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rules:
    """The constraints and settings that decide a frame, besides the model's scores."""

    allowed: Array | np.ndarray  # [channel, unit]: what the model may choose
    temperature: Array | np.ndarray | float = 1.0  # [channel]: the model divides its logits by this
    duration_temperature: Array | float = 1.0
    penalty: Array | np.ndarray | None = None  # [unit]: taken off the scores
    greedy: Array | np.ndarray | None = None  # [channel]: those that take only their likeliest unit
    start: int = dataclasses.field(default=0, metadata={"static": True})  # the input at position 0
    end: int = dataclasses.field(default=0, metadata={"static": True})
    may_end: bool = dataclasses.field(default=False, metadata={"static": True})  # by `end` on the first channel
    delayed: bool = dataclasses.field(default=True, metadata={"static": True})
    stops: bool = dataclasses.field(default=False, metadata={"static": True})  # whether a run ends is drawn apart
    no_repeat_ngram_size: int = dataclasses.field(default=0, metadata={"static": True})


class Holds(NamedTuple):
    """How long each channel must stay on its unit, by the predicted duration."""

    until: Array  # the first frame at which the channel may choose again
    duration: Array  # what was predicted at this position

    def after(self, count: Array) -> "Holds":
        """The holds once `count` positions are kept, of those that `track_holds` gave."""
        return Holds(*(jnp.take_along_axis(x, count[..., None, None], -1) for x in self))


def track_holds(before: Holds, starts_run: Array, durations: Array | None, positions: Array, rules: Rules) -> Holds:
    """The state before a chunk and at each of its positions. A run's own prediction alone decides its hold."""
    if durations is None:
        durations = jnp.zeros(starts_run.shape)
    rounded = jnp.clip(jnp.round(durations / rules.duration_temperature), 1, 2**30).astype(jnp.int32)
    duration = jnp.concatenate([before.duration, rounded], -1)
    own = duration[..., 1:] if rules.delayed else duration[..., :-1]
    ends = jnp.concatenate([before.until, positions[..., None, :] - 1 + own], -1)
    latest = lax.cummax(jnp.where(starts_run, jnp.arange(1, ends.shape[-1]), 0), axis=ends.ndim - 1)
    return Holds(jnp.concatenate([before.until, jnp.take_along_axis(ends, latest, -1)], -1), duration)


def restrict(scores: Array, allowed: Array, forced: Array) -> Array:
    """Leaves only the `forced` unit where there is one (0 or more), and elsewhere the allowed units."""
    forced = forced[..., None]
    return jnp.where(jnp.where(forced >= 0, jnp.arange(scores.shape[-1]) == forced, allowed), scores, -jnp.inf)


def repeats_ngram(frames: Array, length: Array, size: int, vocabulary: int, by_runs: bool = True) -> Array:
    """Which units would, after one channel's first `length` frames, complete `size` runs (or frames) seen before."""
    time = len(frames)
    starts = jnp.arange(time) < length
    if by_runs:
        starts &= frames != jnp.concatenate([jnp.array([-1]), frames[:-1]])
    count = starts.sum()
    runs = jnp.full(time + size, -1).at[jnp.where(starts, starts.cumsum() - 1, time + size)].set(frames, mode="drop")
    matches = jnp.arange(time) + size <= count
    for offset in range(size - 1):
        matches &= runs[offset : offset + time] == runs[count - size + 1 + offset]
    completions = jnp.where(matches, runs[size - 1 : size - 1 + time], vocabulary)
    repeats = jnp.zeros(vocabulary, bool).at[completions].set(True, mode="drop")
    if by_runs:
        repeats &= jnp.arange(vocabulary) != runs[count - 1]  # staying on a unit starts no run
    return repeats
