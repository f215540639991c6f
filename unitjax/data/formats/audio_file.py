"""Decoding an audio file, with FFmpeg through PyAV. A file is as long as what decodes, whatever its header says."""

import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from jaxtyping import Shaped

from unitjax.core.errors import Unreadable, optional
from unitjax.data.shapes import Samples

RATES = range(1000, 768_001)
# FFmpeg's names for containers. It has many more, such as playlists, which would open other files.
_FORMATS = "aac,aiff,amr,ape,asf,au,caf,flac,ircam,matroska,mov,mp3,nistsphere,ogg,sox,voc,w64,wav,wv"
_OPTIONS = {"format_whitelist": _FORMATS, "max_probe_packets": "0"}  # a WAV's samples are not searched for a codec
_BARE_FRAMES = {"aac", "mp3"}  # they state no length to trust, and tags may lie between their frames
_SEEKABLE = ("pcm_", "flac", "alac", "mp3", "aac", "vorbis", "opus")  # codecs whose timestamps count samples
_ROUNDED_TIMES = {"asf", "matroska"}  # containers whose timestamps count milliseconds
_WARM_UP_SECONDS = 2  # a lossy frame depends on those before it
_OPUS_RATES = (8000, 12_000, 16_000, 24_000, 48_000)
_LOUDEST = 2.0**31  # some programs store floats on the scale of integers
_BLOCK = 2**16  # samples


class NotAudio(Unreadable):
    """A file in no audio format."""


@contextlib.contextmanager
def open_audio(file: BinaryIO, name: object) -> Iterator["AudioFile"]:
    """Opens the first audio stream of a file. Whatever is wrong with it, now or while decoding, is `Unreadable`."""
    av = optional("av", "audio")
    try:
        with contextlib.closing(AudioFile(file, name)) as audio:
            yield audio
    except (av.FFmpegError, OSError) as error:
        raise Unreadable(f"{name} is damaged or cut short: {error.strerror}.") from None


