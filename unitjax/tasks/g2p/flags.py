"""The flags of grapheme to phoneme in the commands."""

from typing import Annotated

import pydantic

from unitjax.core.options import Count, options
from unitjax.tasks.config import Commands


@options
class PhonemeSearch:
    beam: Annotated[Count, pydantic.Field(le=256)] = 1
    """Prefixes to search with; 1 takes the best path."""
    max_tokens: Count | None = None
    """Input positions in one batch, over all devices."""


@options
class PhonemeGeneration(PhonemeSearch):
    """The input has one word or sentence a line, or is a JSON-lines manifest."""

    nbest: Count | None = None
    """Write this many pronunciations of the beam."""

    def __post_init__(self) -> None:
        if (self.nbest or 0) > self.beam:
            raise ValueError("nbest needs a beam at least as wide.")


COMMANDS = Commands(PhonemeGeneration, PhonemeSearch, None, "words.txt", ("--output=pronunciations.txt",))
