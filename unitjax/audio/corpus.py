"""A corpus of recordings to a folder of units that `train` reads."""

import contextlib
import dataclasses
import hashlib
import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from unitjax.audio.encoder import Encoder
from unitjax.command_options import CorpusOptions
from unitjax.data.activity import levels, speaking
from unitjax.data.lines import locate
from unitjax.data.recordings import Recording, Unreadable, channel_names, find_recordings
from unitjax.data.units import CENTROIDS, FILE, Units
from unitjax.errors import UserError, optional
from unitjax.files import PathLike, read_lines
from unitjax.options import refuse_set
from unitjax.outputs import locked, replacing

log = logging.getLogger(__name__)

_PARTS = ".encoded"  # each recording's result, so that a second run does only what is new
_FITTING = ("clusters", "kmeans_frames", "seed")
_EXCERPT = 512  # frames: short, so that the sample for k-means comes from many places


class Encoded(NamedTuple):
    folder: Path
    recordings: dict[str, int]  # by split
    frames: int
    units: Units
    skipped: list[str]  # why, for each recording that was left out


def encode_corpus(encoder: Encoder, audio: PathLike, output: PathLike, **options: Any) -> Encoded:
    """Encodes a folder or a wav2vec manifest. The options are those of `CorpusOptions`; the same call resumes.

    An encoder without centroids gets those of `output`, or else new ones.
    """
    settings, folder = CorpusOptions(**options), Path(output).expanduser()
    recordings, skipped = find_recordings(Path(audio).expanduser(), settings.speaker_files), list[str]()
    channels, seconds = _survey(recordings, skipped)
    with _owning(folder):
        stored = Units.in_folder(folder)
        _check_earlier_run(folder, stored, list(seconds), settings)
        if not (stored.centroids or encoder.units.centroids):
            stored = _fit(encoder, seconds, len(channels), settings)
        elif not stored.centroids:
            refuse_set(settings, _FITTING, "is for fitting new centroids, and some are given")
        encoder.quantize_with(stored, folder)
        encoder.units.write(folder)
        parts = _encode_new(encoder, seconds, folder / _PARTS, skipped)
        if not parts:
            raise UserError(f"No recording could be encoded. {skipped[0]}")
        splits = _split(list(parts), settings.valid_share)
        counts = _assemble(folder, splits, parts, channels, encoder.units.clusters or 0)
        silent = tuple(np.flatnonzero(counts[:, 0] > counts[:, 1]).tolist())
        encoder.units = dataclasses.replace(encoder.units, silent_units=silent)
        encoder.units.write(folder)
    sizes = {name: len(own) for name, own in splits.items()}
    return Encoded(folder, sizes, int(counts.sum()) // len(channels), encoder.units, skipped)


@contextlib.contextmanager
def _owning(folder: Path) -> Iterator[None]:
    taken = [
        path for name in ("train.*", "valid.*", FILE, CENTROIDS) for path in folder.glob(name) if path.suffix != ".tsv"
    ]
    if taken and not (folder / _PARTS).is_dir():
        raise UserError(f"{taken[0]} is not from encode, which could overwrite it. Choose another folder.")
    (folder / _PARTS).mkdir(parents=True, exist_ok=True)
    with locked(folder / _PARTS / ".lock", f"Another encoder is writing to {folder}."):
        yield


def _check_earlier_run(folder: Path, stored: Units, recordings: Sequence[Recording], settings: CorpusOptions) -> None:
    if stored.centroids:
        if settings.clusters not in (None, stored.clusters):
            raise UserError(f"{folder} has {stored.clusters} clusters. For {settings.clusters}, choose another folder.")
        log.info("Keeping the centroids in %s. New ones need another folder.", folder)
    listed = {line.rstrip("\n") for path in folder.glob("*.ids") for line in read_lines(path)}
    if gone := listed - {_label(recording.name) for recording in recordings}:
        raise UserError(
            f"This would drop {len(gone)} recording(s) from {folder}, such as {min(gone)}. Put them all under one "
            f"input, with one number of channels, or choose another folder with --centroids={folder}. "
            "To drop them, delete the .ids files."
        )


def _label(name: str) -> str:
    return " ".join(name.splitlines()).encode(errors="backslashreplace").decode()


def _skip(reason: object, skipped: list[str]) -> None:
    log.warning("Left out: %s", reason)
    skipped.append(str(reason))


def _survey(recordings: Sequence[Recording], skipped: list[str]) -> tuple[list[str], dict[Recording, float]]:
    """The channels that most have, and the length of each recording that has them."""
    sizes = {}
    for recording in tqdm(recordings, "Reading headers", unit="file", delay=2, disable=None, leave=False):
        try:
            sizes[recording] = recording.measure()
        except Unreadable as error:
            _skip(error, skipped)
    if not sizes:
        raise UserError(f"No recording can be read. {skipped[0]}")
    tally = Counter(channels for channels, _ in sizes.values())
    usual = max(tally, key=lambda channels: (tally[channels], channels))
    for recording, (channels, _) in sizes.items():
        if channels != usual:
            _skip(f"{recording.paths[0]} has {channels} channel(s), and most recordings {usual}.", skipped)
    if usual == 1:
        log.info("The recordings have one channel. If each speaker has a file, pair them as in --speaker-files=_A,_B.")
    return channel_names(usual), {each: seconds for each, (channels, seconds) in sizes.items() if channels == usual}


def _fit(encoder: Encoder, seconds: dict[Recording, float], channels: int, settings: CorpusOptions) -> Units:
    cluster, clusters = optional("sklearn.cluster", "audio"), settings.clusters or 500
    recordings, length = list(seconds), _EXCERPT * encoder.shape.hop / encoder.rate
    ends = np.cumsum(np.ceil(np.array(list(seconds.values())) / length).astype(int))
    size = min(settings.kmeans_frames, int(sum(seconds.values()) / length * _EXCERPT + 1) * channels)
    sample, count = np.empty((size, encoder.shape.width), np.float32), 0
    with tqdm(total=size, desc="Sampling for k-means", unit="frame", disable=None, leave=False) as bar:
        for excerpt in np.random.default_rng(settings.seed).permutation(ends[-1]):
            index, number = locate(ends, excerpt)
            start = max(min(number * length, seconds[recordings[index]] - length), 0)  # whole ones compile one shape
            repeated = round((number * length - start) / length * _EXCERPT)
            with contextlib.suppress(Unreadable):  # it is named when its turn comes
                for states, _ in encoder.pieces(recordings[index].blocks(encoder.rate, start, length), quantize=False):
                    new = states[:, repeated:].swapaxes(0, 1).reshape(-1, sample.shape[1])[: size - count]
                    repeated = max(repeated - states.shape[1], 0)
                    sample[count : count + len(new)] = new
                    count += len(new)
            bar.update(count - bar.n)
            if count == size:
                break
    if count < clusters:
        raise UserError(f"{count} frames are too few for {clusters} clusters. Add audio, or lower clusters.")
    log.info("Fitting %d centroids to %s frames", clusters, f"{count:,}")
    model = cluster.MiniBatchKMeans(
        clusters,
        batch_size=4096,
        init_size=10 * clusters,
        reassignment_ratio=0,
        compute_labels=False,
        random_state=settings.seed,
    )
    return Units.of_centroids(model.fit(sample[:count]).cluster_centers_, "The fitted model")


def _encode_new(encoder: Encoder, seconds: dict[Recording, float], folder: Path, skipped: list[str]) -> dict[str, Path]:
    """Each recording's file of units and speech activity [2, channel, frame], by its name."""
    parts, new, units = {}, [], encoder.units
    for recording in seconds:
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in recording.paths]
        key = ascii([recording.name, stamps, units.encoder_digest, units.window, units.centroids_digest])
        parts[recording.name] = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npy"
        if not parts[recording.name].exists():
            new.append(recording)
    log.info("Encoding %d of %d recordings", len(new), len(parts))
    total = round(sum(map(seconds.__getitem__, new)))
    with tqdm(total=total, unit="s", unit_scale=True, disable=None) as bar:
        for recording in new:
            pieces = []
            try:
                for found, samples in encoder.pieces(recording.blocks(encoder.rate), quantize=True):
                    pieces.append((found, levels(samples, encoder.shape.hop)))
                    bar.update(min(samples.shape[1] / encoder.rate, total - bar.n))
                if not pieces:
                    raise Unreadable(f"{recording.paths[0]} is shorter than one frame.")
            except Unreadable as error:
                _skip(error, skipped)
                del parts[recording.name]
                continue
            numbers, loudness = zip(*pieces, strict=True)
            both = np.array([np.concatenate(numbers, 1), speaking(loudness)], np.min_scalar_type(units.clusters or 0))
            with replacing(parts[recording.name]) as scratch, scratch.open("wb") as file:
                np.save(file, both)
    return parts


