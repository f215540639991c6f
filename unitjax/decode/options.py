"""Decoding options, with the same names in Python and on the command line."""

import dataclasses
from collections.abc import Iterable
from typing import Annotated

import pydantic

from unitjax.errors import UserError
from unitjax.options import Count, Natural, Positive, options

_SAMPLING_ONLY = ("samples", "top_k", "top_p")
_BEAM_ONLY = ("lenpen", "unnormalized")


@options
class DecodeOptions:
    frames: Annotated[Natural, pydantic.Field(le=10**7)] = 250
    """New frames after each prompt."""
    seed: Natural = 0
    """Seed for sampling."""
    samples: Annotated[Count, pydantic.Field(le=10**5)] | None = None
    """Draw this many samples for each prompt."""
    temperature: Positive | tuple[Positive, ...] | dict[str, Positive] = 1.0
    """Divides the logits: one value, or one for each channel in the order of their sorted names."""
    top_k: Count | None = None
    """Sample among this many of the likeliest units; 1 is greedy."""
    top_p: Annotated[Positive, pydantic.Field(le=1)] | None = None
    """Sample among the fewest units that together have this probability."""
    beam: Annotated[Count, pydantic.Field(le=1024)] | None = None
    """Search with this many beams instead of sampling."""
    lenpen: float = 1.0
    """A beam's score is divided by its length to this power."""
    unnormalized: bool = False
    """Do not divide beam scores by the length."""
    duration_temperature: Positive = 1.0
    """Divides the predicted durations; above 1 speeds speech up."""
    no_repeat_ngram_size: Annotated[Natural, pydantic.Field(le=64)] = 0
    """Never repeat a sequence of this many runs within a channel."""
    max_tokens: Count | None = None
    """Cached frames in one batch, over all devices; by default what fits in memory."""

    def __post_init__(self) -> None:
        if self.beam is None:
            self._refuse(_BEAM_ONLY, "applies only to beam search; set beam")
        else:
            self._refuse(_SAMPLING_ONLY, "applies only to sampling; leave out beam")
        if self.unnormalized:
            self._refuse(["lenpen"], "has no effect on unnormalized scores")

    def _refuse(self, names: Iterable[str], reason: str) -> None:
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        for name in names:
            if getattr(self, name) != defaults[name]:
                raise UserError(f"{name} {reason}.")
