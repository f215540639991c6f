"""Spellings with their pronunciations: NeMo's JSON-lines manifests, and pronouncing dictionaries.

A dictionary's line is a word, perhaps some probabilities, and one or more pronunciations. That covers the layouts of
CMUdict, Kaldi, the Montreal Forced Aligner, WikiPron and ipa-dict.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from unitjax.core.errors import UserError
from unitjax.core.files import peek
from unitjax.data.formats.json_lines import is_record, read_records

_VARIANT_MARK = re.compile(r"(?<=.)\([0-9]+\)$")
_NUMBER = re.compile(r"-?([0-9]+([.,][0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_FRACTION = re.compile(r"(?<!\S)-?[0-9]+(\.[0-9]+|(\.[0-9]+)?[eE]-[0-9]+)(?!\S)")
_BETWEEN_PRONUNCIATIONS = re.compile(r"(?<=/)\s*[,;]\s*(?=/)|,\s+")
_COMMA_LIST = re.compile(r"[^ /,]+(, ?[^ /,]+)+")
_COMMENT, _COMMENT_LINE = re.compile(r"(^|\s)#\s.*"), re.compile(r"^\s*#\s.*")
_HEADER = re.compile(r"(word|grapheme|spelling)s?\s+(phone|phoneme|pronunciation|ipa)s?", re.IGNORECASE)
_QUOTED = re.compile(r'^"(.+)"$')
_NOISE_PHONES = ("sil", "sp", "spn", "nsn")
_MIN_ENTRIES = 100


class Entry(NamedTuple):
    """One pronunciation of a spelling, with its file and line for messages."""

    place: str
    graphemes: str
    phonemes: str


class _Row(NamedTuple):
    """A dictionary's line, split into its word and the tab-separated columns after it."""

    place: str
    line: str
    word: str
    columns: list[str]


def text_field(record: object, name: str, place: str) -> str:
    """The string under a record's key, which must be there."""
    assert isinstance(record, dict)
    if not isinstance(record.get(name), str):
        raise UserError(f"{place}: there is no text under {name!r}. The keys are {', '.join(record)}.")
    return record[name]


def read_entries(path: Path, grapheme_field: str = "text_graphemes", phoneme_field: str = "text") -> list[Entry]:
    """Every pronunciation in a manifest or a dictionary, in the file's order."""
    first, lines = peek(path)
    if is_record(first):
        return [
            Entry(place, text_field(record, grapheme_field, place), text_field(record, phoneme_field, place).strip())
            for place, record in read_records(path, lines)
        ]
    rows = _rows(dict(_entry_lines(path, lines)))
    if not rows:
        raise UserError(f"{path} holds no pronunciations.")
    phones = _without_probabilities(rows)
    if _majority(_COMMA_LIST.fullmatch(text) for text in phones):
        raise UserError(f"{rows[0].place}: put spaces between phones, not commas, or each pronunciation in /slashes/.")
    slashed = _majority(text.startswith("/") for text in phones)
    entries = [entry for row, text in zip(rows, phones, strict=True) for entry in _entries(row, text, slashed)]
    _check_layout(entries)
    return entries


def _majority(answers: Iterable[object]) -> bool:
    truths = list(map(bool, answers))
    return sum(truths) > len(truths) / 2


