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
            Entry(place, text_field(record, grapheme_field, place), text_field(record, phoneme_field, place))
            for place, record in read_records(path, lines)
        ]
    entries = list(_dictionary_entries(path, lines))
    if not entries:
        raise UserError(f"{path} holds no pronunciations.")
    if len(entries) > _FEWEST_TO_JUDGE and len(entries[1].phonemes.split()) + len(entries[2].phonemes.split()) > 2:
        others = {phone for entry in itertools.islice(entries, 1, None) for phone in entry.phonemes.split()}
        if len(others) < len(entries) and others.isdisjoint(entries[0].phonemes.split()):
            raise UserError(f"{entries[0].place}: this looks like a title, not a word and its phones. Remove it.")
    return entries


def _dictionary_entries(path: Path, lines: Iterator[str]) -> Iterator[Entry]:
    """A word, then a tab or spaces, then its phones. CMUdict's comments and (2) marks are dropped."""
    for number, line in enumerate(lines, 1):
        line = re.sub(r"^\s*#\s.*" if "\t" in line else r"(^|\s)#\s.*", "", line).strip()
        if not line or line.startswith(";;;") or _HEADER.fullmatch(line):
            continue
        word, *rest = line.split("\t" if "\t" in line else None)
        if "\t" in line and len(rest) > 1 and rest[-1].strip().replace(".", "", 1).isdecimal():
            raise UserError(f"{path}, line {number}: after the phones comes {rest[-1][:20]!r}. Remove that column.")
        phones = " ".join(itertools.dropwhile(_PROBABILITY.fullmatch, " ".join(rest).split()))
        if not phones:
            raise UserError(
                f"{path}, line {number}: expected a word, a tab or spaces, and phones; found {line[:40]!r}."
            )
        yield Entry(f"{path}, line {number}", _ALTERNATIVE.sub("", word.strip()), phones)
