"""From text as people write it to a dictionary's symbols, and back."""

import base64
import functools
import io
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unitjax.core.errors import UserError, optional
from unitjax.core.files import Json, read_lines
from unitjax.core.options import Subwords
from unitjax.data.formats.dictionary import UNK, Dictionary, listed, report_unknown
from unitjax.data.formats.speech_config import BpeTokenizer, PreTokenizer
from unitjax.data.formats.yaml_file import needed
from unitjax.data.shapes import Ids

_SPACE = "\u2581"
_FIELDS = re.compile(r"[^ \t\n]+")  # other kinds of space may be symbols


def sentencepiece(model: bytes) -> Any:
    """Loads a serialised SentencePiece model as that library's processor."""
    processor = optional("sentencepiece", "text").SentencePieceProcessor()
    try:
        processor.LoadFromSerializedProto(model)
    except RuntimeError:
        raise UserError("The SentencePiece model is damaged, or is another kind of file.") from None
    return processor


def embedded_model(subwords: BpeTokenizer, folder: Path) -> str | None:
    """The SentencePiece model or the BPE codes in base 64, as a checkpoint holds them, or None if neither is used."""
    if subwords.bpe not in ("sentencepiece", "subword_nmt"):
        return None
    if not (name := getattr(subwords, subwords.model_key)):
        raise UserError(f"The {subwords.bpe} tokenizer in {folder} needs a {subwords.model_key}.")
    path = needed(folder, name, "the SentencePiece model" if subwords.bpe == "sentencepiece" else "the BPE codes")
    return base64.b64encode(path.read_bytes() if subwords.bpe == "sentencepiece" else _read_codes(path)).decode()


def _read_codes(path: Path) -> bytes:
    """BPE codes in subword-nmt's form. fastBPE's have a count on each line, and are those of its version 0.2."""
    lines = [(number, fields) for number, line in enumerate(read_lines(path), 1) if (fields := _FIELDS.findall(line))]
    merges = [(number, fields) for number, fields in lines if fields[0] != "#version:"]
    for number, fields in merges:
        if not (len(fields) == 2 or (len(fields) == 3 and fields[2].isdecimal())):
            raise UserError(f"{path}, line {number}: expected the two symbols of a BPE merge.")
    if not merges:
        raise UserError(f"{path} holds no BPE merges.")
    newer = len(merges[0][1]) == 3 or any(fields == ["#version:", "0.2"] for _, fields in lines)
    return "\n".join([f"#version: {0.2 if newer else 0.1}", *(" ".join(fields[:2]) for _, fields in merges)]).encode()


def tokenizer_differs(subwords: BpeTokenizer, folder: Path, assets: Mapping[str, Json]) -> bool:
    """Whether a YAML file splits words in another way than the model with these assets."""
    trained = assets["settings"].get("bpe_tokenizer", {}).get("bpe"), assets["sentencepiece"]
    return (subwords.bpe, embedded_model(subwords, folder)) != trained


class Tokenizer:
    """An optional Moses word tokenizer, then SentencePiece, BPE, characters or nothing. `model` is in base 64."""

    def __init__(self, words: PreTokenizer, subwords: BpeTokenizer, model: str | None):
        self._words, self.subwords = words, subwords.bpe
        self._pieces: Callable[[str], list[str]] | None = None
        if model and subwords.bpe == "subword_nmt":
            codes = optional("subword_nmt.apply_bpe", "text").BPE(io.StringIO(base64.b64decode(model).decode()))
            self._pieces = lambda text: codes.segment_tokens(text.split())
        elif model:
            self._pieces = functools.partial(sentencepiece(base64.b64decode(model)).encode, out_type=str)
        self._moses = None
        if words.tokenizer == "moses":
            moses = optional("sacremoses", "text")
            self._moses = moses.MosesTokenizer(words.source_lang), moses.MosesDetokenizer(words.target_lang)

    def split(self, text: str) -> list[str]:
        if self._moses:
            dashes, escape = not self._words.moses_no_dash_splits, not self._words.moses_no_escape
            text = self._moses[0].tokenize(text, aggressive_dash_splits=dashes, escape=escape, return_str=True)
        if self._pieces:
            return self._pieces(text)
        return list(_SPACE.join(text.split())) if self.subwords == "characters" else text.split()

    def encode(self, text: str, dictionary: Dictionary) -> Ids:
        ids = dictionary.encode(self.split(text))
        return np.where(ids < UNK, UNK, ids)  # a literal </s> or <pad> would end the text

    def encode_targets(
        self,
        texts: Sequence[str],
        dictionary: Dictionary,
        name: str,
        place: Callable[[int], str],
        *,
        strict: bool = False,
    ) -> list[Ids]:
        """Encodes texts, and reports the symbols that the dictionary lacks or, if `strict`, refuses any."""
        encoded = [self.encode(text, dictionary) for text in texts]
        if unknown := sum(int(np.sum(ids == UNK)) for ids in encoded):
            index, total = next(index for index, ids in enumerate(encoded) if UNK in ids), sum(map(len, encoded))
            lacked = listed(np.array(self.split(texts[index]), object)[encoded[index] == UNK])
            problem = f"{place(index)}: {name} lacks {lacked}, and {unknown} of all {total} symbols."
            if strict:
                raise UserError(problem)
            report_unknown(problem, unknown, total)
        return encoded

    def decode(self, ids: Ids, dictionary: Dictionary) -> str:
        return self.join(dictionary.decode(ids))

    def join(self, symbols: str) -> str:
        """Undoes `split`, for symbols with spaces between them."""
        text = join_subwords(symbols, "sentencepiece" if self.subwords == "characters" else self.subwords)
        return self._moses[1].detokenize(text.split()) if self._moses else text


def join_subwords(text: str, kind: Subwords | None) -> str:
    if kind == "sentencepiece":
        return text.replace(" ", "").replace(_SPACE, " ").strip()
    return f"{text} ".replace("@@ ", "").rstrip() if kind else text
