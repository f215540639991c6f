"""Audio to features and units, as `unitjax.load_encoder` gives it."""

import abc
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from unitjax.analysis.timeline import Conversation
from unitjax.audio.codec import Blocks
from unitjax.core.errors import Unreadable, UserError
from unitjax.core.files import PathLike
from unitjax.data.formats.audio import Audio, as_floats
from unitjax.data.formats.units import Units
from unitjax.data.recordings import Recording, channel_names

AudioInput = PathLike | Sequence[PathLike] | ArrayLike


class Encoder(abc.ABC):
    """A pretrained model that turns audio into features and, with centroids, into units.

    Audio is a file, a list of one file for each speaker, or samples [time] or [time, channel] at `rate`.
    """

    rate: int
    hop: int  # samples in a frame
    width: int  # of the features
    units: Units

    def __repr__(self) -> str:
        return f"Encoder({self.units.encoder!r}, layer={self.units.layer}, clusters={self.units.clusters})"

    @property
    @abc.abstractmethod
    def batch_frames(self) -> int:
        """How many frames a full batch holds, over all of the encoder's devices."""

    def keep_to_this_host(self) -> None:
        """Moves to this host's devices, so that each host can encode audio of its own."""

    @abc.abstractmethod
    def pieces[K](
        self, streams: Iterable[tuple[K, Blocks]], *, quantize: bool, frames: int | None = None
    ) -> Iterator[tuple[K, np.ndarray, np.ndarray]]:
        """Encodes streams of audio of any length, in batches that may come from several of them.

        For each piece in order it yields the stream's key, the units or features, and each frame's loudness.
        It may stop once it has given `frames`.
        """

    def quantize_with(self, units: Units, origin: object) -> None:
        """Takes the centroids of `units`, if they fit this encoder. Errors name them as `origin`."""
        joined = self.units.joined(units, "the encoder", origin)
        if (centroids := joined.centroid_array()) is None:
            raise UserError(f"{origin} has no centroids. Name them with centroids: a .npy file, km.bin or a folder.")
        if centroids.shape[1] != self.width:
            raise UserError(f"{origin} has centroids of width {centroids.shape[1]}, for features of {self.width}.")
        self.units = joined

    def features(self, audio: AudioInput, rate: int | None = None) -> Float[np.ndarray, "channels frames width"]:
        """The vectors that are quantised: the output of the chosen layer."""
        return self._whole(audio, rate, quantize=False)

    def encode(self, audio: AudioInput, rate: int | None = None, *, frames: int | None = None) -> Conversation:
        """A string of units for each channel (unitA, unitB and so on), perhaps of only the first `frames`."""
        rows = self._whole(audio, rate, quantize=True, frames=frames).tolist()
        strings = (" ".join(map(str, row)) for row in rows)
        return Conversation(zip(channel_names(len(rows)), strings, strict=True), self.units, heard=True)

    def _whole(self, audio: AudioInput, rate: int | None, *, quantize: bool, frames: int | None = None) -> np.ndarray:
        name, blocks = read_audio(audio, rate, self.rate)
        if not (pieces := [piece for _, piece, _ in self.pieces([(name, blocks)], quantize=quantize, frames=frames)]):
            raise Unreadable(f"{name} is shorter than one frame.")
        return np.concatenate(pieces, 1)[:, :frames]


def read_audio(audio: AudioInput, rate: int | None, wanted_rate: int) -> tuple[str, Blocks]:
    """A name for messages, and the samples at `wanted_rate`."""
    paths = [audio] if isinstance(audio, str | os.PathLike) else audio
    if isinstance(paths, list | tuple) and paths and isinstance(paths[0], str | os.PathLike):
        if rate:
            raise UserError("rate is for arrays: a file states its own.")
        return str(paths[0]), Recording("", tuple(Path(x).expanduser() for x in paths)).blocks(wanted_rate)
    samples = as_floats(cast(ArrayLike, audio))
    if not rate or samples.ndim not in (1, 2):
        raise UserError("Pass a file, or samples [time] or [time, channel] with their rate.")
    samples = samples[:, None] if samples.ndim == 1 else samples
    channel_names(samples.shape[1])
    return "The audio", [Audio(samples, rate).at(wanted_rate).T]


def short_name(name: str) -> str:
    """An encoder's name as units record it, without the path of a local one."""
    return Path(name).resolve().name if Path(name).expanduser().exists() else name