class AudioFile:
    """An open audio file. It serves only one call of `seconds`, `blocks` or `read`."""

    def __init__(self, file: BinaryIO, name: object):
        self._av, self._file, self._name = optional("av", "audio"), file, name
        file.seek(0)
        if not (magic := file.read(4)):
            raise NotAudio(f"{name} is empty.")
        if magic == b"RIFX":  # FFmpeg would read its samples in the wrong byte order
            raise Unreadable(f"{name} is a big-endian WAV file. Convert it to FLAC with sox.")
        self._open()
        self._format, self._codec = self._container.format.name.partition(",")[0], self._stream.codec_context
        if self._codec is None and self._format == "nistsphere":  # Fisher's: mu-law, compressed with shorten
            command = shlex.join(["sph2pipe", "-f", "wav", "-p", str(name), str(Path(str(name)).with_suffix(".wav"))])
            raise Unreadable(f"{name} is compressed SPHERE. Convert it to WAV with: {command}")
        if self._codec is None:
            raise Unreadable(f"{name} has a codec that FFmpeg cannot decode. Convert it to WAV or FLAC.")
        self.rate: int = self._codec.sample_rate
        self.channels: int = self._codec.channels
        if not self.rate or not self.channels:
            raise NotAudio(f"{name} holds no audio.")
        if self.rate not in RATES:
            raise Unreadable(f"{name} claims {self.rate} samples a second.")

    def _open(self) -> None:
        self._file.seek(0)
        try:
            self._container = self._av.open(self._file, "r", container_options=_OPTIONS)
        except (self._av.FFmpegError, OSError):
            raise NotAudio(f"{self._name} is not audio in a known format, or its header is damaged.") from None
        if not self._container.streams.audio:
            raise NotAudio(f"{self._name} holds no audio.")
        self._stream = self._container.streams.audio[0]

    def close(self) -> None:
        self._container.close()

    @property
    def recorded_rate(self) -> int:
        """The rate at which manifests count samples. It is `rate`, except that Opus always decodes at 48 kHz."""
        if self._format != "ogg" or "opus" not in self._codec.name:
            return self.rate
        stated = int.from_bytes(self._codec.extradata[12:16], "little")
        return next((rate for rate in _OPUS_RATES if rate >= stated), self.rate)

    def seconds(self) -> float:
        """The length, to within a few frames, without decoding."""
        ticks = self._stream.duration
        if not ticks or self._format in _BARE_FRAMES:
            ticks = sum(packet.duration or 0 for packet in self._container.demux(self._stream))
        return float(ticks * self._stream.time_base)

    def read(self, start: int = 0, length: int | None = None) -> Samples:
        """Decodes up to `length` samples from sample `start` on."""
        blocks = list(self.blocks(start, length))
        return blocks[0] if len(blocks) == 1 else np.concatenate([np.zeros((0, self.channels), np.float32), *blocks])

    def blocks(self, start: int = 0, length: int | None = None) -> Iterator[Samples]:
        """Like `read`, but yields a few seconds at a time."""
        stop = float("inf") if length is None else start + length
        position, gathered, size = None if self._seek(start) else 0, [], 0
        for ticks, samples in self._frames():
            if position is None:
                position = self._samples(ticks - (self._stream.start_time or 0))
            first, position = position, position + len(samples)
            if position > start:
                gathered.append(samples[max(start - first, 0) : int(min(stop, position)) - first])
                size += len(samples)
            if position >= stop:
                break
            if size >= _BLOCK:
                yield self._as_floats(gathered)
                gathered, size = [], 0
        else:
            if self._format == "flac" and (position or 0) < self._samples(self._stream.duration or 0):
                raise Unreadable(f"{self._name} is damaged or cut short: it has less audio than its header states.")
        if gathered:
            yield self._as_floats(gathered)

    def _samples(self, ticks: int) -> int:
        return round(ticks * self._stream.time_base * self.rate)

    def _seek(self, start: int) -> bool:
        """Goes to somewhere before sample `start`, if the format can say where that is."""
        if not start or self._format in _ROUNDED_TIMES or not self._codec.name.startswith(_SEEKABLE):
            return False
        seconds = start / self.rate - (_WARM_UP_SECONDS if self._codec.codec.lossy else 0)
        step = 1
        while seconds > 0:
            try:
                self._container.seek(int(seconds / self._stream.time_base), stream=self._stream)
                return True
            except self._av.FFmpegError:  # it cannot find the last frames of a FLAC file, and then loses its place
                self.close()
                self._open()
                seconds, step = seconds - step, 2 * step
        return False

    def _frames(self) -> Iterator[tuple[int, Shaped[np.ndarray, "T C"]]]:
        """Each frame's timestamp and samples."""
        lost = []
        for packet in self._container.demux(self._stream):
            try:
                frames = packet.decode()
            except self._av.InvalidDataError:  # a tag between joined files, or part of a sample at the end
                if self._format not in _BARE_FRAMES and not self._codec.name.startswith("pcm_"):
                    raise
                lost.append(packet)
                continue
            for frame in frames:
                samples = self._as_array(frame)
                for gap in lost:  # silence keeps what follows at its time
                    yield gap.pts, np.zeros((self._samples(gap.duration or 0), self.channels), samples.dtype)
                lost.clear()
                yield frame.pts, samples

    def _as_array(self, frame: Any) -> Shaped[np.ndarray, "T C"]:
        """The samples of a PyAV frame, in the codec's own dtype."""
        if frame.sample_rate != self.rate or frame.layout.nb_channels != self.channels:
            raise Unreadable(f"{self._name} changes its rate or its channels midway. Convert it to WAV or FLAC.")
        samples = frame.to_ndarray()
        return samples.T if frame.format.is_planar else samples.reshape(-1, self.channels)

    def _as_floats(self, parts: list[Shaped[np.ndarray, "_ C"]]) -> Samples:
        samples = np.concatenate(parts)
        if samples.dtype.kind == "f":
            if not np.abs(samples).max(initial=0) <= _LOUDEST:
                raise Unreadable(f"{self._name} holds samples that are not finite, or too large to be sound.")
            return np.ascontiguousarray(samples, np.float32)
        floats = np.multiply(samples, 2.0 ** (1 - 8 * samples.itemsize), dtype=np.float32, order="C")
        return floats - 1 if samples.dtype.kind == "u" else floats
