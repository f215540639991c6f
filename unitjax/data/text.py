"""Plain text to ids in one pass, and a cache of the result.

Text is numbered by first appearance. Any dictionary is then one table look-up away, so the text is
read once whichever dictionary it meets.
"""

import dataclasses
import hashlib
import itertools
import json
import logging
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import filelock
import numpy as np

from unitjax.cache import cache_folder
from unitjax.data.dictionary import EOS, SPECIALS, Dictionary
from unitjax.data.indexed import IndexedFile, chunks, map_array, open_indexed, write_indexed
from unitjax.errors import UserError
from unitjax.files import read_lines

log = logging.getLogger(__name__)

_TOKENS_AT_ONCE = 2**16
_CACHE_VERSION = 1
_NUMBERS_AND_PUNCTUATION = re.compile(r"""[,;"'\[\]]*[0-9][0-9,;"'\[\]]*|.*\|[0-9]+""")


@dataclasses.dataclass(frozen=True)
class Shard:
    """One file's ids and the dictionary that they refer to."""

    origin: Path
    file: IndexedFile
    dictionary: Dictionary
    from_text: bool  # if so, the dictionary has just this file's symbols, with their true counts


def scan_text(path: Path, scratch: Path) -> Shard:
    """Reads a text file into working files in the folder `scratch`. Every line gains an EOS."""
    # Id 2 is the end of a line. A literal "</s>" gets its own id, since a dictionary may redefine it.
    ids: defaultdict[str, int] = defaultdict(itertools.count(len(SPECIALS)).__next__, {"\n": EOS})
    counts, lines = np.zeros(len(SPECIALS), np.int64), 0
    with (scratch / "ids").open("wb") as id_file, (scratch / "sizes").open("wb") as size_file:
        for symbols, sizes in _pieces(path):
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
    return Shard(path, file, Dictionary(zip(ids, counts[len(SPECIALS) :].tolist(), strict=True)), from_text=True)


def _pieces(path: Path) -> Iterator[tuple[list[str], list[int]]]:
    symbols: list[str] = []
    sizes: list[int] = []
    for line in read_lines(path):
        words = line.split()
        symbols += words
        symbols.append("\n")
        sizes.append(len(words) + 1)
        if len(symbols) >= _TOKENS_AT_ONCE:
            yield symbols, sizes
            symbols, sizes = [], []
    yield symbols, sizes


def write_shard(shard: Shard, prefix: Path, dictionary: Dictionary) -> None:
    """Writes a shard as an indexed file in the ids of `dictionary`."""
    table = shard.dictionary.ids_in(dictionary)
    pieces = (table[shard.file.ids(part)] for part in chunks(len(shard.file.stored)))
    write_indexed(prefix, pieces, shard.file.sizes, len(dictionary))


def cached_text(path: Path) -> Shard:
    """A text file as a memory-mapped shard, binarised the first time and whenever the file changes."""
    entry = cache_folder("text") / hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]
    with filelock.FileLock(entry.with_suffix(".lock")):
        status = path.stat()
        stamp = entry / f"{_CACHE_VERSION}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}.json"
        if not stamp.exists():
            log.info("Binarising %s", path)
            shutil.rmtree(entry, ignore_errors=True)
            scratch = entry / "scratch"
            scratch.mkdir(parents=True)
            shard = scan_text(path, scratch)
            write_shard(shard, entry / "text", shard.dictionary)
            (scratch / "rows").write_text(json.dumps(shard.dictionary.rows), encoding="utf-8")
            (scratch / "rows").replace(stamp)  # last, so that an interrupted entry is never trusted
            shutil.rmtree(scratch, ignore_errors=True)
        rows = json.loads(stamp.read_text(encoding="utf-8"))
        return Shard(path, open_indexed(entry / "text"), Dictionary(map(tuple, rows)), from_text=True)


def refuse_stray_symbols(shard: Shard) -> None:
    """Keeps titles, recording names and commas in a file of numbered units out of a new dictionary."""
    counts = dict(shard.dictionary.rows)
    numeric = {symbol for symbol in counts if _NUMBERS_AND_PUNCTUATION.fullmatch(symbol)}
    if sum(counts[symbol] for symbol in numeric) <= 0.8 * sum(counts.values()):
        return
    for symbol, count in counts.items():
        if not symbol.isdigit() and symbol not in SPECIALS and (symbol in numeric or count == 1):
            lines = enumerate(read_lines(shard.origin), 1)
            number = next(number for number, line in lines if symbol in line.split())
            raise UserError(
                f"{shard.origin}, line {number}: {symbol[:40]!r} does not look like a unit. A line holds only "
                "units with spaces between them: no title, name or commas. If it is a unit, supply a dictionary."
            )
