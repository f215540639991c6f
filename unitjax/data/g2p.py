"""Grapheme-to-phoneme data: its options, its two alphabets, and examples for CTC."""

import ast
import base64
import dataclasses
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from jaxtyping import Int

from unitjax.core.errors import UserError
from unitjax.core.files import JsonObject, read_lines
from unitjax.core.options import Count, options, refuse_set
from unitjax.data import generated
from unitjax.data.batching.collate import Arrays
from unitjax.data.batching.examples import ExampleConfig, Selection, local_folder
from unitjax.data.formats.dictionary import listed, report_unknown
from unitjax.data.formats.lexicon import Entry, read_entries
from unitjax.data.formats.lines import Lines
from unitjax.data.formats.tokenizers import sentencepiece
from unitjax.data.shapes import Ids, Indices

UNKNOWN_LABEL = -1
_SUFFIXES = ("", ".json", ".jsonl", ".txt", ".tsv", ".dict", ".lex")
_BYTE_OFFSET, _BYTE_END = 3, 1  # as in ByT5


@options
class DataConfig(ExampleConfig):
    grapheme_field: str = "text_graphemes"
    """A manifest's key for the spelling."""
    phoneme_field: str = "text"
    """A manifest's key for the pronunciation."""
    do_lower: bool = True
    """Read spellings in lower case."""
    max_source_len: Count = 512
    """Input tokens at most. Training leaves longer examples out; other input is split between words."""
    grapheme_tokenizer: Literal["char", "byt5"] = "char"
    """Characters, or UTF-8 bytes as ByT5 numbers them."""
    grapheme_vocab: str | None = None
    """A file with one quoted character a line; by default the training data's characters."""
    unk_token: str | None = "\u0482"
    """What unknown characters become; None drops them."""
    phoneme_tokenizer: Literal["auto", "symbols", "char", "sentencepiece"] = "auto"
    """auto takes symbols if pronunciations have spaces between their phones, and otherwise characters."""
    phoneme_vocab: str | None = None
    """A file with one quoted phoneme a line, or the SentencePiece model; by default the training data's phonemes."""

    def __post_init__(self) -> None:
        refuse_set(self, ["skip_invalid_size_inputs_valid_test"], "is not needed: the loss always skips and counts")
        if self.grapheme_tokenizer == "byt5":
            refuse_set(self, ["grapheme_vocab", "unk_token"], "applies only to characters")
        if self.phoneme_tokenizer == "sentencepiece" and not self.phoneme_vocab:
            raise ValueError("The sentencepiece tokenizer needs its model as phoneme_vocab.")

    def file(self, split: str) -> Path | None:
        """A split's file in the data folder, named with or without its suffix, or `path` itself if that is a file."""
        if self.path and (only := local_folder(self.path)).is_file():
            return only
        paths = (self.folder(generated.lexicon) / f"{split}{suffix}" for suffix in _SUFFIXES)
        return next((path for path in paths if path.is_file()), None)

    def check_held_out(self, split: str) -> None:
        if split != self.train_subset and (path := self.file(split)) and path == self.file(self.train_subset):
            raise UserError(f"The data is one file, {path}, which has no {split} split. Name another file or a folder.")

    def entries(self, split: str) -> list[Entry]:
        if (path := self.file(split)) is None:
            raise UserError(
                f"{self.folder(generated.lexicon)} has no {split}.txt or {split}.json (unpack compressed ones)."
            )
        return read_entries(path, self.grapheme_field, self.phoneme_field)

    def spelling(self, text: str) -> str:
        """Normalises a spelling to NFC, so that it does not matter how its accents are stored."""
        return unicodedata.normalize("NFC", text.lower() if self.do_lower else text).strip()

    def named_file(self, name: str) -> Path:
        """Looks for a file in the data folder, and otherwise takes its name as a path."""
        inside = local_folder(self.path) / name if self.path else Path(name)
        return inside if inside.is_file() else Path(name).expanduser()