def _split(names: Sequence[str], share: float) -> dict[str, list[str]]:
    """By a hash of the name, so that a recording stays in its split as the corpus grows. Each split gets one."""
    ranks = {name: int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:6]) / 2**48 for name in names}
    count = min(max(sum(rank < share for rank in ranks.values()), share > 0), len(names) - 1)
    held_out = set(sorted(names, key=ranks.__getitem__)[:count])
    return {"train": [x for x in names if x not in held_out], "valid": [x for x in names if x in held_out]}


def _assemble(
    folder: Path, splits: dict[str, list[str]], parts: dict[str, Path], channels: Sequence[str], clusters: int
) -> np.ndarray:
    """Writes the text files, and counts the frames of each unit: [unit, whether there was speech]."""
    counts, written = np.zeros((clusters, 2), int), set()
    with contextlib.ExitStack() as stack:
        for split, names in splits.items():
            paths = [folder / f"{split}.{suffix}" for suffix in ("ids", *channels) if names]
            written.update(paths)
            scratches = [stack.enter_context(replacing(path)) for path in paths]
            files = [stack.enter_context(x.open("w", encoding="utf-8")) for x in scratches]
            for name in names:
                units, active = np.load(parts[name])
                np.add.at(counts, (units, active), 1)
                lines = [_label(name), *(" ".join(map(str, row)) for row in units.tolist())]
                for file, line in zip(files, lines, strict=True):
                    file.write(line + "\n")
    for split in splits:
        for stale in {*folder.glob(f"{split}.unit[A-Z]"), *folder.glob(f"{split}.ids")} - written:
            stale.unlink()
    return counts
