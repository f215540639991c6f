"""Files with one record a line."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from unitjax.core.errors import UserError
from unitjax.core.files import Json, read_lines

Record = Mapping[str, Json]


def read_records(path: Path, lines: Iterable[str] | None = None) -> Iterator[tuple[str, Record]]:
    """Yields each record with its file and line, for messages. Lines are JSON or Python literals."""
    for number, line in enumerate(lines or read_lines(path), 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            try:
                record = json.loads(line)
            except json.JSONDecodeError:
                record = json.loads(json.dumps(ast.literal_eval(line.strip())))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            record = None
        if not isinstance(record, dict):
            raise UserError(
                f'{place}: expected one record a line, such as {{"unitA": "7 7", "unitB": "0 5"}}, '
                f"found {line.strip()[:40]!r}."
            )
        yield place, record


def is_record(line: str) -> bool:
    return bool(re.match(r"""\{\s*["'}]""", line))