def find_alphabets(data: DataConfig) -> JsonObject:
    """Builds both alphabets from the training data or the vocabulary files, as JSON for a checkpoint to hold."""
    entries, kind = data.entries(data.train_subset), data.phoneme_tokenizer
    composed = "".join(data.spelling(entry.graphemes) for entry in entries)
    # Parts are learned from more examples than wholes: Korean has 67 jamo, and thousands of syllables.
    decomposed = unicodedata.normalize("NFD", composed)
    characters, form = sorted(set(decomposed)), "NFD"
    if data.grapheme_vocab:
        characters = _read_quoted(data.named_file(data.grapheme_vocab))
        drop_known = dict.fromkeys(map(ord, (x for x in characters if len(x) == 1)))
        form = "NFD" if len(decomposed.translate(drop_known)) < len(composed.translate(drop_known)) else "NFC"
    if data.unk_token:
        characters = [data.unk_token, *(character for character in characters if character != data.unk_token)]
    words, groups = (sum(len(entry[field].split()) for entry in entries) for field in (1, 2))
    if kind == "auto":
        kind = "symbols" if groups > 1.5 * words else "char"
    alphabets = {
        "graphemes": characters,
        "normal_form": form,
        "phoneme_tokenizer": kind,
        "single_words": words <= 1.01 * len(entries),
    }
    if kind == "sentencepiece":
        model = data.named_file(data.phoneme_vocab or "").read_bytes()
        return alphabets | {"sentencepiece": base64.b64encode(model).decode()}
    if data.phoneme_vocab:
        return alphabets | {"phonemes": _read_quoted(data.named_file(data.phoneme_vocab))}
    pieces = (entry.phonemes.split() if kind == "symbols" else entry.phonemes for entry in entries)
    return alphabets | {"phonemes": sorted({phoneme for phonemes in pieces for phoneme in phonemes})}


def _read_quoted(path: Path) -> list[str]:
    symbols = []
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            try:
                symbols.append(ast.literal_eval(line.strip()[:200]) + "")
            except (ValueError, SyntaxError, TypeError):
                raise UserError(f'{path}, line {number}: expected one symbol in quotes, such as "a".') from None
    return list(dict.fromkeys(symbols))


class Graphemes:
    """Turns spellings into a model's input ids."""

    def __init__(self, data: DataConfig, characters: Sequence[str], normal_form: Literal["NFC", "NFD"] | None = None):
        """Where a checkpoint records no `normal_form`, it is NFC, unless the alphabet has only combining accents."""
        self._data, self._ids = data, {character: index for index, character in enumerate(characters)}
        self.closing = int(data.grapheme_tokenizer == "byt5")  # an end symbol, which is read but gives no CTC frames
        self.size = 256 + _BYTE_OFFSET if self.closing else len(characters)
        composed = not all(unicodedata.is_normalized("NFD", character) for character in characters)
        accents_apart = not (self.closing or composed) and any(map(unicodedata.combining, "".join(characters)))
        self._normal_form: Literal["NFC", "NFD"] = normal_form or ("NFD" if accents_apart else "NFC")

    def letters(self, text: str) -> str:
        return unicodedata.normalize(self._normal_form, self._data.spelling(text))

    def encode(self, text: str) -> Ids:
        text = self.letters(text)
        if self.closing:
            return np.array([*(byte + _BYTE_OFFSET for byte in text.encode(errors="replace")), _BYTE_END], np.int32)
        return np.array(
            [self._ids.get(each, 0) for each in text if self._data.unk_token or each in self._ids], np.int32
        )

    def unknown(self, text: str) -> set[str]:
        return set() if self.closing else set(self.letters(text)) - self._ids.keys()

    def pieces(self, text: str, place: str, *, single_words: bool) -> Iterator[Ids]:
        """Encodes a text in parts that fit the model, divided only between words."""
        limit, words = self._data.max_source_len, list[str]()
        for word in text.split():
            if len(self.encode(word)) > limit:
                raise UserError(f"{place}: the word {word[:20]!r}... is over max_source_len, {limit}.")
            if words and (single_words or len(self.encode(" ".join([*words, word]))) > limit):
                yield self.encode(" ".join(words))
                words = []
            words.append(word)
        if words:
            yield self.encode(" ".join(words))