def _entry_lines(path: Path, lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each line's place and text, without CMUdict's comments or a header."""
    for number, line in enumerate(lines, 1):
        if "#" in line:  # after a tab it may be a phone
            line = (_COMMENT_LINE if "\t" in line.strip() else _COMMENT).sub("", line)
        line = line.strip()
        if line and not line.startswith(";;;") and not _HEADER.fullmatch(line.replace('"', "")):
            yield f"{path}, line {number}", line


def _rows(lines: dict[str, str]) -> list[_Row]:
    """Splits off each line's word: at a tab, at two spaces if most lines have them, or else at the first space."""
    wide = _majority("\t" in line or "  " in line for line in lines.values())
    rows = []
    for place, line in lines.items():
        if "\t" in line:
            word, *columns = (_QUOTED.sub(r"\1", column.strip()) for column in line.split("\t"))
        else:
            word, *columns = line.split("  ", 1) if "  " in line else line.split(None, 1)
            if " " in word and not wide:
                raise UserError(
                    f"{place}: two spaces follow {word[:40]!r}, unlike on other lines. "
                    "If all that is the word, put a tab after it; if not, remove one space."
                )
        rows.append(_Row(place, line, word, [column for column in columns if column]))
    if all(" " in row.word and _NUMBER.fullmatch(row.word.split()[-1]) for row in rows):
        # Kaldi's scripts put the tab after the probability.
        for index, row in enumerate(rows):
            word, probability = row.word.rsplit(None, 1)
            rows[index] = row._replace(word=word, columns=[probability, *row.columns])
    return rows


def _without_probabilities(rows: list[_Row]) -> list[str]:
    """Each row's phones: what follows the numbers after its word.

    Whole numbers are phones too in X-SAMPA, or as tones or codes. A file that has them where no probability can
    stand loses only its fractions, and as many numbers as all of its lines start with.
    """
    texts = [" ".join(" ".join(row.columns).split()) for row in rows]
    if not any(map(_NUMBER.match, texts)):
        return texts
    fields = [text.split() for text in texts]
    counts = [len(list(itertools.takewhile(_NUMBER.fullmatch, own))) for own in fields]
    spelled = [(own, count) for own, count in zip(fields, counts, strict=True) if count < len(own)]
    on_every_line = min((count for _, count in spelled), default=0)
    numbered_phones = not spelled or any(
        any(map(str.isdecimal, own[count:])) or (own[0].isdecimal() and own[0] not in ("0", "1"))
        for own, count in spelled
    )
    for index, count in enumerate(counts):
        while numbered_phones and count > on_every_line and fields[index][count - 1].isdecimal():
            count -= 1
        texts[index] = " ".join(fields[index][count:])
    return texts


def _entries(row: _Row, phones: str, slashed: bool) -> Iterator[Entry]:
    """A row's pronunciations, with commas between them. In a `slashed` file each stands between slashes."""
    if not phones or is_record(row.line):
        raise UserError(
            f"{row.place}: expected a word, a tab or spaces, and phones; found {row.line[:40]!r}. "
            "If it is a title, remove it."
        )
    last = row.columns[-1]
    over_columns = len(row.columns) > 1 and len(phones) > len(last)  # right only if a tab follows every phone
    if over_columns and (last.isdecimal() or any(" " in column for column in row.columns)):
        raise UserError(f"{row.place}: after the phones comes {last[:20]!r}. Remove that column.")
    if ("." in phones or "-" in phones) and (fraction := _FRACTION.search(phones)):
        raise UserError(f"{row.place}: {fraction[0]} is no phone. A probability stands before the phones.")
    several = phones.startswith("/") or ("," in phones and "," not in row.word)  # a sentence keeps its own commas
    for each in map(str.strip, _BETWEEN_PRONUNCIATIONS.split(phones) if several else [phones]):
        if slashed or (each.startswith("/") and each != "/"):
            if not re.fullmatch("/[^/]*[^/ ][^/]*/", each):
                raise UserError(f"{row.place}: expected /phones/, with commas between several; found {phones[:40]!r}.")
            each = each[1:-1].strip()
        if each:
            yield Entry(row.place, _VARIANT_MARK.sub("", row.word), each)


def _check_layout(entries: list[Entry]) -> None:
    """Refuses mistakes that no single line shows: a wrong separator, swapped columns, or a title."""
    first, sample = entries[0], entries[:: -(-len(entries) // 1000)]
    if _majority(re.search(r"\w[,;|]", entry.graphemes.split(" ")[0]) for entry in sample):
        raise UserError(f"{first.place}: put a tab or spaces after the word, not a comma or the like.")
    spaced_first = all(" " not in x.phonemes for x in sample) and _majority(" " in x.graphemes for x in sample)
    if spaced_first or _majority(entry.graphemes.startswith("/") for entry in sample):
        raise UserError(f"{first.place}: the phones seem to come first. Put the word before them.")
    if _starts_with_title(entries):
        raise UserError(f"{first.place}: this looks like a title, not a word and its phones. Remove it.")


def _starts_with_title(entries: list[Entry]) -> bool:
    """Whether the first entry is a title: no other has its phones, though there are many or it reads like prose."""
    noise = entries[0].graphemes[0] in "<[{!" or entries[0].phonemes.lower() in _NOISE_PHONES
    if noise or not any(" " in entry.phonemes for entry in entries[1:10]):
        return False
    own, others = entries[0].phonemes.split(), {phone for entry in entries[1:] for phone in entry.phonemes.split()}
    many = len(entries) > max(len(others), _MIN_ENTRIES)
    longest = max(3, *map(len, others)) + 1
    prose = entries[0].graphemes.istitle() and any(word.isalpha() and len(word) > longest for word in own)
    return others.isdisjoint(own) and (many or prose)
