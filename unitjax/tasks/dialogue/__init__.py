"""dGSLM: modelling conversations as parallel channels of units."""

import dataclasses
from typing import ClassVar

from unitjax.core.options import options
from unitjax.data.dialogue import DataConfig
from unitjax.models.configs.dialogue import LossConfig, ModelConfig
from unitjax.tasks.config import Commands, TaskConfig
from unitjax.tasks.dialogue.flags import COMMANDS
from unitjax.training.config import OptimizerConfig as OptimizerConfig
from unitjax.training.config import TrainConfig as TrainConfig


@options
class Config(TaskConfig):
    """The options of a run, by group."""

    task: ClassVar[str] = "dialogue"
    commands: ClassVar[Commands] = COMMANDS

    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    loss: LossConfig = dataclasses.field(default_factory=LossConfig)
