"""The speech tasks' data: their options, and the utterances and speaker vectors that manifests list."""

import contextlib
import logging
import os
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from unitjax.core.errors import UserError
from unitjax.core.files import Json, PathLike, read_lines
from unitjax.core.options import Count, options
from unitjax.data import generated
from unitjax.data.batching.collate import Arrays, stack
from unitjax.data.batching.examples import ExampleConfig
from unitjax.data.formats import audio
from unitjax.data.formats.dictionary import Dictionary
from unitjax.data.formats.lines import locate
from unitjax.data.formats.manifest import Column, Manifest, split_path
from unitjax.data.formats.speech_config import SpeechConfig, Transform
from unitjax.data.formats.yaml_file import beside, needed
from unitjax.data.frontend import Frontend
from unitjax.data.shapes import Features, Indices, Lengths

log = logging.getLogger(__name__)

_CACHE_BYTES = 2**28  # of features computed from audio, so that a small corpus is read once
_CHECKED_ROWS = 8
_FRAME_TOLERANCE = 5  # of n_frames, which some manifests compute as the samples divided by the hop


@options
class ManifestConfig(ExampleConfig):
    train_subset: str = "train"
    """The manifests to train on, with commas between them."""
    config_yaml: str = "config.yaml"
    """The data configuration, in the data folder."""

    def root(self) -> Path:
        return self.folder(generated.speech)

    def has(self, split: str) -> bool:
        return (self.root() / f"{split}.tsv").is_file()

    def manifests(self, splits: str) -> list[Manifest]:
        return [Manifest.read(split_path(self.root(), split.strip())) for split in splits.split(",")]


@options
class DataConfig(ManifestConfig):
    max_tokens: Count = 20_000
    """Rows times their frames in one pass, over all devices."""
    multitask_config_yaml: str | None = None
    """Auxiliary tasks, in the data folder."""


@options
class UnitDataConfig(DataConfig):
    target_code_size: Count | None = None
    """How many units there are, if the YAML file names no dictionary; by default as many as the data has."""


def read_speakers(config: SpeechConfig, folder: Path) -> list[str]:
    if not config.speaker_set_filename:
        return []
    lines = read_lines(needed(folder, config.speaker_set_filename, "the speaker set"))
    return [line.strip() for line in lines if line.strip()]


def kept_speakers(listed: list[str], inherited: Mapping[str, Json] | None) -> list[str]:
    """The `listed` speakers, in the order of the inherited embedding rows if those are of the same speakers."""
    return inherited["speakers"] if inherited and set(inherited["speakers"]) == set(listed) else listed


def find_root(manifest: Manifest, first: object, config_yaml: str, config_class: type[SpeechConfig]) -> Path:
    """The folder that a manifest's relative paths start from, judged by its `first` one."""
    if manifest.path is None or not isinstance(first, str):
        return Path()
    folders, settings = [manifest.path.parent, Path()], manifest.path.parent / config_yaml
    if settings.is_file() and (named := config_class.load(settings).audio_root):
        folders.insert(0, beside(settings.parent, named) or settings.parent)
    return next((folder for folder in folders if (folder / audio.split_location(first)[0]).exists()), folders[0])


