"""Grapheme to phoneme, with CTC."""

import dataclasses
from typing import ClassVar

from unitjax.data.g2p import DataConfig
from unitjax.models.conformer_config import ModelConfig
from unitjax.options import options
from unitjax.training.config import OptimizerConfig, TrainConfig


@options
class Config:
    task: ClassVar[str] = "g2p"

    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)
