"""Dense targets for dialogue: the next unit, where a run of one unit starts, and how long it lasts."""

import numpy as np
from jaxtyping import Int, Shaped

from unitjax.data.formats.dictionary import PAD
from unitjax.data.shapes import Frames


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
