"""Reading the audio and stored features that manifests point to, writing WAV files, and Kaldi's filterbanks."""

import contextlib
import io
import re
import tokenize
import wave
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from jaxtyping import Float, Shaped
from numpy.typing import ArrayLike

from unitjax.core.errors import UserError, optional
from unitjax.core.files import refuse_pointer
from unitjax.data.formats.audio_file import RATES, NotAudio, open_audio
from unitjax.data.shapes import Features, Samples

_NPY_MAGIC = b"\x93NUMPY"


class Audio(NamedTuple):
    """A waveform with its sample rate."""

    samples: Samples  # within -1 and 1
    rate: int

    def at(self, rate: int) -> Samples:
        """The samples, resampled to `rate`."""
        if rate == self.rate:
            return self.samples
        return optional("soxr", "audio").resample(self.samples, self.rate, rate)


def split_location(location: str) -> tuple[str, tuple[int, int] | None]:
    """Parses FILE or FILE:START:LENGTH. The span is in bytes of an uncompressed zip, or in samples of audio."""
    match = re.fullmatch(r"(.+):([0-9]{1,18}):([0-9]{1,18})", location)
    return (match[1], (int(match[2]), int(match[3]))) if match else (location, None)


def read(location: str, root: Path, pcm_axes: int = 0) -> Float[np.ndarray, "..."] | Audio:
    """Reads the audio or the .npy array at a manifest's location. Integer arrays are scaled as in `as_floats`."""
    name, span = split_location(location)
    path = root / Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"{path} does not exist.")
    source: Path | io.BytesIO = path
    is_array = path.suffix.lower() == ".npy"
    if span and path.suffix.lower() == ".zip":
        if sum(span) > path.stat().st_size:
            raise UserError(f"{location} reaches past the end of the file.")
        with path.open("rb") as file:
            file.seek(span[0])
            content = file.read(span[1])
        source, span, is_array = io.BytesIO(content), None, content.startswith(_NPY_MAGIC)
    if is_array:
        array = read_array(source, location, pcm_axes)
        return array[span[0] : sum(span)] if span else array
    start, length = span or (0, None)
    label = path if source is path else location
    with source.open("rb") if isinstance(source, Path) else source as file:
        audio = _read_pcm_wav(file, start, length) or _decode(file, label, start, length)
    if length and len(audio.samples) < length - audio.rate // 20:  # segment lists often round the last end up
        raise UserError(f"{location} reaches past the end of the recording. Its numbers count samples.")
    return audio


def _read_pcm_wav(file: BinaryIO, start: int, length: int | None) -> Audio | None:
    """Reads a complete 16-bit WAV file, or returns None. FFmpeg would take five times as long over a short clip."""
    with contextlib.suppress(wave.Error, EOFError, RuntimeError), wave.open(file) as wav:
        channels, width, rate, size = wav.getnchannels(), wav.getsampwidth(), wav.getframerate(), wav.getnframes()
        is_whole = 0 < size * channels * width <= file.seek(0, io.SEEK_END)  # a pipe leaves a false size in the header
        if width == 2 and is_whole and rate in RATES:
            wav.setpos(start)
            content = wav.readframes(size if length is None else min(length, size))
            if len(content) % (channels * width) == 0:
                return Audio(_scaled(np.frombuffer(content, np.int16).reshape(-1, channels), 2), rate)
    return None


def _decode(file: BinaryIO, name: object, start: int, length: int | None) -> Audio:
    try:
        with open_audio(file, name) as source:
            rate, step = source.recorded_rate, source.rate // source.recorded_rate
            return Audio(Audio(source.read(start * step, length and length * step), source.rate).at(rate), rate)
    except NotAudio:
        raise UserError(f"{name} is neither audio nor a .npy array (a zip must be uncompressed).") from None


def as_floats(values: ArrayLike, pcm_axes: int = 2) -> Float[np.ndarray, "..."]:
    """Converts to float32. 16- or 32-bit integers with up to `pcm_axes` axes are PCM, and scaled to within -1 and 1."""
    try:
        floats = _scaled(np.asarray(values), pcm_axes)
    except (ValueError, TypeError):
        raise UserError("expected a path, or an array of numbers.") from None
    if not np.isfinite(floats).all():
        raise UserError("the array holds values that are not finite.")
    return floats


def _scaled(array: Shaped[np.ndarray, "*shape"], pcm_axes: int) -> Float[np.ndarray, "*shape"]:
    floats, is_pcm = array.astype(np.float32, casting="same_kind"), array.dtype in (np.int16, np.int32)
    return floats / np.float32(np.iinfo(array.dtype).max + 1) if is_pcm and 0 < array.ndim <= pcm_axes else floats


def read_array(source: Path | io.BytesIO, name: object, pcm_axes: int = 0) -> Float[np.ndarray, "..."]:
    """Reads a .npy file of finite numbers, converted as in `as_floats`. `name` is for messages."""
    if isinstance(source, Path):
        refuse_pointer(source)
    try:
        array = np.lib.format.read_array(source if isinstance(source, io.BytesIO) else io.BytesIO(source.read_bytes()))
        array = _scaled(array, pcm_axes)
    except (ValueError, TypeError, EOFError, MemoryError, SyntaxError, tokenize.TokenError):
        raise UserError(f"{name} is not a .npy array of numbers.") from None
    if not np.isfinite(array).all():
        raise UserError(f"{name} holds values that are not finite.")
    return array


@contextlib.contextmanager
def writing_wav(path: Path, rate: int, channels: int) -> Iterator[Callable[[Samples], None]]:
    """Yields a function that adds samples to a new 16-bit WAV file."""
    soundfile = optional("soundfile", "audio")
    try:
        with soundfile.SoundFile(bytes(path), "w", rate, channels, "PCM_16", format="WAV") as file:
            yield file.write
    except soundfile.SoundFileError as error:
        raise UserError(f"Cannot write the audio. Is the disk full? {error}") from None


def filterbank(samples: Float[np.ndarray, " samples"], rate: int, bins: int) -> Features:
    """Log mel filterbanks every 10 ms, with Kaldi's defaults but no dither."""
    kaldi = optional("kaldi_native_fbank", "audio")
    settings = kaldi.FbankOptions()
    settings.frame_opts.samp_freq, settings.frame_opts.dither, settings.mel_opts.num_bins = rate, 0, bins
    computer = kaldi.OnlineFbank(settings)
    computer.accept_waveform(rate, (samples * 2**15).tolist())
    computer.input_finished()
    frames = [computer.get_frame(index) for index in range(computer.num_frames_ready)]
    return np.array(frames, np.float32).reshape(-1, bins)