@contextlib.contextmanager
def located(manifest: Manifest, index: int) -> Iterator[None]:
    """Puts a manifest row's file and line in front of any `UserError`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{manifest.place(index)}: {error}") from None


def read_vector(value: PathLike | ArrayLike, root: Path) -> Float[np.ndarray, " D"]:
    """A flat vector, from numbers or from the .npy file that holds them."""
    found = audio.read(os.fspath(value), root) if isinstance(value, str | os.PathLike) else value
    if isinstance(found, audio.Audio):
        raise UserError(f"{value!s} is audio, not a .npy array.")
    return np.asarray(found, np.float32).ravel()


def read_vectors(manifest: Manifest, values: Column, root: Path, width: int | None = None) -> Any:
    """Reads a vector for each row: a list of them or, if they must have a `width`, one stacked array."""
    vectors = []
    for index, value in enumerate(values):
        with located(manifest, index):
            vectors.append(read_vector(value, root))
            if width and len(vectors[-1]) != width:
                raise UserError(f"the speaker vector has {len(vectors[-1])} values, and the model's have {width}.")
    return np.array(vectors) if width else vectors


def named_dictionary(folder: Path, name: str | None, task: str) -> Dictionary:
    """Loads the dictionary that config.yaml names, or says how to make it."""
    if (path := beside(folder, name or "dict.txt")) is None:
        raise UserError(
            f"{folder} has no {name}. To make it, run: python -m unitjax.preprocess --task={task} --data={folder}"
        )
    log.info("Using %s", path)
    return Dictionary.load(path)


def speaker_vectors(manifest: Manifest, config_yaml: str) -> tuple[Column, Path]:
    """Each row's speaker vector, or its path, and the folder that such paths start from.

    They come from the speaker_embed column, or else by id from the manifest of this name under target_speaker_embed.
    """
    settings = manifest.path and manifest.path.parent / config_yaml
    if "speaker_embed" in manifest.columns or not (manifest.path and settings and settings.is_file()):
        values = manifest.column("speaker_embed")
        return values, find_root(manifest, values[0], config_yaml, SpeechConfig)
    folder = needed(settings.parent, SpeechConfig.load(settings).target_speaker_embed or "?", "target_speaker_embed")
    values = manifest.matched(Manifest.read(split_path(folder, manifest.path.stem)), "speaker_embed")
    return values, next((root for root in (folder, settings.parent) if (root / values[0]).exists()), Path())


class Recordings:
    """The utterances of one manifest, read as a model's input features."""

    def __init__(
        self,
        manifest: Manifest,
        frontend: Frontend,
        transforms: Sequence[Transform],
        config_yaml: str,
        *,
        skip_bad: bool = False,
    ):
        """With `skip_bad`, a row that cannot be used is reported and read as empty.

        Training does that, since looking for such rows first would take a whole pass over the audio.
        """
        self.manifest, self._frontend, self._transforms, self._skip_bad = manifest, frontend, transforms, skip_bad
        self.locations = manifest.column("audio", "src_audio")
        self.root = find_root(manifest, next(iter(self.locations), None), config_yaml, SpeechConfig)
        self.left_out: set[int] = set()
        self._cached: dict[int, np.ndarray] = {}
        self._cache_room = _CACHE_BYTES
        self._check_files(range(len(manifest)))
        self.sizes = self._measure()

    def read(self, index: int, seed: int | Sequence[int]) -> Features:
        """One row's features, after the transforms. A row that is left out has no frames."""
        with self._skipping(index):
            features, size = self._features(index), self.sizes[index]
            with located(self.manifest, index):
                if not len(features):
                    raise UserError("it is empty, or shorter than one frame.")
                if len(features) > size + _FRAME_TOLERANCE:
                    raise UserError(f"it has {len(features)} frames, not {size}. Mend or remove n_frames.")
                return self._frontend.transformed(features[:size], self._transforms, seed)
        return np.empty((0, self._frontend.width), np.float32)

    @contextlib.contextmanager
    def _skipping(self, index: int) -> Iterator[None]:
        """With `skip_bad`, logs and counts a row's error instead of raising it, while most rows are still good."""
        try:
            yield
        except UserError as error:
            if not self._skip_bad:
                raise
            self._check_files([index])  # a disk that went away is not one bad row
            if index not in self.left_out:
                self.left_out.add(index)
                count = f"{len(self.left_out)} of {len(self.manifest)} rows so far"
                if len(self.left_out) > len(self.manifest) / 2:
                    raise UserError(f"{error} That is too many to leave out ({count}).") from None
                log.warning("%s It is left out (%s).", error, count)

    def _check_files(self, rows: Iterable[int]) -> None:
        """Checks that these rows' files exist, so that a missing one does not stop a run hours in."""
        paths = ((row, self.locations[row]) for row in rows)
        for name, row in {audio.split_location(x)[0]: row for row, x in paths if isinstance(x, str)}.items():
            if not name:
                raise UserError(f"{self.manifest.place(row)}: the audio column is empty.")
            if not (path := self.root / Path(name).expanduser()).is_file():
                raise UserError(f"{self.manifest.place(row)}: {path} does not exist.")

    def _features(self, index: int) -> Features:
        if index in self._cached:
            return self._cached[index]
        with located(self.manifest, index):
            value = self.locations[index]
            is_path = isinstance(value, str | os.PathLike)
            axes = 2 if self._frontend.config.use_audio_input else 1  # of a waveform, as opposed to features
            source = audio.read(os.fspath(value), self.root, axes) if is_path else audio.as_floats(value, axes)
            features = self._frontend.features(source)
        if (isinstance(source, audio.Audio) or source.ndim == 1) and features.nbytes <= self._cache_room:
            self._cached[index], self._cache_room = features, self._cache_room - features.nbytes
        return features

    def _measure(self) -> Lengths:
        """Each row's frames: n_frames if a few rows confirm it, or else measured. Some manifests count samples."""
        count = len(self.manifest)
        sample = np.unique(np.linspace(0, count - 1, min(count, _CHECKED_ROWS), dtype=int))
        measured = {index: self._frames(index) for index in sample.tolist()}
        if set(measured.values()) == {None}:
            self._features(0)  # raises: the fault is in the settings, and not in a row
        if (stated := self.manifest.get("n_frames", "src_n_frames")) and all(str(x).isdecimal() for x in stated):
            sizes = np.array([min(int(size), 2**31 - 1) for size in stated], np.int32)
            if all(
                frames is None or 0 <= sizes[index] - frames <= _FRAME_TOLERANCE for index, frames in measured.items()
            ):
                return sizes
            log.info("n_frames in %s does not count feature frames, so every row is measured.", self.manifest.path)
        return np.array([measured.get(index) or self._frames(index) or 0 for index in range(count)], np.int32)

    def _frames(self, index: int) -> int | None:
        """A row's length, or None if it is left out."""
        with self._skipping(index):
            return len(self._features(index))
        return None


