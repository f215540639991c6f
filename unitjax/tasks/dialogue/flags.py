"""The flags of dialogue in the commands."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import pydantic

from unitjax.core.options import (
    BreakMode,
    Count,
    EncoderWindow,
    Marks,
    Natural,
    Positive,
    changed_values,
    options,
    refuse_set,
)
from unitjax.data.preparation.options import DialoguePreparation
from unitjax.decode.options import ContinuationOptions, Temperature
from unitjax.tasks.config import Commands


@options
class DialogueGeneration(ContinuationOptions):
    """The input has one record a line, with a string of units for each channel; <unk> marks a frame to fill."""

    nbest: Count | None = None
    """Write this many hypotheses of the beam, each with its rank and score."""
    predict_turns: bool = False
    """Add to each output who the model expects to speak next, on every frame. With frames=0, that is all it adds."""
    encoder: str | None = None
    """The encoder of the model's units. The input is then an audio file, a folder of them or a wav2vec manifest."""
    layer: Count | None = None
    """The encoder's layer, if the checkpoint does not record it."""
    centroids: Path | None = None
    """The encoder's centroids, if the checkpoint does not hold them."""
    window: EncoderWindow | None = None
    """Frames that the encoder reads at once, if the checkpoint does not record it."""
    speaker_files: Marks = ()
    """With an audio file for each speaker: what tells their names apart, such as _A,_B."""
    prompt_frames: Natural | None = None
    """Keep only this many frames of each prompt's start."""

    def __post_init__(self) -> None:
        ContinuationOptions.__post_init__(self)
        if not self.encoder:
            refuse_set(self, ("layer", "centroids", "window", "speaker_files"), "has no effect without an encoder")
        if (self.nbest or 0) > (self.beam or 0):
            raise ValueError("nbest needs a beam at least as wide.")


@options
class DialogueEvaluation:
    context_window: Natural = 0
    """Unscored frames of context before each block. Blocks shrink if they must, to fit the model."""
    tokens_per_sample: Count | None = None
    """Frames in a block; by default as in training."""
    sample_break_mode: BreakMode | None = None
    """Where blocks are cut; by default as in training."""
    skip_invalid_size_inputs_valid_test: bool = False
    """Skip and count blocks over the position limit, instead of refusing them."""
    max_tokens: Count | None = None
    """Frames in one pass, over all devices."""


@options
class Continuations:
    temperatures: Annotated[tuple[Temperature, ...], pydantic.Field(min_length=1)] = (0.8, 1.0, 1.2)
    """The model continues the same prompts at each of these."""
    prompts: Count = 32
    """The most excerpts to continue."""
    prompt_frames: Natural | None = None
    """Frames in a prompt; by default half of the model's context, up to 10 s."""
    frames: Count | None = None
    """Frames in a continuation; by default 20 s."""
    given: str | None = None
    """A speaker, such as unitA, whose real frames the model is given throughout. It generates the rest."""
    top_k: Count | None = None
    """Sample among this many of the likeliest units."""
    top_p: Annotated[Positive, pydantic.Field(le=1)] | None = None
    """Sample among the fewest units that together have this probability."""
    seed: Natural = 0
    """Seed for sampling."""


@options
class Preparation(DialoguePreparation):
    __doc__ = DialoguePreparation.__doc__

    def run(self, data: Path) -> Iterator[str]:
        from unitjax.data.preparation.binaries import prepare, report

        return report(prepare(data, **changed_values(self)), self.destdir)


COMMANDS = Commands(
    DialogueGeneration,
    DialogueEvaluation,
    Preparation,
    "prompts.jsonl",
    ("--output=continuations.jsonl", "--frames=250"),
    writes_records=True,
)
