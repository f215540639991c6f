"""A voice: a vocoder for any units, which predicts what a codec's decoder turns into sound."""

import dataclasses
from typing import ClassVar

from unitjax.core.options import options
from unitjax.data.voice import DataConfig
from unitjax.models.configs.voice import ModelConfig
from unitjax.tasks.config import TaskConfig
from unitjax.training.config import OptimizerConfig as OptimizerConfig
from unitjax.training.config import TrainConfig as TrainConfig


@options
class Config(TaskConfig):
    """The options of a run, by group."""

    task: ClassVar[str] = "voice"

    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
