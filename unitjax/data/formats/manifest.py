"""Manifests: TSV tables with a header line, an id column, and a row for each utterance."""

import csv
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from unitjax.core.errors import UserError
from unitjax.core.files import in_groups, read_lines
from unitjax.data.formats.lines import locate
from unitjax.data.shapes import Ids

Column = Sequence[Any]  # strings from a file, or whatever was passed from Python: paths, arrays, numbers

_TITLE_LINES = 10


@dataclasses.dataclass(frozen=True)
class Manifest:
    path: Path | None  # None if it came from Python
    columns: Mapping[str, Column]
    place: Callable[[int], str]  # a row's file and line, for messages

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        return next(cls.in_parts(path, 2**62))

    @classmethod
    def in_parts(cls, path: Path, rows: int = 16384) -> Iterator["Manifest"]:
        """Reads a file `rows` rows at a time. Quotation marks are text, as in fairseq, unless the header is quoted."""
        lines = ((number, line.rstrip("\n")) for number, line in enumerate(read_lines(path), 1) if line.strip())
        names, quoted = _header(path, lines)
        first = None
        for first, group in in_groups(lines, rows):  # noqa: B007
            table, numbers = [], [number for number, _ in group]
            for number, line in group:
                fields = [field.strip() for field in _fields(line, quoted)]
                if len(fields) < len(names) or any(fields[len(names) :]):
                    raise UserError(f"{path}, line {number}: {len(fields)} columns, but the header has {len(names)}.")
                table.append(fields[: len(names)])
            columns = dict(zip(names, zip(*table, strict=True), strict=True))
            yield cls(path, columns, lambda index, numbers=numbers: f"{path}, line {numbers[index]}")  # type: ignore[misc]
        if first is None:
            raise UserError(f"{path} has a header but no rows.")

    @classmethod
    def of(cls, inputs: Sequence[object], main: str) -> "Manifest":
        """A manifest from dicts with its columns as keys, or from the values of the `main` column alone."""
        records = [each if isinstance(each, Mapping) else {main: each} for each in inputs]
        names = records[0].keys() if records else {main}
        if any(record.keys() != names for record in records):
            raise UserError("All inputs must have the same keys.")
        columns = {name: [record[name] for record in records] for name in names}
        return cls(None, {"id": list(map(str, range(len(records)))), **columns}, lambda index: f"Input {index + 1}")

    @classmethod
    def joined(cls, parts: Sequence["Manifest"]) -> "Manifest":
        """The manifests concatenated, with the columns that all of them have."""
        ends = np.cumsum(list(map(len, parts)))

        def place(index: int) -> str:
            number, row = locate(ends, index)
            return parts[number].place(row)

        names = [name for name in parts[0].columns if all(name in part.columns for part in parts)]
        return cls(parts[0].path, {name: [x for part in parts for x in part.columns[name]] for name in names}, place)

    def __len__(self) -> int:
        return len(self.columns["id"])

    def get(self, *names: str) -> Column | None:
        """The first of these columns that the manifest has, or None."""
        return next((self.columns[name] for name in names if name in self.columns), None)

    def column(self, *names: str) -> Column:
        if (found := self.get(*names)) is None:
            raise UserError(
                f"{self.path or 'The input'} has no {' or '.join(names)}; it has {', '.join(self.columns)}."
            )
        return found

    def integers(self, name: str) -> list[Ids]:
        """Parses a column whose cells hold non-negative integers, such as units or durations."""
        rows = []
        for index, value in enumerate(self.column(name)):
            text = value if isinstance(value, str) else " ".join(map(str, np.ravel(value)))
            if stray := re.search(r"(?<!\S)[0-9]{0,9}([^0-9\s]|[0-9]{10})\S*", text):
                raise UserError(
                    f"{self.place(index)}: {name} must be whole numbers with spaces, not {stray[0][:20]!r}."
                )
            rows.append(np.array(text.split(), np.int32))
        return rows

    def matched(self, other: "Manifest", name: str) -> Column:
        """The column `name` of another manifest, in the order of this one's ids."""
        by_id: dict[str, object] = {}
        for index, (key, value) in enumerate(zip(other.columns["id"], other.column(name), strict=True)):
            if by_id.setdefault(key, value) != value:
                raise UserError(f"{other.place(index)}: the id {key} stands twice, with different {name}.")
        for index, key in enumerate(self.columns["id"]):
            if key not in by_id:
                raise UserError(f"{other.path} has no id {key}, which {self.place(index)} needs.")
        return [by_id[key] for key in self.columns["id"]]

    def indices_in(self, names: Sequence[str], column: str, what: str) -> Int[np.ndarray, " N"]:
        """The index in `names` of each value of a column. `what` says what the names are, for messages."""
        ids = {name: index for index, name in enumerate(names)}
        values = [str(value) for value in self.column(column)]
        for index, value in enumerate(values):
            if value not in ids:
                raise UserError(
                    f"{self.place(index)}: {value!r} is not among the model's {what}: {', '.join(ids):.200}"
                )
        return np.array([ids[value] for value in values], np.int32)


def split_path(folder: Path, split: str) -> Path:
    path = folder / f"{split.removesuffix('.tsv')}.tsv"
    if not path.is_file():
        others = ", ".join(sorted(each.stem for each in folder.glob("*.tsv"))) or "none"
        raise UserError(
            f"{folder} has no {path.name}. Name one of its splits ({others}) with data.train_subset or --split."
        )
    return path


def table_text(columns: Mapping[str, Column]) -> str:
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)


def _fields(line: str, quoted: bool) -> list[str]:
    return next(csv.reader([line], delimiter="\t")) if quoted else line.split("\t")


def _header(path: Path, lines: Iterator[tuple[int, str]]) -> tuple[list[str], bool]:
    """Finds the header among the first lines, and returns its column names and whether they are quoted."""
    for number, line in itertools.islice(lines, _TITLE_LINES):
        quoted = line.startswith('"')
        names = [re.sub(r"[ -]+", "_", name.strip().lower()) for name in _fields(line[: 10**4].rstrip(), quoted)]
        if "id" in names and len(names) > 1:
            if len(set(names)) < len(names):
                raise UserError(f"{path}, line {number}: two columns have the same name.")
            return names, quoted
        if re.match(r'\W*id["\s]*[,; |]', line, re.IGNORECASE):
            raise UserError(f"{path}, line {number}: the columns must have tabs between them.")
    raise UserError(f"{path}, line 1: expected a header with tabs between its columns, one of which is id.")
