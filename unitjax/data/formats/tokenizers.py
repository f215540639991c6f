"""From text as people write it to a dictionary's symbols, and back."""

import base64
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unitjax.core.errors import UserError, optional
from unitjax.core.files import Json
from unitjax.core.options import Subwords
from unitjax.data.formats.dictionary import UNK, Dictionary, listed, report_unknown
from unitjax.data.formats.speech_config import BpeTokenizer, PreTokenizer
from unitjax.data.formats.yaml_file import needed
from unitjax.data.shapes import Ids

_SPACE = "\u2581"


def sentencepiece(model: bytes) -> Any:
    """Loads a serialised SentencePiece model as that library's processor."""
    processor = optional("sentencepiece", "text").SentencePieceProcessor()
    try:
        processor.LoadFromSerializedProto(model)
    except RuntimeError:
        raise UserError("The SentencePiece model is damaged, or is another kind of file.") from None
    return processor


def embedded_model(subwords: BpeTokenizer, folder: Path) -> str | None:
    """The SentencePiece model in base 64, as a checkpoint holds it, or None if none is used."""
    if subwords.bpe != "sentencepiece":
        return None
    if not subwords.sentencepiece_model:
        raise UserError(f"The sentencepiece tokenizer in {folder} needs a sentencepiece_model.")
    return base64.b64encode(
        needed(folder, subwords.sentencepiece_model, "the SentencePiece model").read_bytes()
    ).decode()


def tokenizer_differs(subwords: BpeTokenizer, folder: Path, assets: Mapping[str, Json]) -> bool:
    """Whether a YAML file splits words in another way than the model with these assets."""
    trained = assets["settings"].get("bpe_tokenizer", {}).get("bpe"), assets["sentencepiece"]
    return (subwords.bpe, embedded_model(subwords, folder)) != trained


class Tokenizer:
    """An optional Moses word tokenizer, then SentencePiece, characters or nothing. `model` is in base 64."""

    def __init__(self, words: PreTokenizer, subwords: BpeTokenizer, model: str | None):
        self._words, self.subwords = words, subwords.bpe
        self._pieces = sentencepiece(base64.b64decode(model)) if model else None
        self._moses = None
        if words.tokenizer == "moses":
            moses = optional("sacremoses", "text")
            self._moses = moses.MosesTokenizer(words.source_lang), moses.MosesDetokenizer(words.target_lang)

    def split(self, text: str) -> list[str]:
        if self._moses:
            dashes, escape = not self._words.moses_no_dash_splits, not self._words.moses_no_escape
            text = self._moses[0].tokenize(text, aggressive_dash_splits=dashes, escape=escape, return_str=True)
        if self._pieces:
            return self._pieces.encode(text, out_type=str)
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
        text = join_subwords(dictionary.decode(ids), "sentencepiece" if self.subwords else None)
        return self._moses[1].detokenize(text.split()) if self._moses else text


def join_subwords(text: str, kind: Subwords | None) -> str:
    if kind == "sentencepiece":
        return text.replace(" ", "").replace(_SPACE, " ").strip()
    return f"{text} ".replace("@@ ", "").rstrip() if kind else text
