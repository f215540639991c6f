"""Decoding options, with the same names in Python and on the command line."""

from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from unitjax.core.options import Count, Natural, Positive, Subwords, Weight, options, refuse_set

_SAMPLING_ONLY = ("samples", "top_k", "top_p", "seed")
_BEAM_ONLY = ("beam", "lenpen", "unnormalized")
_MOST_FRAMES = 10**8  # over all samples or beams of a prompt

Temperature = Annotated[Weight, pydantic.Field(le=1e30)]
LengthPenalty = Annotated[float, pydantic.Field(ge=-30, le=30)]  # a higher power of a length would overflow


@options
class SamplingOptions:
    """How each symbol is chosen."""

    seed: Natural = 0
    """Seed for sampling."""
    temperature: Temperature | tuple[Temperature, ...] | dict[str, Temperature] = 1.0
    """Divides the logits, and 0 is greedy. A dialogue may have one for each channel, in the order of their names."""
    top_k: Count | None = None
    """Sample among this many of the likeliest symbols; 1 is greedy."""
    top_p: Annotated[Positive, pydantic.Field(le=1)] | None = None
    """Sample among the fewest symbols that together have this probability."""
    no_repeat_ngram_size: Annotated[Natural, pydantic.Field(le=64)] = 0
    """Never repeat a sequence of this many symbols, or in a dialogue of runs within a channel."""

    def rule_settings(self) -> dict[str, Any]:
        """The fields of `Rules` that these options decide, besides the temperature."""
        return {"no_repeat_ngram_size": self.no_repeat_ngram_size}


@options
class DecodeOptions(SamplingOptions):
    """What sampling and beam search take for any task."""

    samples: Annotated[Count, pydantic.Field(le=10**5)] | None = None
    """Draw this many samples for each input."""
    beam: Annotated[Count, pydantic.Field(le=1024)] | None = None
    """Search with this many beams instead of sampling."""
    lenpen: LengthPenalty = 1.0
    """A hypothesis's score is divided by its length to this power."""
    unnormalized: bool = False
    """Do not divide scores by the length."""
    max_tokens: Count | None = None
    """Frames cached at once, over all devices; by default what fits in memory."""

    def refuse_unused(self, *, sampling: bool, to_switch: str) -> None:
        if sampling:
            refuse_set(self, _BEAM_ONLY, f"applies only to beam search; {to_switch}")
        else:
            refuse_set(self, _SAMPLING_ONLY, f"applies only to sampling; {to_switch}")
        if self.unnormalized:
            refuse_set(self, ["lenpen"], "has no effect on unnormalized scores")

    def normalized[Score: (float, np.ndarray)](self, total: Score, length: int) -> Score:
        """A hypothesis's score, from the sum of its log-probabilities."""
        return total if self.unnormalized else total / length**self.lenpen


@options
class StreamOptions(SamplingOptions):
    """For a model that also predicts how long each unit lasts."""

    duration_temperature: Annotated[float, pydantic.Field(ge=1e-30, le=1e30)] = 1.0
    """Divides the predicted durations, or multiplies the rate at which runs end; above 1 speeds speech up."""

    def rule_settings(self) -> dict[str, Any]:
        return SamplingOptions.rule_settings(self) | {"duration_temperature": self.duration_temperature}


@options
class ContinuationOptions(StreamOptions, DecodeOptions):
    """For a model that adds a given number of frames to a prompt."""

    frames: Annotated[Natural, pydantic.Field(le=10**7)] = 250
    """New frames after each prompt."""

    def __post_init__(self) -> None:
        if self.frames * (self.beam or self.samples or 1) > _MOST_FRAMES:
            raise ValueError(f"frames times {'beam' if self.beam else 'samples'} may be at most {_MOST_FRAMES:,}.")
        self.refuse_unused(sampling=self.beam is None, to_switch="leave out beam" if self.beam else "set beam")


@options
class SearchOptions(DecodeOptions):
    """For a model that decides where its output ends."""

    temperature: Temperature = 1.0
    """Divides the logits; 0 is greedy."""
    beam: Annotated[Count, pydantic.Field(le=1024)] = 5
    """Beams to search with; 1 is greedy."""
    sampling: bool = False
    """Sample instead of searching."""
    max_len_a: Annotated[Weight, pydantic.Field(le=10**6)] | None = None
    """An output has at most a x its source's length + b steps. By default a is 2 for text and 1 for speech."""
    max_len_b: Natural = 200
    """The b of that limit."""
    min_len: Natural = 1
    """The fewest steps before the end."""
    match_source_len: bool = False
    """Write exactly as many words as the source has."""
    unkpen: Annotated[float, pydantic.Field(ge=-1e30, le=1e30)] = 0.0
    """Taken off the log-probability of <unk>."""
    post_process: Subwords | None = None
    """Join subwords of this kind in the output, if the model does not already."""
    tokenizer: Literal["moses"] | None = None
    """In translation: tokenise raw text with this, and detokenise the output."""
    bpe_codes: Path | None = None
    """In translation: split the input with these codes of subword-nmt or fastBPE, and join the output."""
    sentencepiece_model: Path | None = None
    """In translation: split the input with this model, and join the output."""
    max_tokens: Count | None = None
    """Rows times their source's width in one batch, over all devices; by default what fits in memory."""

    def __post_init__(self) -> None:
        self.refuse_unused(sampling=self.sampling, to_switch="leave out sampling" if self.sampling else "set sampling")
        if self.bpe_codes and self.sentencepiece_model:
            raise ValueError("bpe_codes and sentencepiece_model exclude each other.")
        if self.match_source_len:
            refuse_set(self, ("min_len", "max_len_a", "max_len_b"), "has no effect with match_source_len")
