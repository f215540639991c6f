"""A voice for the units that encode wrote. It trains in a few minutes, and is then a vocoder.

python -m unitjax.train --config=configs/voice.py --config.data.path=DIR
"""

from unitjax.tasks.voice import Config, OptimizerConfig, TrainConfig


def get_config() -> Config:
    return Config(
        optimizer=OptimizerConfig(lr=2e-3, weight_decay=0.1, lr_scheduler="polynomial_decay", warmup_updates=100),
        train=TrainConfig(max_update=2000, save_interval_updates=500),
    )