class Phonemes:
    """Turns pronunciations into a model's labels and back. The CTC blank comes after the last label."""

    def __init__(self, alphabets: JsonObject):
        self.kind = alphabets["phoneme_tokenizer"]
        self._model = (
            sentencepiece(base64.b64decode(alphabets["sentencepiece"])) if "sentencepiece" in alphabets else None
        )
        self.labels = self._model.id_to_piece(list(range(len(self._model)))) if self._model else alphabets["phonemes"]
        self._ids = {label: index for index, label in enumerate(self.labels)}
        self.blank = len(self.labels)

    def encode(self, text: str) -> Ids:
        if self._model:
            return np.array(self._model.encode(text), np.int32)
        return np.array([self._ids.get(x, UNKNOWN_LABEL) for x in self.split(self.respelled(text))], np.int32)

    def respelled(self, text: str) -> str:
        """Converts each part of a pronunciation to NFC or NFD, if only that form is among the model's labels."""

        def known_form(part: str) -> str:
            forms = (part, unicodedata.normalize("NFC", part), unicodedata.normalize("NFD", part))
            return next((form for form in forms if all(x in self._ids for x in self.split(form))), part)

        return text if text.isascii() or self._model else " ".join(map(known_form, text.split(" ")))

    def split(self, text: str) -> Sequence[str]:
        return text if self.kind == "char" else text.split()

    def decode(self, ids: list[int]) -> str:
        if self._model:
            return self._model.decode(ids)
        return ("" if self.kind == "char" else " ").join([self.labels[index] for index in ids])


def check_alphabets(data: DataConfig, entries: Sequence[Entry], graphemes: Graphemes, phonemes: Phonemes) -> None:
    """Reports symbols of the training data that are missing from alphabets given by a file or by other weights."""
    text = "".join(graphemes.letters(entry.graphemes) for entry in entries)
    if lacked := sorted(graphemes.unknown(text)):
        problem = f"{data.grapheme_vocab or 'The model'} lacks {listed(lacked)}, letters of the training data."
        report_unknown(problem, sum(map(text.count, lacked)), len(text))
    unknown = [entry for entry in entries if UNKNOWN_LABEL in phonemes.encode(entry.phonemes)]
    if len(unknown) > len(entries) / 2:
        lacked = [x for x in phonemes.split(unknown[0].phonemes) if x not in phonemes.labels]
        raise UserError(
            f"{unknown[0].place}: {data.phoneme_vocab or 'the model'} lacks {listed(lacked)}, "
            f"and some phoneme of {len(unknown)} of all {len(entries)} entries."
        )


@dataclasses.dataclass(frozen=True)
class CtcExamples:
    """Encoded spellings and pronunciations, read as batches for the CTC loss."""

    spellings: Lines
    pronunciations: Lines
    selection: Selection
    label_widths: Int[np.ndarray, " widths"]
    blank: int

    @classmethod
    def of(
        cls, entries: Sequence[Entry], graphemes: Graphemes, phonemes: Phonemes, repeat: int, limit: int
    ) -> "CtcExamples":
        """Encodes a lexicon's entries. Those that CTC cannot learn from are left out and counted."""
        labels = [phonemes.encode(entry.phonemes) for entry in entries]
        spellings, pronunciations = Lines.of(graphemes.encode(entry.graphemes) for entry in entries), Lines.of(labels)
        faults = {
            "the spelling is empty": spellings.sizes <= graphemes.closing,
            "the pronunciation has a phoneme that the model lacks": np.array([UNKNOWN_LABEL in x for x in labels]),
            f"the pronunciation needs more than model.repeat, {repeat}, frames a letter": (
                pronunciations.ctc_frames() > repeat * (spellings.sizes - graphemes.closing)
            ),
            f"the spelling is over max_source_len, {limit}": spellings.sizes > limit,
        }
        selection = Selection(spellings.sizes, faults, lambda index: entries[index].place, skip=True)
        return cls(spellings, pronunciations, selection, selection.widths(pronunciations.sizes), phonemes.blank)

    def read(self, indices: Indices, width: int, epoch: int) -> Arrays:
        return {
            "source": self.spellings.take(indices, width, fill=0),
            "source_lengths": self.spellings.lengths(indices),
            "target": self.pronunciations.take(indices, self.label_widths[width], fill=self.blank),
            "target_lengths": self.pronunciations.lengths(indices),
        }
