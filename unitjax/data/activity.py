"""Voice activity detection by loudness: who is speaking in each frame."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Bool, Float

from unitjax.core.errors import Unreadable
from unitjax.data.formats.units import FRAME_RATE
from unitjax.data.recordings import Recording

_ABOVE_NOISE, _BELOW_PEAK, QUIETEST = 10, 30, -65  # decibels; the last against full scale
_RATE = 16_000


def levels(samples: Float[np.ndarray, "C samples"], hop: int) -> Float[np.ndarray, "C T"]:
    """The loudness of each frame of `hop` samples, in decibels. A DC offset does not count."""
    frames = samples[:, : samples.shape[1] // hop * hop].reshape(len(samples), samples.shape[1] // hop, hop)
    return 10 * np.log10(frames.var(-1) + 1e-10)


def speaking(parts: Iterable[Float[np.ndarray, "C _"]]) -> Bool[np.ndarray, "C T"]:
    """Voice activity, from all of a recording's `levels`. Each channel's own noise and peaks set its threshold."""
    decibels = np.concatenate(list(parts), 1)
    noise, peak = np.percentile(decibels, [5, 99], axis=1, keepdims=True)
    return decibels > np.maximum(noise + _ABOVE_NOISE, peak - _BELOW_PEAK).clip(QUIETEST)


def speaking_in(recording: Recording) -> Bool[np.ndarray, "C T"]:
    """The voice activity of a recording, at `FRAME_RATE`."""
    parts = [levels(block, round(_RATE / FRAME_RATE)) for block in recording.blocks(_RATE)]
    if not sum(part.size for part in parts):
        raise Unreadable(f"{recording.paths[0]} is shorter than one frame.")
    return speaking(parts)
