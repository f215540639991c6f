"""Reading text files."""

import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from unitjax.core.errors import UserError

PathLike = str | os.PathLike[str]
Json = Any  # a value as parsed from JSON or YAML
JsonObject = dict[str, Json]

MAX_LINE_CHARACTERS = 2**27  # a week of speech on one line
MAX_JSON_BYTES = 2**20
_UNDECODED = re.compile("[\udc80-\udcff]")
_LFS_POINTER = "version https://git-lfs"


def read_lines(path: Path, *, keep_marks: bool = False) -> Iterator[str]:
    """The lines of a UTF-8 file as `wc -l` counts them, or of a file whose lines all end in a carriage return.

    Every ending becomes a line feed. Joining files leaves byte-order marks at the start of later lines too,
    which are dropped like the first unless `keep_marks` is set.
    """
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="\n") as file:
        for number, line in enumerate(_split_lines(file), 1):
            if not line.isascii() and _UNDECODED.search(line):
                raise UserError(f"{path}, line {number}: not UTF-8 text. Save the file as UTF-8.")
            if "\0" in line:
                raise UserError(
                    f"{path}, line {number}: there is a NUL byte. If the file is UTF-16, save it as UTF-8; "
                    "otherwise it is damaged, or not text."
                )
            if number == 1 and line.startswith(_LFS_POINTER):
                refuse_pointer(path)
            if len(line) >= MAX_LINE_CHARACTERS:
                raise UserError(f"{path}, line {number}: longer than {MAX_LINE_CHARACTERS:,} characters.")
            if "\r" in line and "\r" in (line := line.rstrip("\r\n") + "\n"):
                before = line.partition("\r")[0][-20:]
                raise UserError(
                    f"{path}, line {number}: there is a carriage return (\\r) inside the line, after {before!r}. "
                    "Replace it with a space, or with a line feed if the line ends there."
                )
            yield line if keep_marks else line.lstrip("\ufeff")


def _split_lines(file: TextIO) -> Iterator[str]:
    """Splits a file at its line feeds or, if it has none, at its carriage returns."""
    line = file.readline(MAX_LINE_CHARACTERS)
    while "\r" in line and not line.endswith("\n"):
        *whole, rest = line.split("\r")
        yield from (f"{each}\n" for each in whole)
        line = rest + file.readline(MAX_LINE_CHARACTERS)
    while line:
        yield line
        line = file.readline(MAX_LINE_CHARACTERS)


def peek(path: Path) -> tuple[str, Iterator[str]]:
    """The first line that is not blank, and all the lines. The file is opened once, so it may be a pipe."""
    ahead, lines = itertools.tee(read_lines(path))
    return next(filter(None, map(str.strip, ahead)), ""), lines


def refuse_pointer(path: Path) -> None:
    """Raises a `UserError` if the file is a Git LFS pointer."""
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER.encode():
            raise UserError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def read_json(path: Path) -> JsonObject:
    """Reads a small settings file that holds one JSON object."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise UserError(f"{path} is larger than {MAX_JSON_BYTES:,} bytes, too large for a configuration.")
    text = "".join(read_lines(path))
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path}, line {getattr(error, 'lineno', 1)}: not JSON ({getattr(error, 'msg', error)})."
        ) from None
    if not isinstance(content, dict):
        raise UserError(f"{path}, line 1: expected a JSON object.")
    return content


def in_groups[T](items: Iterable[T], size: int = 16384) -> Iterator[tuple[int, list[T]]]:
    """Splits a stream into lists, each with its first index. They are long enough to sort into good batches."""
    iterator = iter(items)
    return zip(itertools.count(0, size), iter(lambda: list(itertools.islice(iterator, size)), []), strict=False)


def json_line(record: Mapping[str, Json]) -> str:
    return json.dumps(record, ensure_ascii=False)


def in_any_case(path: Path) -> Path | None:
    """The path if it exists, or else the only file whose name differs from it just in letter case."""
    try:
        alike = [path] if path.exists() else [x for x in path.parent.iterdir() if x.name.lower() == path.name.lower()]
    except OSError:
        return None
    return alike[0] if len(alike) == 1 else None
