"""Translation between two languages, of words or of units."""

import dataclasses
from typing import ClassVar

from unitjax.data.pairs import DataConfig
from unitjax.models.transformer_config import LossConfig
from unitjax.models.transformer_config import TextModelConfig as ModelConfig
from unitjax.options import options
from unitjax.training.config import OptimizerConfig, TrainConfig


@options
class Config:
    task: ClassVar[str] = "translation"

    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    loss: LossConfig = dataclasses.field(default_factory=LossConfig)
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)
