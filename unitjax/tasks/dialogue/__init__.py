"""dGSLM: modelling conversations as parallel channels of units."""

import dataclasses
from typing import ClassVar

from unitjax.data.dialogue import DataConfig
from unitjax.models.dialogue_config import LossConfig, ModelConfig
from unitjax.options import options
from unitjax.training.config import OptimizerConfig, TrainConfig


@options
class Config:
    task: ClassVar[str] = "dialogue"

    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    loss: LossConfig = dataclasses.field(default_factory=LossConfig)
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)
