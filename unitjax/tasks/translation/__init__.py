"""Translation between two languages, of words or of units."""

import dataclasses
from typing import ClassVar

from unitjax.core.options import options
from unitjax.data.pairs import DataConfig
from unitjax.models.configs.transformer import LossConfig as LossConfig
from unitjax.models.configs.transformer import TextModelConfig as ModelConfig
from unitjax.tasks.config import Commands
from unitjax.tasks.sequence_config import SequenceConfig
from unitjax.tasks.translation.flags import COMMANDS
from unitjax.training.config import OptimizerConfig as OptimizerConfig
from unitjax.training.config import TrainConfig as TrainConfig


@options
class Config(SequenceConfig):
    """The options of a run, by group."""

    task: ClassVar[str] = "translation"
    commands: ClassVar[Commands] = COMMANDS

    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
