"""Speech to text: recognition and translation."""

import dataclasses
from typing import ClassVar

from unitjax.core.options import options
from unitjax.data.speech import DataConfig
from unitjax.models.configs.transformer import CtcLossConfig as LossConfig
from unitjax.models.configs.transformer import SpeechModelConfig as ModelConfig
from unitjax.tasks.config import Commands
from unitjax.tasks.sequence_config import SpeechTaskConfig
from unitjax.tasks.speech_to_text.flags import COMMANDS
from unitjax.training.config import OptimizerConfig as OptimizerConfig
from unitjax.training.config import TrainConfig as TrainConfig


@options
class Config(SpeechTaskConfig):
    """The options of a run, by group."""

    task: ClassVar[str] = "speech_to_text"
    commands: ClassVar[Commands] = COMMANDS

    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    loss: LossConfig = dataclasses.field(default_factory=LossConfig)
