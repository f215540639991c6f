"""The flags of text to units in the commands."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import pydantic

from unitjax.core.options import Count, Natural, options, refuse_set
from unitjax.data.preparation.options import ManifestPreparation
from unitjax.tasks.config import Commands


@options
class Prosody:
    """The input is a TSV manifest with the phones as tgt_text."""

    speed: Annotated[float, pydantic.Field(ge=0.01, le=100)] = 1.0
    """Divides the durations."""
    pitch: float = 1.0
    """Multiplies the pitch, in a model that has one."""
    energy: float = 1.0
    """Multiplies the energy, in a model that has one."""
    seed: Natural = 0
    """Seed for what is drawn at random: speaker vectors, and silences between words."""
    phone_names: Path | None = None
    """For a model whose phones are codes: a dictionary of their names, in the same order."""
    max_tokens: Count | None = None
    """Frames in one batch, over all devices."""


@options
class ChainOptions(Prosody):
    sil_prob: Annotated[float, pydantic.Field(ge=0, le=1)] = 0.0
    """The chance of a silence between two words."""
    surround: bool = False
    """Put a silence at both ends of each sentence."""
    silence: str = "<SIL>"
    """The model's phone for silence."""
    strip_stress: bool = False
    """Take the digit off phones such as AH0."""
    skip_unknown: bool = False
    """Write an empty line for a sentence with a word that has no pronunciation, instead of stopping."""
    speaker: str | None = None
    """For a model with speakers: a name, a .npy vector, or a folder of vectors to draw from."""
    target_lang: str | None = None
    """For a model with language tags: the language."""

    def __post_init__(self) -> None:
        if not (self.sil_prob or self.surround):
            refuse_set(self, ["silence"], "has no effect without sil_prob or surround")


@options
class UnitEvaluation:
    max_tokens: Count | None = None
    """Frames in one pass, over all devices."""
    skip_invalid_size_inputs_valid_test: bool = False
    """Skip and count examples over the position limits, instead of refusing them."""


@options
class Preparation(ManifestPreparation):
    __doc__ = ManifestPreparation.__doc__

    def run(self, data: Path) -> Iterator[str]:
        from unitjax.data.formats.speech_config import TextToUnitConfig
        from unitjax.data.preparation.manifests import prepare_manifests

        return prepare_manifests(
            TextToUnitConfig,
            {"src_vocab_filename": "tgt_text", "vocab_filename": "unit"},
            data,
            **dataclasses.asdict(self),
        )


COMMANDS = Commands(Prosody, UnitEvaluation, Preparation, "phones.tsv", ("--output=units.jsonl",), writes_records=True)
