"""The fairseq tasks and architectures that unitjax implements. A checkpoint of any other is refused by its name."""

from collections.abc import Collection
from typing import NamedTuple

from unitjax.core.errors import UserError


class Family(NamedTuple):
    """Architectures that differ only in options that a checkpoint records."""

    ours: str  # the task here
    task: str | None  # fairseq's; None for any
    model: str
    sizes: str  # what may follow the model's name in an architecture's

    @property
    def architectures(self) -> set[str]:
        return {self.model, *(f"{self.model}_{size}" for size in self.sizes.split())}


_TRANSFORMERS = "tiny iwslt_de_en wmt_en_de wmt_en_de_big wmt_en_de_big_t2t vaswani_wmt_en_de_big vaswani_wmt_en_fr_big"
_LANGUAGE_MODELS = "big gpt gpt2_tiny gpt2_small gpt2_medium gpt2_big"
FAMILIES = (
    # Only one task can train dGSLM's model, and checkpoints from before its release call that task by other names.
    Family("dialogue", None, "speech_dlm", "big"),
    Family("dialogue", "language_modeling", "transformer_lm", _LANGUAGE_MODELS),
    Family("translation", "translation", "transformer", _TRANSFORMERS),
    Family("speech_to_text", "speech_to_text", "s2t_transformer", "xs s sp m mp l lp"),
    Family("speech_to_unit", "speech_to_speech", "s2ut_transformer", "fisher"),
    Family("text_to_unit", "fast_text_to_unit", "fasttext2unit", "s m l"),
)
AUDIO_ENCODERS = ("hubert", "wav2vec2")


def our_task(architectures: Collection[str], tasks: Collection[str], origin: object) -> str:
    """The unitjax task for a checkpoint. A file states each name in several places, and all of them must fit."""
    if set(architectures) & set(AUDIO_ENCODERS):
        raise UserError(f"{origin} is an audio encoder. Give it as --encoder, or to unitjax.load_encoder.")
    known = ", ".join(f"{each.model} (task {each.task})" if each.task else each.model for each in FAMILIES)
    if not architectures:
        raise UserError(f"{origin} does not record its architecture. unitjax implements {known}.")
    for family in FAMILIES:
        if set(architectures) <= family.architectures:
            if family.task and (others := set(tasks) - {family.task}):
                raise UserError(f"{origin} is of the task {min(others)}, which is not among those of unitjax: {known}.")
            return family.ours
    unknown = set(architectures).difference(*(family.architectures for family in FAMILIES))
    name = min(unknown or architectures)
    raise UserError(f"{origin} has the architecture {name}, which is not among those of unitjax: {known}.")
