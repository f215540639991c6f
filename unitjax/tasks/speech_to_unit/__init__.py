"""Speech to discrete units (arXiv 2107.05604)."""

import dataclasses
from typing import ClassVar

from unitjax.data.speech import UnitDataConfig as DataConfig
from unitjax.models.transformer_config import LossConfig
from unitjax.models.transformer_config import UnitModelConfig as ModelConfig
from unitjax.options import options
from unitjax.training.config import OptimizerConfig, TrainConfig


@options
class Config:
    task: ClassVar[str] = "speech_to_unit"

    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    loss: LossConfig = dataclasses.field(default_factory=LossConfig)
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)
