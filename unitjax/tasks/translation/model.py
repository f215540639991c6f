"""A trained translation model, as `unitjax.load` returns it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from unitjax.core.errors import UserError
from unitjax.core.files import in_groups, json_line
from unitjax.core.options import Subwords
from unitjax.data import pairs
from unitjax.data.formats.speech_config import BpeTokenizer, PreTokenizer
from unitjax.data.formats.tokenizers import Tokenizer, embedded_model, join_subwords
from unitjax.data.pairs import Sentences
from unitjax.decode.options import SearchOptions
from unitjax.tasks.sequence_flags import SequenceGeneration
from unitjax.tasks.sequence_model import Input, SequenceModel, numbered
from unitjax.tasks.trained_model import as_list
from unitjax.tasks.translation import Config
from unitjax.tasks.translation.task import Translation


class TranslationModel(SequenceModel):
    """Translates sentences, tokenised as its training data was, or raw with `tokenizer` and the subwords' options."""

    task: Translation
    config: Config

    def output_lines(self, path: Path, options: SequenceGeneration) -> Iterator[str]:
        prefixes = options.read_prefixes(sum(1 for _ in pairs.input_lines(path))) if options.prefixes else None
        for first, lines in in_groups(pairs.input_lines(path)):
            sources = self._encode(lines, options, functools.partial(_line, path, first), refuse=not first)
            own = prefixes and prefixes[first : first + len(lines)]
            for number, hypotheses in enumerate(
                self._run(sources, options, own, first * (options.samples or 1)), first
            ):
                if options.nbest or options.samples:
                    yield from (
                        json_line({"line": number + 1} | each) for each in numbered(hypotheses, options, "text")
                    )
                else:
                    yield hypotheses[0].text

    def _sources(self, inputs: Sequence[Input], target_lang: str | None, options: SearchOptions) -> Sentences:
        if target_lang:
            raise UserError("target_lang has no effect: this model has no language tags.")
        given = as_list(inputs)
        if len(texts := [text for text in given if isinstance(text, str)]) < len(given):
            raise UserError("Each sentence must be a string.")
        return self._encode(texts, options, lambda index: f"Sentence {index + 1}")

    def _encode(
        self, texts: Sequence[str], options: SearchOptions, place: Callable[[int], str], *, refuse: bool = True
    ) -> Sentences:
        split = _tokenizer(options, self.task.pair.source).split
        tokenised = [" ".join(split(text)) for text in texts]
        return self.task.fitted(Sentences.encode(tokenised, self.dictionaries["source"], place, refuse=refuse))

    def _prefix_encoder(self, options: SearchOptions) -> Callable[[str], np.ndarray]:
        split = _tokenizer(options, self.task.pair.target).split
        return lambda text: self.task.encode(" ".join(split(text)))

    def _restoring(self, options: SearchOptions) -> Callable[[str], str]:
        joining, tokenizer = self._joining(options), _tokenizer(options, self.task.pair.target)
        joined = joining or self.task.subwords
        if joined and tokenizer.subwords:
            if joined != tokenizer.subwords:
                raise UserError(f"The model's subwords are those of {joined}, and not of {tokenizer.subwords}.")
            tokenizer = _tokenizer(SearchOptions(tokenizer=options.tokenizer), self.task.pair.target)
        return lambda text: tokenizer.join(join_subwords(text, joining))


def _tokenizer(options: SearchOptions, language: str) -> Tokenizer:
    file = options.bpe_codes or options.sentencepiece_model
    subwords = BpeTokenizer()
    if file:
        if not (file := file.expanduser().absolute()).is_file():
            raise UserError(f"{file} does not exist.")
        kind: Subwords = "subword_nmt" if options.bpe_codes else "sentencepiece"
        subwords = BpeTokenizer(bpe=kind, bpe_codes=str(file), sentencepiece_model=str(file))
    words = PreTokenizer(tokenizer=options.tokenizer, source_lang=language, target_lang=language)
    return Tokenizer(words, subwords, embedded_model(subwords, Path()))


def _line(path: Path, first: int, index: int) -> str:
    return f"{path}, line {first + index + 1}"
