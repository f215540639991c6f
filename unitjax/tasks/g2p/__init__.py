"""Grapheme to phoneme, with CTC."""

import dataclasses
from typing import ClassVar

from unitjax.core.options import options
from unitjax.data.g2p import DataConfig
from unitjax.models.configs.conformer import ModelConfig
from unitjax.tasks.config import Commands, TaskConfig
from unitjax.tasks.g2p.flags import COMMANDS
from unitjax.training.config import OptimizerConfig as OptimizerConfig
from unitjax.training.config import TrainConfig as TrainConfig


@options
class Config(TaskConfig):
    """The options of a run, by group."""

    task: ClassVar[str] = "g2p"
    commands: ClassVar[Commands] = COMMANDS

    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
