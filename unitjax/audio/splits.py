"""Which recordings `encode` holds out. One that is in a split stays there, unless another share is asked for."""

import dataclasses
import hashlib
import json
import logging
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from unitjax.core.errors import UserError
from unitjax.core.files import read_json, read_lines
from unitjax.core.outputs import replacing

log = logging.getLogger(__name__)

SPLITS = ("train", "valid")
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
