"""The keywords of the models' methods, declared for type checkers and editors.

A method takes `**options: Unpack[...]` of a class here and passes them to an options class, which holds their
defaults, limits and help. A test keeps the names and types of the two in step.
"""

import dataclasses
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypedDict, get_args

from unitjax.core.options import BreakMode, Subwords, WordTokenizer


def with_defaults_of[F: Callable[..., object]](options_class: type) -> Callable[[F], F]:
    """Makes `inspect.signature` and `help` list a function's `**options` one by one, with the class's defaults."""
    defaults = {field.name: field.default for field in dataclasses.fields(options_class)}

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        *named, rest = signature.parameters.values()
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name], annotation=annotation)
            for name, annotation in get_args(rest.annotation)[0].__annotations__.items()
        ]
        vars(function).update(__signature__=signature.replace(parameters=named + keywords), options_class=options_class)
        return function

    return decorate


class _Sampling(TypedDict, total=False):
    seed: int
    top_k: int | None
    top_p: float | None


class _Ranking(TypedDict, total=False):
    lenpen: float
    unnormalized: bool


class Batching(TypedDict, total=False):
    max_tokens: int | None


class _Dialogue(TypedDict, total=False):
    temperature: float | tuple[float, ...] | dict[str, float]
    duration_temperature: float
    no_repeat_ngram_size: int


class DialogueStream(_Dialogue, _Sampling, total=False): ...


class DialogueSample(DialogueStream, Batching, total=False):
    frames: int


class DialogueSearch(_Dialogue, _Ranking, Batching, total=False):
    frames: int


class DialogueEvaluate(TypedDict, total=False):
    tokens_per_sample: int | None
    sample_break_mode: BreakMode | None
    skip_invalid_size_inputs_valid_test: bool


class CompareTurns(_Sampling, total=False):
    temperatures: tuple[float, ...]
    prompts: int
    prompt_frames: int | None
    frames: int | None
    given: str | None


class _Sequence(Batching, total=False):
    temperature: float
    no_repeat_ngram_size: int
    max_len_a: float | None
    max_len_b: int
    min_len: int
    match_source_len: bool
    unkpen: float
    post_process: Subwords | None
    tokenizer: Literal["moses"] | None
    bpe_codes: Path | None
    sentencepiece_model: Path | None


class SequenceSample(_Sequence, _Sampling, total=False): ...


class SequenceSearch(_Sequence, _Ranking, total=False): ...


class SequenceGenerate(SequenceSearch, _Sampling, total=False):
    beam: int
    sampling: bool


class SequenceEvaluate(SequenceGenerate, total=False):
    prefix_size: int
    sacrebleu_tokenizer: WordTokenizer | None
    wer_tokenizer: WordTokenizer
    wer_remove_punct: bool
    wer_char_level: bool
    wer_lowercase: bool
    descending: bool
    skip_invalid_size_inputs_valid_test: bool


class PhonemeEvaluate(Batching, total=False):
    beam: int


class UnitGenerate(Batching, total=False):
    speed: float
    pitch: float
    energy: float
    seed: int
    phone_names: Path | None


class UnitEvaluate(Batching, total=False):
    skip_invalid_size_inputs_valid_test: bool


class TextToUnits(UnitGenerate, total=False):
    sil_prob: float
    surround: bool
    silence: str
    strip_stress: bool
    skip_unknown: bool
    speaker: str | None
    target_lang: str | None
