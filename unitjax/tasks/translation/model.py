"""A trained translation model, as `unitjax.load` returns it."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from unitjax.core.errors import UserError
from unitjax.core.files import in_groups, json_line
from unitjax.data import pairs
from unitjax.data.pairs import Sentences
from unitjax.tasks.sequence_flags import SequenceGeneration
from unitjax.tasks.sequence_model import Input, SequenceModel, numbered
from unitjax.tasks.trained_model import as_list
from unitjax.tasks.translation import Config
from unitjax.tasks.translation.task import Translation


class TranslationModel(SequenceModel):
    """Translates sentences, which must be tokenised as its training data was."""

    task: Translation
    config: Config

    def output_lines(self, path: Path, options: SequenceGeneration) -> Iterator[str]:
        prefixes = options.read_prefixes(sum(1 for _ in pairs.input_lines(path))) if options.prefixes else None
        for first, lines in in_groups(pairs.input_lines(path)):
            sources = Sentences.encode(
                lines, self.dictionaries["source"], functools.partial(_line, path, first), refuse=not first
            )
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

    def _sources(self, inputs: Sequence[Input], target_lang: str | None) -> Sentences:
        if target_lang:
            raise UserError("target_lang has no effect: this model has no language tags.")
        given = as_list(inputs)
        if len(texts := [text for text in given if isinstance(text, str)]) < len(given):
            raise UserError("Each sentence must be a string.")
        return Sentences.encode(texts, self.dictionaries["source"], lambda index: f"Sentence {index + 1}")


def _line(path: Path, first: int, index: int) -> str:
    return f"{path}, line {first + index + 1}"
