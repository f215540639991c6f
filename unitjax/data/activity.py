"""Who is speaking in each frame, judged by loudness."""

from collections.abc import Iterable

import numpy as np

from unitjax.core.errors import Unreadable
from unitjax.data.formats.units import FRAME_RATE
from unitjax.data.recordings import Recording

_ABOVE_NOISE, _BELOW_PEAK, _QUIETEST = 10, 30, -65  # decibels; the last against full scale
_RATE = 16_000


def levels(samples: np.ndarray, hop: int) -> np.ndarray:
    """Samples [channel, time] to decibels [channel, frame]. A constant offset is no sound."""
    frames = samples[:, : samples.shape[1] // hop * hop].reshape(len(samples), -1, hop)
    return 10 * np.log10(frames.var(-1) + 1e-10)


def speaking(parts: Iterable[np.ndarray]) -> np.ndarray:
    """From the `levels` of a whole recording. Each channel is measured against its own noise and its own peaks."""
    decibels = np.concatenate(list(parts), 1)
    noise, peak = np.percentile(decibels, [5, 99], axis=1, keepdims=True)
    return decibels > np.maximum(noise + _ABOVE_NOISE, peak - _BELOW_PEAK).clip(_QUIETEST)


def speaking_in(recording: Recording) -> np.ndarray:
    """At `FRAME_RATE`."""
    parts = [levels(block, round(_RATE / FRAME_RATE)) for block in recording.blocks(_RATE)]
    if not sum(part.size for part in parts):
        raise Unreadable(f"{recording.paths[0]} is shorter than one frame.")
    return speaking(parts)
