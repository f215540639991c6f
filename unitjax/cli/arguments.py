"""The groups of flags that several commands have."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, cast

from unitjax.cli.configs import import_task
from unitjax.core.errors import UserError
from unitjax.core.options import Kernel, Natural, Precision, options, refuse_set
from unitjax.tasks import registry

if TYPE_CHECKING:  # these import JAX
    from unitjax.audio.vocoder import Vocoder
    from unitjax.tasks.any_model import AnyModel


@options
class DirectionArguments:
    source_lang: str | None = None
    """The language that a translation model reads, if its .pt file does not record it."""
    target_lang: str | None = None
    """The language that it writes."""


@options
class ModelArguments:
    checkpoint: tuple[str, ...]
    """A run (its best step), RUN/latest, a checkpoint, a .pt file or the hub's owner/name. A list is an ensemble."""
    config: str | None = None
    """For a model of your own: the file that defines it, as given to train."""
    precision: Precision = "auto"
    """The type of matrix products' operands; auto is the fastest that the hardware has."""
    attention_kernel: Kernel = "auto"
    """auto is cudnn on a GPU, splash on a TPU, and otherwise blockwise."""

    def load_for(self, folder: str | Path | None, task: str | None = None) -> "AnyModel":
        """Loads the model to run on a data folder, in which a .pt file may also find its dictionaries."""
        return self.load(folder if any(Path(x).expanduser().is_file() for x in self.checkpoint) else None, task)

    def load(self, data: str | Path | None, task: str | None = None) -> "AnyModel":
        from unitjax.tasks.loading import load_model

        if self.config:
            import_task(self.config)
        model = load_model(self.checkpoint, data, _named_languages(), self.precision, self.attention_kernel)
        if task and not isinstance(model, registry.find(task).model):
            raise UserError(f"{self.checkpoint[0]} is a {model.config.task} model, and this needs a {task} one.")
        return cast("AnyModel", model)


@options
class VocoderArguments:
    vocoder: str | None = None
    """A voice's run or hub name, or fairseq's unit HiFi-GAN. The output is then a .wav file, or a folder of them."""
    vocoder_cfg: Path | None = None
    """A HiFi-GAN's config.json, if that is not beside it, or a voice's codec, if that has moved."""
    speakers: tuple[Natural, ...] | None = None
    """The vocoder's speaker for each channel; by default a voice's first ones, or 0 and 4 as in fairseq."""
    speaker_audio: tuple[Path, ...] | None = None
    """For a voice: a recording of the speakers to sound like, or a file for each. By default an audio prompt."""
    dur_prediction: bool = False
    """Have the vocoder predict durations, for units whose repeats were removed."""

    def __post_init__(self) -> None:
        if self.vocoder is None:
            refuse_set(
                self, ("vocoder_cfg", "speakers", "speaker_audio", "dur_prediction"), "has no effect without a vocoder"
            )

    def load(self) -> "Vocoder":
        from unitjax.tasks.voice.loading import load_vocoder

        return load_vocoder(
            str(self.vocoder),
            self.vocoder_cfg,
            speakers=self.speakers,
            speaker_audio=self.speaker_audio,
            dur_prediction=self.dur_prediction,
        )


def _named_languages() -> tuple[str | None, str | None]:
    """The `DirectionArguments`, which are needed before the task is known. `parse_for_task` checks them afterwards."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for side in ("source", "target"):
        parser.add_argument(f"--{side}-lang", f"--{side}_lang")
    named = parser.parse_known_args()[0]
    return named.source_lang, named.target_lang
