"""Phones to units, all frames at once."""

import dataclasses
from typing import ClassVar

from unitjax.data.text_to_unit import DataConfig
from unitjax.models.fastspeech_config import LossConfig, ModelConfig
from unitjax.options import options
from unitjax.training.config import OptimizerConfig, TrainConfig


@options
class Config:
    task: ClassVar[str] = "text_to_unit"

    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    loss: LossConfig = dataclasses.field(default_factory=LossConfig)
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)
