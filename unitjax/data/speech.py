"""Speech manifests as a model's sources."""

import contextlib
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unitjax.core.errors import UserError
from unitjax.core.files import read_lines
from unitjax.core.options import Count, options
from unitjax.data import generated
from unitjax.data.batching.collate import Arrays, stack
from unitjax.data.batching.examples import ExampleConfig
from unitjax.data.formats import audio
from unitjax.data.formats.dictionary import Dictionary
from unitjax.data.formats.lines import locate
from unitjax.data.formats.manifest import Manifest, split_path
from unitjax.data.formats.speech_config import SpeechConfig, Transform
from unitjax.data.formats.yaml_file import beside, needed
from unitjax.data.frontend import Frontend

log = logging.getLogger(__name__)

_KEPT_BYTES = 2**28  # of features computed from audio, so that a small corpus is read once
_CHECKED_ROWS = 8
_SLACK = 5  # frames that a manifest may be off, as one is that divides the samples by the hop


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
    return [
        line.strip()
        for line in read_lines(needed(folder, config.speaker_set_filename, "the speaker set"))
        if line.strip()
    ]


def kept_speakers(listed: list[str], inherited: Mapping[str, Any] | None) -> list[str]:
    """Trained weights have a row for each speaker, so their order holds if a file lists the same in another."""
    return inherited["speakers"] if inherited and set(inherited["speakers"]) == set(listed) else listed


def find_root(manifest: Manifest, first: Any, config_yaml: str, config_class: type[SpeechConfig]) -> Path:
    """The folder that a manifest's relative paths start from, judged by its `first` one."""
    if manifest.path is None or not isinstance(first, str):
        return Path()
    folders, settings = [manifest.path.parent, Path()], manifest.path.parent / config_yaml
    if settings.is_file() and (named := config_class.load(settings).audio_root):
        folders.insert(0, beside(settings.parent, named) or settings.parent)
    return next((folder for folder in folders if (folder / audio.split_location(first)[0]).exists()), folders[0])


