"""Recordings of any length, with a channel for each speaker: finding them, and reading them a little at a time."""

import contextlib
import dataclasses
import hashlib
import io
import itertools
import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float
from tqdm.auto import tqdm

from unitjax.core.errors import Unreadable, UserError, optional
from unitjax.core.files import read_lines, refuse_pointer
from unitjax.data.formats.audio_file import open_audio

log = logging.getLogger(__name__)


SUFFIXES = {".aac", ".aif", ".aiff", ".amr", ".au", ".caf", ".flac", ".m4a", ".mp3", ".mp4", ".nist", ".oga", ".ogg"}
SUFFIXES |= {".opus", ".rf64", ".sph", ".w64", ".wav", ".webm", ".wma"}
MAX_CHANNELS = 26
_BLOCK_SECONDS = 5


@dataclasses.dataclass(frozen=True)
class Recording:
    name: str
    paths: tuple[Path, ...]  # one file, or one for each speaker

    def measure(self) -> tuple[int, float]:
        """The number of channels and the length in seconds, found without decoding."""
        sizes = []
        for path in self.paths:
            with _opened(path) as file, open_audio(file, path) as audio:
                sizes.append((audio.channels, audio.seconds()))
        return sizes[0][0] if len(sizes) == 1 else len(sizes), max(seconds for _, seconds in sizes)

    def digests(self) -> list[str]:
        """A hash of each file's content."""
        found = []
        for path in self.paths:
            with _opened(path) as file:
                found.append(hashlib.file_digest(file, "sha256").hexdigest())
        return found

    def blocks(self, rate: int, start: float = 0, seconds: float | None = None) -> Iterator[Float[np.ndarray, "C T"]]:
        """Yields a few seconds at a time, at `rate`. A speaker's own file is mixed to mono, and padded if it ends."""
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
    """Lists the recordings under a folder, in a wav2vec manifest, or in one file.

    If each speaker has a separate file, `speakers` are the parts of the file names that tell them apart.
    """
    if path.is_dir():
        root, names = path, sorted(each.relative_to(path) for each in _audio_under(path, frozenset()))
        # sph2pipe's result stands for the SPHERE file beside it.
        names = [x for x in names if not (x.suffix.lower() == ".sph" and (root / x.with_suffix(".wav")).exists())]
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


def read_each[T](
    recordings: Collection[Recording], read: Callable[[Recording], T], skipped: list[str] | None = None
) -> Iterator[tuple[Recording, T]]:
    """Each recording with what `read` makes of it. This is how every command treats an `Unreadable` one.

    It is named in the log and in `skipped`, and left out. If that leaves none, it is an error.
    """
    skipped, failures = [] if skipped is None else skipped, 0
    for recording in recordings:
        try:
            result = read(recording)
        except Unreadable as error:
            if (failures := failures + 1) == len(recordings):
                raise UserError(f"No recording can be used. {error}") from None
            log.warning("Left out: %s", error)
            skipped.append(str(error))
        else:
            yield recording, result


def survey(
    recordings: Sequence[Recording],
    channels: int | None = None,
    skipped: list[str] | None = None,
    mono_too: bool = False,
) -> tuple[int, dict[Recording, float]]:
    """Reads headers for the number of channels, by default the commonest, and each usable recording's seconds."""
    bar = tqdm(recordings, "Reading headers", unit="file", delay=2, disable=None, leave=False)
    sizes = dict(read_each(bar, Recording.measure, skipped))
    tally = Counter(count for count, _ in sizes.values())
    wanted = channels or max(tally, key=lambda count: (tally[count], count))

    def seconds(recording: Recording) -> float:
        count, length = sizes[recording]
        if count != wanted and not (mono_too and count == 1):
            others = f"{wanted} are needed" if channels else f"most recordings {wanted}"
            raise Unreadable(f"{recording.paths[0]} has {count} channel(s), and {others}.")
        return length

    return wanted, dict(read_each(sizes, seconds, skipped))


def _audio_under(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """The audio files under a folder, except hidden ones. Links are followed, unless they lead back up."""
    if folder.resolve() not in above:
        for path in folder.glob("[!.]*"):
            if path.is_dir():
                yield from _audio_under(path, above | {folder.resolve()})
            elif is_audio(path):
                yield path


def _without_mark(name: str, marks: Sequence[str], path: Path) -> tuple[str, int]:
    """A name without its speaker's mark, and that speaker. The last mark counts, and the longer one in a tie."""
    if not marks:
        return name, 0
    fold: Callable[[str], str] = str if any(mark in name for mark in marks) else str.lower
    spans = [(at + len(x), len(x), n) for n, x in enumerate(marks) if (at := fold(name).rfind(fold(x))) >= 0]
    if not spans:
        raise UserError(f"{path} has none of {', '.join(marks)} in its name.")
    end, size, speaker = max(spans)
    return (name[: end - size] + name[end:]).replace("//", "/").strip("/_-. ") or "recording", speaker


def _read_manifest(path: Path) -> tuple[Path, list[Path]]:
    """Reads a wav2vec manifest: a root folder on the first line, then a file and its number of samples on each."""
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
def _opened(path: Path) -> Iterator[io.BufferedReader]:
    try:
        try:
            refuse_pointer(path)
        except UserError as error:
            raise Unreadable(str(error)) from None
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise Unreadable(f"{path} cannot be read: {error.strerror}.") from None


def _blocks(path: Path, rate: int, start: float, seconds: float | None) -> Iterator[Float[np.ndarray, "C T"]]:
    """Resampled blocks of one file. All but the last have one size, whatever its rate, so that files stay aligned."""
    soxr = optional("soxr", "audio")
    with _opened(path) as file, open_audio(file, path) as audio:
        file_rate, size = audio.rate, _BLOCK_SECONDS * rate
        resampler = soxr.ResampleStream(file_rate, rate, audio.channels) if file_rate != rate else None
        ready = nothing = np.zeros((0, audio.channels), np.float32)
        blocks = audio.blocks(round(start * file_rate), None if seconds is None else round(seconds * file_rate))
        for block in itertools.chain(blocks, [nothing]):
            last = block is nothing
            ready = np.concatenate([ready, resampler.resample_chunk(block, last) if resampler else block])
            while len(ready) >= size or (last and len(ready)):
                yield ready[:size].T
                ready = ready[size:]
