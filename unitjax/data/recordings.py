"""Recordings of any length, with a channel for each speaker: finding them, and reading them a little at a time."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unitjax.errors import UserError, optional
from unitjax.files import read_lines, refuse_pointer

# soundfile cannot read the second group. They are listed so that they are reported, and not passed over.
SUFFIXES = {".aif", ".aiff", ".au", ".caf", ".flac", ".mp3", ".nist", ".oga", ".ogg", ".opus", ".rf64", ".sph", ".w64"}
SUFFIXES |= {".wav"} | {".aac", ".amr", ".m4a", ".mp4", ".webm", ".wma"}
MAX_CHANNELS = 26
_BLOCK_SECONDS = 5


class Unreadable(UserError):
    """One recording's fault, which need not stop a corpus."""


@dataclasses.dataclass(frozen=True)
class Recording:
    name: str
    paths: tuple[Path, ...]  # one file, or one for each speaker

    def measure(self) -> tuple[int, float]:
        """Its channels and seconds, from the headers."""
        sizes = []
        for path in self.paths:
            with _opened(path) as file:
                sizes.append((file.channels, file.frames / file.samplerate))
        return sizes[0][0] if len(sizes) == 1 else len(sizes), max(seconds for _, seconds in sizes)

    def blocks(self, rate: int, start: float = 0, seconds: float | None = None) -> Iterator[np.ndarray]:
        """Samples [channel, time] at `rate`. A speaker's own file is mixed down, and goes on as silence if it ends."""
        readers = [_blocks(path, rate, start, seconds) for path in self.paths]
        if len(readers) == 1:
            yield from readers[0]
            return
        for parts in itertools.zip_longest(*readers, fillvalue=np.zeros((1, 0), np.float32)):
            size = max(part.shape[1] for part in parts)
            yield np.array([np.pad(part.mean(0), (0, size - part.shape[1])) for part in parts])


def channel_names(count: int) -> list[str]:
    if count > MAX_CHANNELS:
        raise UserError(f"There are {count} channels, over the limit of {MAX_CHANNELS}. Arrays are [time, channel].")
    return [f"unit{chr(ord('A') + index)}" for index in range(count)]


def is_audio(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def find_recordings(path: Path, speakers: Sequence[str] = ()) -> list[Recording]:
    """In a folder and below it, in a wav2vec manifest, or one file. `speakers` mark each one's files by name."""
    if path.is_dir():
        root, names = path, sorted(each.relative_to(path) for each in _audio_under(path, frozenset()))
    elif not path.exists():
        raise UserError(f"{path} does not exist.")
    else:
        root, names = (path.parent, [Path(path.name)]) if is_audio(path) else _read_manifest(path)
    if not names:
        raise UserError(f"{path} holds no audio files.")

    found: dict[str, dict[int, Path]] = {}
    for relative in dict.fromkeys(names):
        name, speaker = _without_mark(relative.with_suffix("").as_posix(), speakers, root / relative)
        if (other := found.setdefault(name, {}).setdefault(speaker, root / relative)) != root / relative:
            raise UserError(f"{other} and {root / relative} would both be the recording {name}. Rename or remove one.")
    for files in found.values():
        for index, mark in enumerate(speakers):
            if index not in files:
                raise UserError(f"{next(iter(files.values()))} has no partner with {mark} in its name.")
    return [Recording(name, tuple(path for _, path in sorted(files.items()))) for name, files in found.items()]


def _audio_under(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Links are followed, unless they lead back up. Hidden files are passed over."""
    if folder.resolve() not in above:
        for path in folder.glob("[!.]*"):
            if path.is_dir():
                yield from _audio_under(path, above | {folder.resolve()})
            elif is_audio(path):
                yield path


def _without_mark(name: str, marks: Sequence[str], path: Path) -> tuple[str, int]:
    """The last mark in the name counts, and of two that end together the longer."""
    if not marks:
        return name, 0
    fold: Any = str if any(mark in name for mark in marks) else str.lower
    spans = [(at + len(x), len(x), n) for n, x in enumerate(marks) if (at := fold(name).rfind(fold(x))) >= 0]
    if not spans:
        raise UserError(f"{path} has none of {', '.join(marks)} in its name.")
    end, size, speaker = max(spans)
    return (name[: end - size] + name[end:]).replace("//", "/").strip("/_-. ") or "recording", speaker


def _read_manifest(path: Path) -> tuple[Path, list[Path]]:
    """A root folder on the first line, and then a file on each, with its number of samples."""
    lines = [(number, line.strip()) for number, line in enumerate(read_lines(path), 1) if line.strip()]
    names = [Path(re.sub(r"(\s+|\s*[,;]\s*)[0-9]+$", "", line).strip('"')) for _, line in lines]
    for (number, line), name in zip(lines[1:], names[1:], strict=True):
        if not is_audio(name):
            raise UserError(f"{path}, line {number}: expected an audio file's name, found {line[:60]!r}.")
    if not lines or is_audio(names[0]):
        return path.parent, names
    named = Path(lines[0][1].strip('",;')).expanduser()
    roots = [path.parent / named, named, path.parent / named.name, path.parent]
    for root in roots:
        if any((root / name).exists() for name in names[1:101]):
            return root, names[1:]
    raise UserError(f"{path}, line {lines[0][0]}: its files are neither in {named} nor beside it.")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    soundfile = optional("soundfile", "audio")
    try:
        refuse_pointer(path)
        with soundfile.SoundFile(bytes(path)) as file:
            if not 1000 <= file.samplerate <= 768_000:
                raise UserError(f"{path} claims {file.samplerate} samples a second.")
            yield file
    except UserError as error:
        raise Unreadable(str(error)) from None
    except (soundfile.SoundFileError, OSError) as error:
        reason = getattr(error, "error_string", None) or getattr(error, "strerror", error)
        raise Unreadable(f"{path} cannot be read: {str(reason).rstrip('.')}.") from None


def _blocks(path: Path, rate: int, start: float, seconds: float | None) -> Iterator[np.ndarray]:
    """Every block but the last has the same size, whatever the file's rate, so that two files stay aligned."""
    soxr = optional("soxr", "audio")
    with _opened(path) as file:
        own, size = file.samplerate, _BLOCK_SECONDS * rate
        resampler = soxr.ResampleStream(own, rate, file.channels) if own != rate else None
        if start:
            file.seek(min(round(start * own), file.frames))
        left = file.frames if seconds is None else round(seconds * own)
        ready, last = np.zeros((0, file.channels), np.float32), False
        while not last:
            block = file.read(min(_BLOCK_SECONDS * own, left), dtype="float32", always_2d=True)
            left, last = left - len(block), not len(block)
            if not np.isfinite(block).all():
                raise UserError(f"{path} holds samples that are not finite.")
            ready = np.concatenate([ready, resampler.resample_chunk(block, last) if resampler else block])
            while len(ready) >= size or (last and len(ready)):
                yield ready[:size].T
                ready = ready[size:]