class Utterances:
    """Several manifests as one `Sources`. `extras` are further arrays with a row for each utterance."""

    def __init__(self, parts: Sequence[Recordings], extras: Arrays, width: int, seed: int):
        self.parts, self.extras, self._width, self._seed = parts, extras, width, seed
        self.sizes = np.concatenate([part.sizes for part in parts])
        self._ends = np.cumsum([len(part.sizes) for part in parts])

    def place(self, index: int) -> str:
        part, row = self._find(index)
        return part.manifest.place(row)

    def read(self, indices: Indices, width: int, epoch: int) -> Arrays:
        def features(index: int) -> Features:
            if index < 0:
                return np.empty((0, self._width), np.float32)
            part, row = self._find(index)
            return part.read(row, [self._seed, epoch, index])

        rows = list(map(features, indices.tolist()))
        arrays = {"source": stack(rows, width), "source_lengths": np.array([len(row) for row in rows], np.int32)}
        return arrays | {name: values[indices] for name, values in self.extras.items()}

    def repeats(self, alpha: float) -> Float[np.ndarray, " N"] | None:
        """Each utterance's mean count in an epoch, with language pairs sampled by their frames to the power alpha."""
        if alpha == 1 or len(self.parts) == 1:
            return None
        groups: list[Hashable] = []
        for number, part in enumerate(self.parts):
            languages = [column[0] for name in ("src_lang", "tgt_lang") if (column := part.manifest.get(name))]
            groups.append(tuple(languages) or number)
        frames = Counter[Hashable]()
        for group, part in zip(groups, self.parts, strict=True):
            frames[group] += int(part.sizes.sum())
        scale = frames.total() / sum(size**alpha for size in frames.values())
        return np.repeat([scale * frames[group] ** (alpha - 1) for group in groups], np.diff(self._ends, prepend=0))

    def _find(self, index: int) -> tuple[Recordings, int]:
        number, row = locate(self._ends, index)
        return self.parts[number], row
