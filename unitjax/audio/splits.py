"""Which recordings are in each split of a folder that `encode` wrote, and where they are.

A recording stays in its split, unless another share is asked for.
"""

import dataclasses
import hashlib
import itertools
import json
import logging
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from unitjax.core.errors import UserError
from unitjax.core.files import read_json, read_lines
from unitjax.core.outputs import replacing
from unitjax.data.formats.json_lines import Record
from unitjax.data.formats.units import Units
from unitjax.data.recordings import MAX_CHANNELS, Recording, channel_names

log = logging.getLogger(__name__)

SPLITS = ("train", "valid")
PARTS = ".encoded"  # each recording's result, so that a second run does only what is new
_SOURCES = f"{PARTS}/recordings.json"
_DEFAULT_SHARE = 0.05


@dataclasses.dataclass(frozen=True)
class Splits:
    """A folder's splits as the last run left them."""

    listed: dict[str, str]  # each recording's split, by its label
    share: float | None  # None if it is not recorded

    @classmethod
    def read(cls, folder: Path, record: Path) -> "Splits":
        lists = [path for split in SPLITS if (path := folder / f"{split}.ids").is_file()]
        listed = {line.rstrip("\n"): path.stem for path in lists for line in read_lines(path)}
        try:
            return cls(listed, float(read_json(record)["valid_share"]))
        except (OSError, UserError, KeyError, TypeError, ValueError):  # the lists then tell the share
            return cls(listed, None)

    def choose_share(self, asked: float | None) -> float:
        """The share to hold out: the one asked for, or else the recorded one, or else one that gives these splits."""
        if asked is not None:
            return asked
        if self.share is not None:
            return self.share
        if self._result_from(_DEFAULT_SHARE):
            return _DEFAULT_SHARE
        held_out = [_rank(name) for name, split in self.listed.items() if split == "valid"]
        others = [_rank(name) for name, split in self.listed.items() if split == "train"]
        return (max(held_out) + min(others, default=1)) / 2 if held_out else 0

    def assign(self, names: Sequence[str], share: float) -> dict[str, list[str]]:
        """The recordings of each split. New ones go by a hash of their names."""
        is_same_share = share == self.choose_share(None) or self._result_from(share)
        if not is_same_share:
            log.info("Splitting anew, with a valid_share of %g.", share)
        held_out = _held_out(names, share, self.listed if is_same_share else {})
        return {"train": [x for x in names if x not in held_out], "valid": [x for x in names if x in held_out]}

    def _result_from(self, share: float) -> bool:
        return _held_out(self.listed, share, {}) == {name for name, split in self.listed.items() if split == "valid"}


def write_share(record: Path, share: float) -> None:
    with replacing(record) as scratch:
        scratch.write_text(json.dumps({"valid_share": share}) + "\n", encoding="utf-8")


def write_sources(folder: Path, recordings: Sequence[Recording]) -> None:
    paths = {label(each.name): [str(path.absolute()) for path in each.paths] for each in recordings}
    with replacing(folder / _SOURCES) as scratch:
        scratch.write_text(json.dumps(paths) + "\n", encoding="utf-8")


def read_split(folder: Path, split: str) -> Iterator[tuple[str, Record]]:
    """Each recording of a split as a record, with its name under "audio", after its place for messages."""
    channels = itertools.takewhile(lambda name: (folder / f"{split}.{name}").is_file(), channel_names(MAX_CHANNELS))
    paths = {"audio": folder / f"{split}.ids"} | {name: folder / f"{split}.{name}" for name in channels}
    if len(paths) == 1 or not paths["audio"].is_file():
        raise UserError(f"{folder} has no {split}.ids and {split}.unitA, as encode writes them.")
    about = Units.in_folder(folder).record_entry()
    for number, lines in enumerate(itertools.zip_longest(*map(read_lines, paths.values())), 1):
        if None in lines:
            raise UserError(f"{list(paths.values())[lines.index(None)]} ends before line {number}.")
        record = {key: line.rstrip("\n") for key, line in zip(paths, lines, strict=True)}
        yield f"{folder / split}.unit*, line {number}", record | about


def read_sources(folder: Path) -> dict[str, Recording]:
    """The recordings that a folder was encoded from, by their labels."""
    try:
        return {name: Recording(name, tuple(map(Path, x))) for name, x in read_json(folder / _SOURCES).items()}
    except (OSError, UserError, TypeError):
        return {}


def label(name: str) -> str:
    """A recording's name as a line of an .ids file."""
    return " ".join(name.splitlines()).encode(errors="backslashreplace").decode()


def _rank(name: str) -> float:
    return int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:6]) / 2**48


def _held_out(names: Collection[str], share: float, settled: dict[str, str]) -> set[str]:
    """The validation recordings. Each split gets at least one, as far as those that are not `settled` allow."""
    kept = {name for name in names if settled.get(label(name)) == "valid"}
    free = sorted((name for name in names if label(name) not in settled), key=_rank)
    count = max(sum(_rank(name) < share for name in free), share > 0 and not kept)
    return kept | set(free[: min(count, len(names) - len(kept) - 1)])