@contextlib.contextmanager
def located(manifest: Manifest, index: int) -> Iterator[None]:
    """Puts a row's place in front of errors."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{manifest.place(index)}: {error}") from None


def read_vector(value: Any, root: Path) -> np.ndarray:
    """Numbers, or the .npy file that holds them."""
    found = audio.read(os.fspath(value), root) if isinstance(value, str | os.PathLike) else value
    if isinstance(found, audio.Audio):
        raise UserError(f"{value} is audio, not a .npy array.")
    return np.asarray(found, np.float32).ravel()


def read_vectors(manifest: Manifest, values: Sequence[Any], root: Path, width: int | None = None) -> Any:
    """One for each row: as a list or, if they must have a `width`, as an array."""
    vectors = []
    for index, value in enumerate(values):
        with located(manifest, index):
            vectors.append(read_vector(value, root))
            if width and len(vectors[-1]) != width:
                raise UserError(f"the speaker vector has {len(vectors[-1])} values, and the model's have {width}.")
    return np.array(vectors) if width else vectors


def named_dictionary(folder: Path, name: str | None, task: str) -> Dictionary:
    if (path := beside(folder, name or "dict.txt")) is None:
        raise UserError(
            f"{folder} has no {name}. To make it, run: python -m unitjax.preprocess --task={task} --data={folder}"
        )
    log.info("Using %s", path)
    return Dictionary.load(path)


def speaker_vectors(manifest: Manifest, config_yaml: str) -> tuple[Sequence[Any], Path]:
    """From a speaker_embed column, or else by id from the manifest of the same name under target_speaker_embed."""
    if (
        "speaker_embed" in manifest.columns
        or manifest.path is None
        or not (manifest.path.parent / config_yaml).is_file()
    ):
        values = manifest.column("speaker_embed")
        return values, find_root(manifest, values[0], config_yaml, SpeechConfig)
    settings = manifest.path.parent / config_yaml
    folder = needed(settings.parent, SpeechConfig.load(settings).target_speaker_embed or "?", "target_speaker_embed")
    values = manifest.matched(Manifest.read(split_path(folder, manifest.path.stem)), "speaker_embed")
    return values, next((root for root in (folder, settings.parent) if (root / values[0]).exists()), Path())


class Recordings:
    """One manifest's inputs."""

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

        That is how training meets them: looking for them first would take a whole pass over the audio.
        """
        self.manifest, self._frontend, self._transforms, self._skip_bad = manifest, frontend, transforms, skip_bad
        self.locations = manifest.column("audio", "src_audio")
        self.root = find_root(manifest, next(iter(self.locations), None), config_yaml, SpeechConfig)
        self.left_out: set[int] = set()
        self._kept: dict[int, np.ndarray] = {}
        self._room = _KEPT_BYTES
        self._check_files(range(len(manifest)))
        self.sizes = self._measure()

    def read(self, index: int, seed: Any) -> np.ndarray:
        """One row's input [frame, feature]."""
        with self._skipping(index):
            features, size = self._features(index), self.sizes[index]
            with located(self.manifest, index):
                if not len(features):
                    raise UserError("it is empty, or shorter than one frame.")
                if len(features) > size + _SLACK:
                    raise UserError(f"it has {len(features)} frames, not {size}. Mend or remove n_frames.")
                return self._frontend.transformed(features[:size], self._transforms, seed)
        return np.empty((0, self._frontend.width), np.float32)

    @contextlib.contextmanager
    def _skipping(self, index: int) -> Iterator[None]:
        """Counts a row's fault instead of raising it, if that is wanted and most rows are still good."""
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
        """So that a missing one does not stop a run hours in."""
        paths = ((row, self.locations[row]) for row in rows)
        for name, row in {audio.split_location(x)[0]: row for row, x in paths if isinstance(x, str)}.items():
            if not name:
                raise UserError(f"{self.manifest.place(row)}: the audio column is empty.")
            if not (path := self.root / Path(name).expanduser()).is_file():
                raise UserError(f"{self.manifest.place(row)}: {path} does not exist.")

    def _features(self, index: int) -> np.ndarray:
        if index in self._kept:
            return self._kept[index]
        with located(self.manifest, index):
            value = self.locations[index]
            is_path = isinstance(value, str | os.PathLike)
            axes = 2 if self._frontend.config.use_audio_input else 1  # of a waveform, as opposed to features
            source = audio.read(os.fspath(value), self.root, axes) if is_path else audio.as_floats(value, axes)
            features = self._frontend.features(source)
        if (isinstance(source, audio.Audio) or source.ndim == 1) and features.nbytes <= self._room:
            self._kept[index], self._room = features, self._room - features.nbytes
        return features

    def _measure(self) -> np.ndarray:
        """The manifest's own numbers, if a sample bears them out. Some manifests count samples instead."""
        count = len(self.manifest)
        sample = np.unique(np.linspace(0, count - 1, min(count, _CHECKED_ROWS), dtype=int))
        measured = {index: self._frames(index) for index in sample.tolist()}
        if set(measured.values()) == {None}:
            self._features(0)  # raises: the fault is in the settings, and not in a row
        if (stated := self.manifest.get("n_frames", "src_n_frames")) and all(str(x).isdecimal() for x in stated):
            sizes = np.array([min(int(size), 2**31 - 1) for size in stated], np.int32)
            if all(frames is None or 0 <= sizes[index] - frames <= _SLACK for index, frames in measured.items()):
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

    def read(self, indices: np.ndarray, width: int, epoch: int) -> Arrays:
        def features(index: int) -> np.ndarray:
            if index < 0:
                return np.empty((0, self._width), np.float32)
            part, row = self._find(index)
            return part.read(row, [self._seed, epoch, index])

        rows = list(map(features, indices.tolist()))
        arrays = {"source": stack(rows, width), "source_lengths": np.array([len(row) for row in rows], np.int32)}
        return arrays | {name: values[indices] for name, values in self.extras.items()}

    def repeats(self, alpha: float) -> np.ndarray | None:
        """How often each comes in an epoch, if language pairs get shares of their frames to the power alpha."""
        if alpha == 1 or len(self.parts) == 1:
            return None
        groups: list[Any] = []
        for number, part in enumerate(self.parts):
            languages = [column[0] for name in ("src_lang", "tgt_lang") if (column := part.manifest.get(name))]
            groups.append(tuple(languages) or number)
        frames = Counter[Any]()
        for group, part in zip(groups, self.parts, strict=True):
            frames[group] += int(part.sizes.sum())
        scale = frames.total() / sum(size**alpha for size in frames.values())
        return np.repeat([scale * frames[group] ** (alpha - 1) for group in groups], np.diff(self._ends, prepend=0))

    def _find(self, index: int) -> tuple[Recordings, int]:
        number, row = locate(self._ends, index)
        return self.parts[number], row
