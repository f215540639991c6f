"""The options of encoding a corpus."""

from typing import Annotated

import pydantic

from unitjax.core.options import Count, Marks, Natural, Rate, options


@options
class CorpusOptions:
    speaker_files: Marks = ()
    """With a file for each speaker: what tells their names apart, such as _A,_B or agent/,caller/."""
    valid_share: Rate | None = None
    """The share of recordings to hold out; by default as in the last run, or else 0.05. Unless 0, at least one is."""
    clusters: Annotated[Count, pydantic.Field(le=65535)] | None = None
    """How many units to fit; by default 500."""
    kmeans_frames: Count = 200_000
    """Frames to fit them on, from random places. Each takes 4 bytes times the encoder's width."""
    seed: Natural = 0
    """Seed for that sample and for k-means."""

    def __post_init__(self) -> None:
        if len(self.speaker_files) == 1:
            raise ValueError("speaker_files needs a mark for each of two or more speakers.")
