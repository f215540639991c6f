"""Plain text to ids in one pass, and a cache of the result.

Text is numbered by first appearance. Any dictionary is then one table look-up away, so the text is
read once whichever dictionary it meets.
"""

import dataclasses
import itertools
import json
import logging
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from unitjax.core.cache import derived_folder
from unitjax.core.files import read_lines
from unitjax.data.formats.dictionary import EOS, SPECIALS, Dictionary
from unitjax.data.formats.indexed import IndexedFile, chunks, map_array, open_indexed, write_indexed

log = logging.getLogger(__name__)

_TOKENS_AT_ONCE = 2**16
_CACHE_VERSION = 2  # raise it whenever a file would be read differently


@dataclasses.dataclass(frozen=True)
class Shard:
    """One file of a split: its ids, and the dictionary that they refer to."""

    origin: Path
    file: IndexedFile
    dictionary: Dictionary
    from_text: bool  # if so, the dictionary has just this file's symbols, with their true counts
    column_line: int | None = None  # the first line of the text that `has_columns`, which its ids don't show
    is_channel: bool = False  # if so, it holds units; otherwise it may hold words


def has_columns(line: str) -> bool:
    """Whether a tab sets the first or the last field apart from symbols that have spaces between them."""
    if "\t" not in line:
        return False
    widths = [len(field.split()) for field in line.strip().split("\t")]
    return max(widths) > 1 and 1 in (widths[0], widths[-1])


def scan_text(path: Path, scratch: Path) -> Shard:
    """Reads a text file into working files in the folder `scratch`. Every line gains an EOS."""
    # Id 2 is the end of a line. A literal "</s>" gets its own id, since a dictionary may redefine it.
    ids: defaultdict[str, int] = defaultdict(itertools.count(len(SPECIALS)).__next__, {"\n": EOS})
    counts, lines, column_line = np.zeros(len(SPECIALS), np.int64), 0, None
    with (scratch / "ids").open("wb") as id_file, (scratch / "sizes").open("wb") as size_file:
        for symbols, sizes, column_line in _pieces(path):  # noqa: B007
            piece = np.fromiter(map(ids.__getitem__, symbols), np.uint32, len(symbols))
            seen = np.bincount(piece, minlength=len(counts))
            seen[: len(counts)] += counts
            counts, lines = seen, lines + len(sizes)
            id_file.write(piece.data)
            size_file.write(np.array(sizes, np.int32).data)
    del ids["\n"]
    file = IndexedFile(
        path, map_array(scratch / "ids", np.uint32, int(counts.sum())), map_array(scratch / "sizes", np.int32, lines)
    )
    dictionary = Dictionary(zip(ids, counts[len(SPECIALS) :].tolist(), strict=True))
    return Shard(path, file, dictionary, from_text=True, column_line=column_line)


def _pieces(path: Path) -> Iterator[tuple[list[str], list[int], int | None]]:
    """Some lines' symbols and sizes at a time, with the number of the first line so far that has columns."""
    symbols: list[str] = []
    sizes: list[int] = []
    column_line = None
    for number, line in enumerate(read_lines(path), 1):
        if column_line is None and has_columns(line):
            column_line = number
        words = line.split()
        symbols += words
        symbols.append("\n")
        sizes.append(len(words) + 1)
        if len(symbols) >= _TOKENS_AT_ONCE:
            yield symbols, sizes, column_line
            symbols, sizes = [], []
    yield symbols, sizes, column_line


def write_shard(shard: Shard, prefix: Path, dictionary: Dictionary) -> None:
    """Writes a shard as an indexed file in the ids of `dictionary`."""
    table = shard.dictionary.ids_in(dictionary)
    pieces = (table[shard.file.ids(part)] for part in chunks(len(shard.file.stored)))
    write_indexed(prefix, pieces, shard.file.sizes, len(dictionary))


def cached_text(path: Path) -> Shard:
    """A text file as a memory-mapped shard, binarised the first time and whenever the file changes."""

    def binarise(entry: Path) -> None:
        log.info("Binarising %s", path)
        with tempfile.TemporaryDirectory(dir=entry, ignore_cleanup_errors=True) as scratch:
            shard = scan_text(path, Path(scratch))
            write_shard(shard, entry / "text", shard.dictionary)
        (entry / "text.json").write_text(json.dumps([shard.dictionary.rows, shard.column_line]), encoding="utf-8")

    entry = derived_folder(path, _CACHE_VERSION, binarise)
    rows, column_line = json.loads((entry / "text.json").read_text(encoding="utf-8"))
    dictionary = Dictionary(map(tuple, rows))
    return Shard(path, open_indexed(entry / "text"), dictionary, from_text=True, column_line=column_line)
