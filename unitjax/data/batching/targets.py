"""Dense targets for dialogue: the next unit, where a run of one unit starts, how long it lasts, and who speaks next."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from unitjax.data.formats.dictionary import EOS, PAD
from unitjax.data.shapes import Frames

TURN_SPANS = {"now": (0.0, 0.6), "future": (0.6, 2.0)}  # seconds ahead, as in Voice Activity Projection


def run_targets(
    source: Frames, target: Frames, overrun: Int[np.ndarray, "B C"] | None = None, *, delayed: bool, cap: int | None
) -> dict[str, Shaped[np.ndarray, "B C T"]]:
    """The source and target, with the masks and durations of their runs (repeats of one unit).

    "scored" marks real frames and "edge" the first frame of each run. "duration" is the run's length at
    the place where it is predicted, and 0 elsewhere. A row's last run is `overrun` frames longer than it looks.
    """
    scored = target != PAD
    change = np.ones(target.shape, bool)
    change[..., 1:] = target[..., 1:] != target[..., :-1]
    edge = change & scored
    edge[..., 1:] &= scored[..., :-1] | (target != source)[..., 1:]  # a run that began in the context is not new
    starts = np.flatnonzero(change)
    duration = np.zeros(target.shape, np.int32)
    duration.reshape(-1)[starts] = np.diff(starts, append=target.size)
    if overrun is not None:
        rows, channels = np.indices(overrun.shape)
        duration[rows, channels, -1 - edge[..., ::-1].argmax(-1)] += overrun
    duration *= edge
    if cap is not None:
        np.minimum(duration, cap, out=duration)
    if delayed:  # an edge on a row's last frame has no later place, and is left out
        duration[..., 1:] = duration[..., :-1] * scored[..., 1:]
        duration[..., 0] = 0
    return {"source": source, "target": target, "scored": scored, "edge": edge, "duration": duration}


@dataclasses.dataclass(frozen=True)
class TurnTargets:
    """The targets of turn prediction: for each frame, the share of speech in each of the `TURN_SPANS` from it on."""

    silent_ids: tuple[int, ...]
    speakers: Bool[np.ndarray, " C"]  # false for a side channel
    frame_rate: float

    @property
    def reach(self) -> int:
        """How many frames a target looks ahead."""
        return max(end for _, end in self._spans().values())

    def __call__(self, frames: Frames) -> dict[str, Float[np.ndarray, "B C T"]]:
        """The targets of all but the last `reach` frames. One that lies past the end of a line is -1."""
        time = frames.shape[-1] - self.reach
        speech, ends = (
            np.pad(mask.cumsum(-1, dtype=np.int32), ((0, 0), (0, 0), (1, 0)))
            for mask in (~np.isin(frames, self.silent_ids), frames == EOS)
        )
        targets = {}
        for name, (start, end) in self._spans().items():
            shares = (speech[..., end : end + time] - speech[..., start : start + time]) / (end - start)
            known = (ends[..., end : end + time] == ends[..., :time]) & self.speakers[:, None]
            targets[name] = np.where(known, shares, -1).astype(np.float32)
        return targets

    def _spans(self) -> dict[str, tuple[int, int]]:
        starts = {name: round(start * self.frame_rate) for name, (start, _) in TURN_SPANS.items()}
        return {name: (at, max(round(TURN_SPANS[name][1] * self.frame_rate), at + 1)) for name, at in starts.items()}
