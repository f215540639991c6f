"""Symbols and their ids, in fairseq's dictionary format."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Int

from unitjax.core.errors import UserError
from unitjax.core.files import read_lines
from unitjax.data.shapes import Ids

log = logging.getLogger(__name__)

SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")
BOS, PAD, EOS, UNK = range(4)
MAX_UNITS = 10**6

_OVERWRITE = "#fairseq:overwrite"
_ROW = re.compile(rf"(?P<symbol>.*?[^ \t])[ \t]+(?P<count>-?[0-9]{{1,18}})(?P<overwrite>[ \t]+{_OVERWRITE})?")
_FILLER = re.compile(r"madeupword[0-9]{4,}")


class Dictionary:
    """A vocabulary: the four special symbols, then `rows` of symbol and count.

    A symbol that stands twice keeps both ids and is looked up as the later one; checkpoints rely on that.
    """

    def __init__(self, rows: Iterable[tuple[str, int]]):
        self.rows = list(rows)
        self.symbols = [*SPECIALS, *(symbol for symbol, _ in self.rows)]
        self.ids = {symbol: index for index, symbol in enumerate(self.symbols)}

    def __len__(self) -> int:
        return len(self.symbols)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dictionary) and self.symbols == other.symbols

    @classmethod
    def load(cls, path: Path) -> "Dictionary":
        # fairseq counts a word after a byte-order mark as a symbol of its own, which checkpoints have a row for.
        return cls.parse(read_lines(path, keep_marks=True), str(path))

    @classmethod
    def parse(cls, lines: Iterable[str], origin: str) -> "Dictionary":
        rows, seen = [], set(SPECIALS)
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            row = _ROW.fullmatch(line.strip(" \t\n"))
            if row is None:
                raise UserError(f"{origin}, line {number}: expected 'SYMBOL COUNT', found {line.strip()[:60]!r}.")
            if row["symbol"] in seen and not row["overwrite"]:
                raise UserError(
                    f"{origin}, line {number}: {row['symbol']!r} is already in the dictionary. "
                    f"Remove the line, or end it with {_OVERWRITE}."
                )
            seen.add(row["symbol"])
            rows.append((row["symbol"], int(row["count"])))
        if not rows:
            raise UserError(f"{origin}: the dictionary is empty.")
        return cls(rows)

    @classmethod
    def from_counts(
        cls, counts: Mapping[str, int], *, threshold: int = 0, nwords: int | None = None, padding_factor: int = 8
    ) -> "Dictionary":
        """A dictionary sorted by falling count. `nwords` includes the specials; fillers pad to `padding_factor`."""
        rows = [(symbol, count) for symbol, count in counts.items() if is_unit(symbol) and count >= threshold]
        rows.sort(key=lambda row: (-row[1], row[0]))
        if nwords is not None:
            del rows[max(nwords - len(SPECIALS), 0) :]
        fillers = -(len(rows) + len(SPECIALS)) % padding_factor
        return cls(rows + [(f"madeupword{index:04d}", 0) for index in range(fillers)])

    @classmethod
    def of_units(cls, count: int) -> "Dictionary":
        """A dictionary of the units 0 to `count` - 1, in which unit u has the id u + 4."""
        if count > MAX_UNITS:
            raise UserError(f"Units are numbered up to {count - 1:,}, over the limit of {MAX_UNITS:,}.")
        return cls((str(unit), 1) for unit in range(count))

    @classmethod
    def union(cls, dictionaries: Sequence["Dictionary"]) -> "Dictionary":
        """A dictionary with every symbol of any of these. If they are all equal, their ids are kept."""
        if all(dictionary == dictionaries[0] for dictionary in dictionaries):
            return dictionaries[0]
        counts: Counter[str] = Counter()
        for dictionary in dictionaries:
            counts.update(dict(dictionary.rows))
        return cls.from_counts(counts)

    def text(self) -> str:
        """The contents of a dictionary file."""
        lines, seen = [], set(SPECIALS)
        for symbol, count in self.rows:
            lines.append(f"{symbol} {count} {_OVERWRITE}\n" if symbol in seen else f"{symbol} {count}\n")
            seen.add(symbol)
        return "".join(lines)

    def encode(self, symbols: Iterable[str]) -> Ids:
        return np.array([self.ids.get(symbol, UNK) for symbol in symbols], np.int32)

    def decode(self, ids: Ids) -> str:
        return " ".join([self.symbols[index] for index in ids.tolist()])

    def ids_in(self, other: "Dictionary") -> Int[np.ndarray, " V"]:
        """A table from this dictionary's ids to the ids of the same symbols in `other`."""
        table = np.arange(len(self), dtype=np.int32)
        if self != other:
            table[len(SPECIALS) :] = other.encode(self.symbols[len(SPECIALS) :])
        return table

    def languages(self) -> dict[str, int]:
        """The id of each language's tag."""
        tags = ((re.fullmatch(language_tag("(.*)"), symbol), index) for symbol, index in self.ids.items())
        return {tag[1]: index for tag, index in tags if tag}

    def units(self) -> Bool[np.ndarray, " V"]:
        """A mask of the ids that are real units: not special symbols, fillers or overwritten entries."""
        return np.array([is_unit(symbol) and self.ids[symbol] == i for i, symbol in enumerate(self.symbols)])


def language_tag(language: str) -> str:
    return f"<lang:{language}>"


def listed(symbols: Iterable[str]) -> str:
    """The first five distinct symbols, quoted for a message."""
    return ", ".join(repr(symbol[:20]) for symbol in list(dict.fromkeys(symbols))[:5])


def report_unknown(problem: str, unknown: int, total: int, advice: str = "", *, tolerated: float = 0) -> None:
    """Warns of out-of-vocabulary tokens. Over half, and over `tolerated`, is an error: the dictionary is wrong."""
    if unknown > max(total / 2, tolerated):
        raise UserError(f"{problem} {advice}".rstrip())
    log.warning("%s They are read as <unk>.", problem)


def is_unit(symbol: str) -> bool:
    return symbol not in SPECIALS and not _FILLER.fullmatch(symbol)
