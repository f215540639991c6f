"""The groups of options that translation and the speech tasks share."""

import dataclasses

from unitjax.core.options import options
from unitjax.data import speech
from unitjax.models.configs.transformer import LossConfig, SpeechModelConfig, TransformerConfig
from unitjax.tasks.config import TaskConfig


@options
class SequenceConfig(TaskConfig):
    """The groups of a task whose network is an encoder-decoder."""

    model: TransformerConfig
    loss: LossConfig = dataclasses.field(default_factory=LossConfig)


@options
class SpeechTaskConfig(SequenceConfig):
    """The groups of an encoder-decoder task whose sources are speech."""

    data: speech.DataConfig = dataclasses.field(default_factory=speech.DataConfig)
    model: SpeechModelConfig = dataclasses.field(default_factory=SpeechModelConfig)
