"""A corpus of recordings to a folder of units that `train` reads."""

import contextlib
import dataclasses
import hashlib
import itertools
import logging
import secrets
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Int
from tqdm.auto import tqdm

from unitjax.audio.batches import groups_of_size
from unitjax.audio.codec import Blocks
from unitjax.audio.encoder import Encoder
from unitjax.audio.options import CorpusOptions
from unitjax.audio.splits import PARTS, SPLITS, Splits, label, write_share, write_sources
from unitjax.backend.messages import exchange, failing_together, stop_if_another_failed
from unitjax.core.errors import Unreadable, UserError, optional
from unitjax.core.files import PathLike
from unitjax.core.options import Marks, refuse_set
from unitjax.core.outputs import locked, replacing, writing_folder
from unitjax.data.activity import speaking
from unitjax.data.formats.audio import read_array
from unitjax.data.formats.lines import locate
from unitjax.data.formats.units import CENTROIDS, FILE, Units
from unitjax.data.recordings import Recording, channel_names, find_recordings, read_each, survey

log = logging.getLogger(__name__)

_RECORD = f"{PARTS}/splits.json"
_FITTING = ("clusters", "kmeans_frames", "seed")
_GROUP_BATCHES = 8  # the least work, in batches, of a group of recordings that one host encodes together
_EXCERPT = 512  # frames: short, so that the sample for k-means comes from many places


class Encoded(NamedTuple):
    """A summary of the corpus that `encode_corpus` wrote."""

    folder: Path
    recordings: dict[str, int]  # by split
    frames: int
    units: Units
    skipped: list[str]  # why, for each recording that was left out


def encode_corpus(
    encoder: Encoder,
    audio: PathLike,
    output: PathLike,
    *,
    speaker_files: Sequence[str] = CorpusOptions.speaker_files,
    valid_share: float | None = CorpusOptions.valid_share,
    clusters: int | None = CorpusOptions.clusters,
    kmeans_frames: int = CorpusOptions.kmeans_frames,
    seed: int = CorpusOptions.seed,
) -> Encoded:
    """Encodes a folder or a wav2vec manifest. The options are those of `CorpusOptions`; the same call resumes.

    An encoder without centroids gets those of `output`, or else new ones. On several hosts, all must call this.
    """
    settings = CorpusOptions(
        speaker_files=cast(Marks, speaker_files),
        valid_share=valid_share,
        clusters=clusters,
        kmeans_frames=kmeans_frames,
        seed=seed,
    )
    folder = Path(output).expanduser()
    with failing_together():
        encoder.keep_to_this_host()
        recordings, skipped = find_recordings(Path(audio).expanduser(), settings.speaker_files), list[str]()
        count, seconds = survey(recordings, skipped=skipped)
        _check_hosts_agree(encoder, seconds)
        if jax.process_index() == 0:
            result = _write_corpus(encoder, seconds, count, folder, settings, skipped)
            exchange([result.recordings, result.frames, result.units.silent_units, skipped])
            return result
        _check_shared(folder)
        _encode_on_all_hosts(encoder, seconds, count, folder, skipped)
        sizes, frames, silent, skipped = exchange()[0]
        encoder.units = dataclasses.replace(encoder.units, silent_units=tuple(silent))
        return Encoded(folder, sizes, frames, encoder.units, skipped)


def _check_hosts_agree(encoder: Encoder, seconds: dict[Recording, float]) -> None:
    units, lengths = encoder.units, [(recording.name, length) for recording, length in seconds.items()]
    summary = ascii([lengths, units.encoder_digest, units.window])
    if len(set(exchange(hashlib.sha256(summary.encode()).hexdigest()))) > 1:
        raise UserError("The hosts disagree about the recordings or the encoder. Give each the same files and flags.")


