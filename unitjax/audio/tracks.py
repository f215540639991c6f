"""A split that `encode` wrote, with a codec's latents of its recordings. These are computed once, into the cache."""

import itertools
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from unitjax.audio.codec import Codec
from unitjax.audio.splits import read_sources, read_split
from unitjax.core.cache import derived_folder
from unitjax.core.errors import UserError
from unitjax.data.formats.units import FRAME_RATE, Units
from unitjax.data.recordings import Recording
from unitjax.data.records import unit_channels
from unitjax.data.voice import Alignment, Track

_SLACK = 2  # frames by which an encoder's length may differ from the codec's


def read_tracks(folder: Path, split: str, codec: Codec, hours: float) -> list[Track]:
    """Each channel of the split's first recordings, up to about `hours`."""
    about = Units.in_folder(folder)
    alignment = Alignment(about.frame_rate or FRAME_RATE, codec.shape.frame_rate)
    recordings, seconds = dict[Recording, np.ndarray](), 0.0
    for recording, units in _read_units(folder, split, about.clusters or 0):
        recordings[recording] = units
        if (seconds := seconds + units.size / alignment.unit_rate) >= 3600 * hours:
            break
    sizes = [int(alignment.frames(units.shape[1])) for units in recordings.values()]
    if not sum(sizes):
        raise UserError(f"{folder / split}.ids names no recording that is as long as one of the codec's frames.")
    channels = len(next(iter(recordings.values())))

    def fill(cache: Path) -> None:
        shape = channels, sum(sizes), codec.shape.width
        _encode(codec, list(recordings), sizes, np.lib.format.open_memmap(cache / "latents.npy", "w+", "f2", shape))

    version = zlib.crc32(ascii([codec.file.digest, sizes]).encode())
    latents = np.load(derived_folder(folder / f"{split}.ids", version, fill) / "latents.npy", "r")
    tracks = []
    for units, own in zip(recordings.values(), np.split(latents, np.cumsum(sizes)[:-1], 1), strict=True):
        for row, latent in zip(units[:, alignment.places(0, own.shape[1])], own, strict=True):
            tracks.append(Track(row, latent, np.isin(row, about.silent_units or ()).sum(1) < row.shape[1]))
    return [track for track in tracks if len(track.units)]


def _read_units(folder: Path, split: str, clusters: int) -> Iterator[tuple[Recording, np.ndarray]]:
    """Each recording with its units [channel, frame]."""
    sources = read_sources(folder)
    for place, record in read_split(folder, split):
        if (recording := sources.get(record["audio"])) is None:
            raise UserError(
                f"{folder} does not say where {record['audio']} is. Run its encode command again. The units stay."
            )
        try:
            units = np.array([record[name].split() for name in unit_channels(record, place, ())], np.int32)
        except (ValueError, OverflowError):
            units = np.zeros(0, np.int32)
        if not units.size or units.min() < 0 or units.max() >= clusters:
            raise UserError(f"{place}: these are not the units that encode wrote.")
        yield recording, units


def _encode(codec: Codec, recordings: Sequence[Recording], sizes: Sequence[int], latents: np.memmap) -> None:
    """Fills `latents` [channel, frame, width] with those of the recordings, end to end."""
    chunks = codec.latents((index, each.blocks(codec.shape.sample_rate)) for index, each in enumerate(recordings))
    starts, waiting = np.cumsum([0, *sizes]), {index for index, size in enumerate(sizes) if size}
    with tqdm(desc="Computing the codec's latents", total=sum(sizes), unit="frame", disable=None, leave=False) as bar:
        for index, own in itertools.groupby(chunks, lambda chunk: chunk[0]):
            found, size = np.concatenate([chunk for _, chunk in own], 1), sizes[index]
            if len(found) == len(latents) and abs(found.shape[1] - size) <= _SLACK:
                latents[:, starts[index] : starts[index + 1]] = found.take(np.arange(size), 1, mode="clip")
                waiting.discard(index)
            if index in waiting:
                break
            bar.update(size)
    if waiting:
        raise UserError(f"{recordings[min(waiting)].paths[0]} has changed since it was encoded. Run encode again.")
    latents.flush()
