"""What a voice learns from: units beside a codec's latents of the same audio, in blocks of the codec's frames."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from unitjax.core.errors import UserError
from unitjax.core.options import Count, Folder, Positive, options
from unitjax.data.batching.collate import Arrays, stack
from unitjax.data.batching.examples import DataOptions, local_folder
from unitjax.data.shapes import Indices

SPEAKER_FRAMES = 64  # of speech, from which a speaker is known: 5 s of Mimi
_SILENT_SHARE = 8  # one in so many blocks of silence is kept


@options
class DataConfig(DataOptions):
    path: Folder = None
    """A folder that encode wrote. Its recordings must still be where they were."""
    max_tokens: Count = 1152
    """The codec's frames in one pass, over all devices."""
    tokens_per_sample: Count = 48
    """The codec's frames in a block."""
    hours: Positive = 20.0
    """Read a split's recordings only until they add up to this, over all channels."""

    def root(self) -> Path:
        folder = local_folder(self.path or "")
        if not (folder / f"{self.train_subset}.ids").is_file():
            raise UserError(f"{folder} has no {self.train_subset}.ids. A voice learns from a folder that encode wrote.")
        return folder


class Alignment(NamedTuple):
    """How units at any rate are laid over a codec's frames."""

    unit_rate: float
    frame_rate: float

    @property
    def per_frame(self) -> int:
        return math.ceil(self.unit_rate / self.frame_rate)

    @property
    def slots_per_unit(self) -> float:
        return self.per_frame * self.frame_rate / self.unit_rate

    def frames(self, units: int) -> float:
        return units * self.frame_rate / self.unit_rate

    def places(self, start: int, end: int) -> Int[np.ndarray, "T N"]:
        """Which units lie in each of the frames from `start` to `end`."""
        slots = np.arange(start * self.per_frame, end * self.per_frame).reshape(-1, self.per_frame)
        return ((slots + 0.5) / self.slots_per_unit).astype(np.int64)


class Track(NamedTuple):
    """One channel of a recording."""

    units: Int[np.ndarray, "T N"]
    latents: Float[np.ndarray, "T D"]
    speech: Bool[np.ndarray, " T"]


def speaker_of(latents: Float[np.ndarray, "T D"], speech: Bool[np.ndarray, " T"], start: float = 0) -> np.ndarray:
    """The mean latent of a few seconds of speech, at a place from 0 to 1. Without speech it is that of the silence."""
    frames = np.flatnonzero(speech | ~speech.any())
    first = int(start * max(len(frames) - SPEAKER_FRAMES, 0))
    return latents[frames[first : first + SPEAKER_FRAMES]].mean(0, dtype=np.float32)


class VoiceExamples:
    """Blocks of tracks. Each has `look_ahead` more frames of units than of latents."""

    def __init__(self, tracks: Iterable[Track], size: int, look_ahead: int):
        self._look_ahead = look_ahead
        blocks = [(track, start) for track in tracks for start in range(0, len(track.units), size)]
        self._blocks = [
            (track, start)
            for number, (track, start) in enumerate(blocks)
            if number % _SILENT_SHARE == 0 or track.speech[start : start + size].any()
        ]
        self.lengths = np.array([min(len(track.units) - start, size) for track, start in self._blocks])

    def read(self, indices: Indices, width: int, epoch: int) -> Arrays:
        rows = [self._example(index, width, epoch) for index in indices.clip(0).tolist()]
        batch = {name: stack([row[name] for row in rows], len(rows[0][name])) for name in ("units", "speaker")}
        batch["latents"] = stack([row["latents"] for row in rows], width)
        batch |= {name: stack([row[name] for row in rows], batch["units"][0].size) for name in ("runs", "durations")}
        for name, counted in (("lengths", "latents"), ("run_counts", "runs")):
            batch[name] = np.array([len(row[counted]) for row in rows], np.int32) * (indices >= 0)
        return batch

    def _example(self, index: int, width: int, epoch: int) -> Arrays:
        (track, start), length = self._blocks[index], self.lengths[index]
        units = track.units.take(range(start, start + width + self._look_ahead), 0, mode="clip")
        slots = units[:length].ravel()
        edges = np.flatnonzero(np.diff(slots, prepend=-1))
        return {
            "units": units,
            "latents": track.latents[start : start + length],
            "speaker": speaker_of(track.latents, track.speech, np.random.default_rng([index, epoch]).random()),
            "runs": slots[edges],
            "durations": np.diff(edges, append=len(slots)).astype(np.int32),
        }