def _write_corpus(
    encoder: Encoder,
    seconds: dict[Recording, float],
    count: int,
    folder: Path,
    settings: CorpusOptions,
    skipped: list[str],
) -> Encoded:
    """What process 0 does: it checks the folder, fits k-means, encodes its share and writes the unit files."""
    channels = channel_names(count)
    if count == 1:
        log.info("The recordings have one channel. If each speaker has a file, pair them as in --speaker-files=_A,_B.")
    with _lock_output(folder):
        _check_shared(folder)
        stored, earlier = Units.in_folder(folder), Splits.read(folder, folder / _RECORD)
        share = earlier.choose_share(settings.valid_share)
        own = _unrecorded_files(folder, channels) if earlier.share is None else []
        _check_centroids(folder, stored, settings)
        _refuse_dropping(folder, earlier, [recording.name for recording in seconds])
        expected = _file_names(SPLITS if share else ["train"], channels)
        with writing_folder(folder, "encode", expected=expected, own=own, keep_earlier=True):
            pass  # a file that is in the way is refused now, and not after the work
        if not (earlier.listed or own):  # for a run that resumes this one
            write_share(folder / _RECORD, share)
        if not (stored.centroids or encoder.units.centroids):
            stored = _fit_kmeans(encoder, seconds, len(channels), settings)
        elif not stored.centroids:
            refuse_set(settings, _FITTING, "is for fitting new centroids, and some are given")
        encoder.quantize_with(stored, folder)
        encoder.units.write(folder)
        parts = _encode_on_all_hosts(encoder, seconds, count, folder, skipped)
        _refuse_dropping(folder, earlier, parts)
        splits = earlier.assign(list(parts), share)
        with writing_folder(folder, "encode", own=own) as scratch:
            counts = _assemble(scratch, splits, parts, channels, encoder.units.clusters or 0)
        write_share(folder / _RECORD, share)
        write_sources(folder, list(seconds))
        silent = tuple(np.flatnonzero(counts[:, 0] > counts[:, 1]).tolist())
        encoder.units = dataclasses.replace(encoder.units, silent_units=silent)
        encoder.units.write(folder)
    sizes = {split: len(names) for split, names in splits.items()}
    return Encoded(folder, sizes, int(counts.sum()) // len(channels), encoder.units, skipped)


@contextlib.contextmanager
def _lock_output(folder: Path) -> Iterator[None]:
    taken = [
        path for name in ("train.*", "valid.*", FILE, CENTROIDS) for path in folder.glob(name) if path.suffix != ".tsv"
    ]
    if taken and not (folder / PARTS).is_dir():
        raise UserError(f"{taken[0]} is not from encode, which could overwrite it. Choose another folder.")
    (folder / PARTS).mkdir(parents=True, exist_ok=True)
    with locked(folder / PARTS / ".lock", f"Another encoder is writing to {folder}."):
        yield


def _file_names(splits: Sequence[str], channels: Sequence[str]) -> list[str]:
    return [f"{split}.{suffix}" for split in splits for suffix in ("ids", *channels)]


def _unrecorded_files(folder: Path, channels: Sequence[str]) -> list[str]:
    """What an earlier run wrote, in a folder that has no record of it, as those of version 0.2 have none."""
    splits = [split for split in SPLITS if (folder / f"{split}.ids").exists()] or list(SPLITS)
    return [name for name in _file_names(splits, channels) if (folder / name).exists()]


def _check_centroids(folder: Path, stored: Units, settings: CorpusOptions) -> None:
    if stored.centroids:
        if settings.clusters not in (None, stored.clusters):
            raise UserError(f"{folder} has {stored.clusters} clusters. For {settings.clusters}, choose another folder.")
        log.info("Keeping the centroids in %s. New ones need another folder.", folder)


def _refuse_dropping(folder: Path, earlier: Splits, names: Collection[str]) -> None:
    if gone := earlier.listed.keys() - set(map(label, names)):
        raise UserError(
            f"This would drop {len(gone)} recording(s) from {folder}, such as {min(gone)}. Put them all under one "
            f"input, with one number of channels, or choose another folder with --centroids={folder}. "
            "To drop them, delete the .ids files."
        )


def _fit_kmeans(encoder: Encoder, seconds: dict[Recording, float], channels: int, settings: CorpusOptions) -> Units:
    cluster, clusters = optional("sklearn.cluster", "audio"), settings.clusters or 500
    recordings, length = list(seconds), _EXCERPT * encoder.hop / encoder.rate
    ends = np.cumsum(np.ceil(np.array(list(seconds.values())) / length).astype(int))
    size = min(settings.kmeans_frames, int(sum(seconds.values()) / length * _EXCERPT + 1) * channels)
    sample, count = np.empty((size, encoder.width), np.float32), 0

    def excerpts() -> Iterator[tuple[tuple[int, int], Blocks]]:
        """Audio from random places, each with its number and how many of its first frames another one has too."""
        for excerpt in np.random.default_rng(settings.seed).permutation(ends[-1]):
            index, number = locate(ends, excerpt)
            start = max(min(number * length, seconds[recordings[index]] - length), 0)  # whole ones compile one shape
            try:
                blocks = list(recordings[index].blocks(encoder.rate, start, length))
            except Unreadable:  # it is named when its turn comes
                continue
            yield (excerpt, round((number * length - start) / length * _EXCERPT)), blocks

    with tqdm(total=size, desc="Sampling for k-means", unit="frame", disable=None, leave=False) as bar:
        for (_, repeated), pieces in itertools.groupby(encoder.pieces(excerpts(), quantize=False), lambda x: x[0]):
            states = np.concatenate([piece for _, piece, _ in pieces], 1)
            new = states[:, repeated:].swapaxes(0, 1).reshape(-1, sample.shape[1])[: size - count]
            sample[count : count + len(new)] = new
            bar.update(len(new))
            if (count := count + len(new)) == size:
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


def _encode_on_all_hosts(
    encoder: Encoder, seconds: dict[Recording, float], channels: int, folder: Path, skipped: list[str]
) -> dict[str, Path]:
    """Each recording's file of units and speech activity [2, channel, frame], by its name."""
    units, batch_frames = exchange([encoder.units.known(), encoder.batch_frames] if jax.process_index() == 0 else None)[
        0
    ]
    encoder.quantize_with(Units(**units), "process 0")
    # Rounding can depend on a batch's shape. So batches stay within groups, which are the same for any number of hosts.
    enough = _GROUP_BATCHES * batch_frames * encoder.hop / encoder.rate / channels
    groups = list(groups_of_size(seconds, seconds.__getitem__, enough))[jax.process_index() :: jax.process_count()]
    shares = exchange(_encode_new(encoder, groups, seconds, channels, folder / PARTS))
    files = {name: file for found, _ in shares for name, file in found.items()}
    failures = {name: reason for _, failed in shares for name, reason in failed.items()}

    def part(recording: Recording) -> Path:
        if recording.name in failures:
            raise Unreadable(failures[recording.name])
        return folder / PARTS / str(files[recording.name])

    return {recording.name: path for recording, path in read_each(seconds, part, skipped)}


def _check_shared(folder: Path) -> None:
    """Refuses a folder in which another host cannot see what process 0 writes."""
    if jax.process_count() == 1:
        return
    marker = folder / PARTS / f".shared-{secrets.token_hex(8)}"
    try:
        if jax.process_index() == 0:
            marker.touch()
        if not all(exchange(marker.with_name(exchange(marker.name)[0]).exists())):
            raise UserError(f"{folder} is not shared by all hosts. Put it on a shared file system.")
    finally:
        marker.unlink(missing_ok=True)


def _encode_new(
    encoder: Encoder, groups: list[list[Recording]], seconds: dict[Recording, float], channels: int, folder: Path
) -> tuple[dict[str, str], dict[str, str]]:
    """Encodes the recordings that have no result yet. By their names, it gives the results' files and the failures."""
    units, parts, failures = encoder.units, dict[Recording, Path](), dict[str, str]()
    recordings = [recording for group in groups for recording in group]
    for recording in tqdm(recordings, "Comparing with earlier runs", unit="file", delay=2, disable=None, leave=False):
        stop_if_another_failed()
        with _noting_failure(recording, failures):
            parts[recording] = _find_part(recording, units, folder)
    new = {recording for recording, path in parts.items() if not _is_whole(path, channels, units.clusters or 0)}
    log.info("Encoding %d of %d recordings", len(new), len(parts))
    total, written = round(sum(seconds[recording] for recording in new)), set()

    def blocks(recording: Recording) -> Blocks:
        stop_if_another_failed()
        with _noting_failure(recording, failures):
            yield from recording.blocks(encoder.rate)

    streams = ([(recording, blocks(recording)) for recording in group if recording in new] for group in groups)
    every = itertools.chain.from_iterable(encoder.pieces(group, quantize=True) for group in streams)
    with tqdm(total=total, unit="s", unit_scale=True, disable=None) as bar:
        for recording, pieces in itertools.groupby(every, lambda piece: piece[0]):
            numbers, loudness = [], []
            for _, found, levels in pieces:
                numbers.append(found)
                loudness.append(levels)
                bar.update(min(found.shape[1] * encoder.hop / encoder.rate, total - bar.n))
            if recording.name not in failures:
                both = np.array(
                    [np.concatenate(numbers, 1), speaking(loudness)], np.min_scalar_type(units.clusters or 0)
                )
                with replacing(parts[recording]) as scratch, scratch.open("wb") as file:
                    np.save(file, both)
                written.add(recording)
    for recording in new - written:
        failures.setdefault(recording.name, f"{recording.paths[0]} is shorter than one frame.")
    return {recording.name: path.name for recording, path in parts.items()}, failures


@contextlib.contextmanager
def _noting_failure(recording: Recording, failures: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        failures[recording.name] = str(error)


def _find_part(recording: Recording, units: Units, folder: Path) -> Path:
    """Where a recording's result is kept. The name is a hash of all that decides it, the audio's bytes included."""

    def named(audio: object) -> Path:
        key = ascii([recording.name, audio, units.encoder_digest, units.window, units.centroids_digest])
        return folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npy"

    part, files = named(recording.digests()), [(path.name, path.stat()) for path in recording.paths]
    # Version 0.2 went by size and time, and misread MP3s. No program can set back the time of a file's last change.
    old = named([(name, status.st_size, status.st_mtime_ns) for name, status in files])
    if old.exists() and all(
        status.st_ctime_ns < old.stat().st_mtime_ns and not name.lower().endswith(".mp3") for name, status in files
    ):
        old.replace(part)
    return part


def _is_whole(part: Path, channels: int, clusters: int) -> bool:
    """Whether a result is there and undamaged. A crash or a copy may have cut it."""
    try:
        units, active = read_array(part, part)
    except (OSError, TypeError, ValueError):
        return False
    return units.shape[:-1] == (channels,) and units.size > 0 and units.max() < clusters and active.max() <= 1


def _assemble(
    folder: Path, splits: dict[str, list[str]], parts: dict[str, Path], channels: Sequence[str], clusters: int
) -> Int[np.ndarray, "clusters 2"]:
    """Writes the text files, and counts each unit's frames without and with speech."""
    counts = np.zeros((clusters, 2), int)
    for split, names in splits.items():
        with contextlib.ExitStack() as stack:
            paths = [folder / name for name in _file_names([split], channels) if names]
            files = [stack.enter_context(path.open("w", encoding="utf-8")) for path in paths]
            for name in names:
                units, active = np.load(parts[name])
                np.add.at(counts, (units, active), 1)
                lines = [label(name), *(" ".join(map(str, row)) for row in units.tolist())]
                for file, line in zip(files, lines, strict=True):
                    file.write(line + "\n")
    return counts
