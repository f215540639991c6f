"""A small transformer that learns a generated language pair in under a minute on two cores.

python -m unitjax.train --config=configs/translation.py
"""

from unitjax.tasks.translation import Config, DataConfig, ModelConfig, OptimizerConfig, TrainConfig


def get_config() -> Config:
    return Config(
        data=DataConfig(max_tokens=512, num_batch_buckets=2),
        model=ModelConfig.sized(layers=2, width=64, hidden=256, heads=4, dropout=0.0),
        optimizer=OptimizerConfig(lr=3e-3, warmup_updates=100),
        train=TrainConfig(max_update=800, log_interval=100),
    )
