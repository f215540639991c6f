"""Loads a vocoder of either kind."""

import os
from collections.abc import Sequence
from pathlib import Path

from unitjax.audio.hifigan import HifiGan
from unitjax.audio.vocoder import Vocoder
from unitjax.backend import runtime
from unitjax.core.errors import UserError
from unitjax.core.files import PathLike
from unitjax.data.formats.speech_config import SpeechConfig
from unitjax.data.formats.yaml_file import needed
from unitjax.interop import hub


def load_vocoder(
    checkpoint: PathLike,
    config: PathLike | None = None,
    *,
    speakers: Sequence[int] | None = None,
    speaker_audio: PathLike | Sequence[PathLike] | None = None,
    dur_prediction: bool = False,
) -> Vocoder:
    """Loads a voice's run or checkpoint, or fairseq's unit HiFi-GAN.

    For a HiFi-GAN, `config` is by default the config.json beside it. For a voice it is the codec, by default that of
    training. `speakers` has a number for each channel; a voice can instead take them from `speaker_audio`, a recording
    or a file for each. `dur_prediction` is for units whose repeats were removed.
    """
    runtime.use_compile_cache()
    path = Path(checkpoint).expanduser()
    if speaker_audio and (speakers or path.is_file()):
        raise UserError("speaker_audio is for a voice, and in place of speakers.")
    if path.is_file():
        settings = Path(config).expanduser() if config else path.with_name("config.json")
        return HifiGan(path, settings, speakers, dur_prediction)
    elsewhere = "://" in str(checkpoint) or (isinstance(checkpoint, str) and hub.is_hub_name(checkpoint))
    is_hifigan_folder = (path / hub.CONFIG).is_file() and not (path / hub.WEIGHTS).is_file()
    if is_hifigan_folder or not (path.exists() or path.parent.exists() or elsewhere):
        raise UserError(f"{path} is not a file. Name the vocoder's checkpoint, or a voice's run.")

    from unitjax.tasks.voice.task import VoiceTask  # a HiFi-GAN does not pay for importing Orbax
    from unitjax.tasks.voice.vocoder import Voice
    from unitjax.training import sharing

    stored = sharing.read_model(checkpoint)
    if (kind := stored.manifest["task"]) != "voice":
        raise UserError(f"{stored.origin} is a {kind} model. A vocoder is a run of --config=voice, or a HiFi-GAN.")
    task = VoiceTask.restore(stored, runtime.choose_backend("auto"))
    codec = task.checked_codec(os.fspath(config)) if config else task.codec
    return Voice(task, stored, codec, speakers, speaker_audio or None, dur_prediction)


def load_named_vocoder(config_yaml: Path) -> Vocoder | None:
    """Loads the vocoder under the `vocoder` key of a speech task's YAML file, if that names a checkpoint.

    Its files get the `output_sample_rate`, if the YAML file states one.
    """
    settings = SpeechConfig.load(config_yaml)
    paths = {
        key: needed(config_yaml.parent, str(name), f"the vocoder's {key}")
        for key in ("checkpoint", "config")
        if (name := settings.vocoder.get(key))
    }
    if "checkpoint" not in paths:
        return None
    vocoder = load_vocoder(paths["checkpoint"], paths.get("config"))
    if "output_sample_rate" in settings.model_fields_set:
        vocoder.output_rate = settings.output_sample_rate
    return vocoder
