"""Spellings with their pronunciations: NeMo's JSON-lines manifests, and pronouncing dictionaries."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from unitjax.data.records import is_record, read_records
from unitjax.errors import UserError
from unitjax.files import peek

_ALTERNATIVE = re.compile(r"(?<=.)\([0-9]+\)$")
_PROBABILITY = re.compile(r"[0-9]\.[0-9]+")
_HEADER = re.compile(r"(word|grapheme|spelling)s?\s+(phone|phoneme|pronunciation|ipa)s?", re.IGNORECASE)
_QUOTED = re.compile(r'^"(.+)"$')
_FEWEST_TO_JUDGE = 100


class Entry(NamedTuple):
    place: str
    graphemes: str
    phonemes: str


def text_field(record: object, name: str, place: str) -> str:
    assert isinstance(record, dict)
    if not isinstance(record.get(name), str):
        raise UserError(f"{place}: there is no text under {name!r}. The keys are {', '.join(record)}.")
    return record[name]


def read_entries(path: Path, grapheme_field: str = "text_graphemes", phoneme_field: str = "text") -> list[Entry]:
    first, lines = peek(path)
    if is_record(first):
        return [
            Entry(place, text_field(record, grapheme_field, place), text_field(record, phoneme_field, place).strip())
            for place, record in read_records(path, lines)
        ]
    entries = list(_dictionary_entries(path, lines))
    if not entries:
        raise UserError(f"{path} holds no pronunciations.")
    _check_layout(entries)
    return entries


def _dictionary_entries(path: Path, lines: Iterator[str]) -> Iterator[Entry]:
    """A word, then a tab or spaces, then its phones. CMUdict's comments and (2) marks are dropped."""
    for number, line in enumerate(lines, 1):
        place, tabbed = f"{path}, line {number}", "\t" in line.strip()
        line = re.sub(r"^\s*#\s.*" if tabbed else r"(^|\s)#\s.*", "", line).strip()
        if not line or line.startswith(";;;") or _HEADER.fullmatch(line.replace('"', "")):
            continue
        word, *rest = (_QUOTED.sub(r"\1", x.strip()) for x in line.split("\t")) if tabbed else line.split(None, 1)
        columns = list(itertools.dropwhile(_PROBABILITY.fullmatch, filter(None, rest)))
        phones = " ".join(itertools.dropwhile(_PROBABILITY.fullmatch, " ".join(columns).split()))
        if not phones or is_record(line):
            raise UserError(f"{place}: expected a word, a tab or spaces, and phones; found {line[:40]!r}.")
        if len(columns) > 1 and (any(" " in column for column in columns) or columns[-1].isdecimal()):
            raise UserError(f"{place}: after the phones comes {columns[-1][:20]!r}. Remove that column.")
        yield Entry(place, _ALTERNATIVE.sub("", word), phones)


def _check_layout(entries: list[Entry]) -> None:
    """Mistakes that no single line shows."""
    first, sample = entries[0], entries[:: -(-len(entries) // 1000)]
    if sum(bool(re.search(r"\w[,;|]", entry.graphemes.split(" ")[0])) for entry in sample) > len(sample) / 2:
        raise UserError(f"{first.place}: put a tab or spaces after the word, not a comma or the like.")
    if all(" " not in x.phonemes for x in sample) and sum(" " in x.graphemes for x in sample) > len(sample) / 2:
        raise UserError(f"{first.place}: the phones seem to come first. Put the word before them.")
    if _starts_with_title(entries):
        raise UserError(f"{first.place}: this looks like a title, not a word and its phones. Remove it.")


def _starts_with_title(entries: list[Entry]) -> bool:
    """No other word has the first one's phones, though there are many words or these read like words too."""
    if not any(" " in entry.phonemes for entry in entries[1:10]) or entries[0].graphemes[0] in "<[!":
        return False
    own, others = entries[0].phonemes.split(), {phone for entry in entries[1:] for phone in entry.phonemes.split()}
    many = len(entries) > max(len(others), _FEWEST_TO_JUDGE)
    longest = max(3, *map(len, others)) + 1
    prose = entries[0].graphemes.istitle() and any(word.isalpha() and len(word) > longest for word in own)
    return others.isdisjoint(own) and (many or prose)
