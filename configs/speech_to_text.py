"""A small speech transformer that learns generated features (not speech) in under a minute on two cores.

python -m unitjax.train --config=configs/speech_to_text.py
"""

from unitjax.tasks.speech_to_text import Config, DataConfig, ModelConfig, OptimizerConfig, TrainConfig


def get_config() -> Config:
    return Config(
        data=DataConfig(max_tokens=2048, num_batch_buckets=2),
        model=ModelConfig.sized(layers=2, width=64, hidden=256, heads=4, conv_channels=128, dropout=0.0),
        optimizer=OptimizerConfig(lr=3e-3, warmup_updates=100),
        train=TrainConfig(max_update=800, log_interval=100),
    )
