"""The base transformer of "Attention Is All You Need" (fairseq's `transformer`), with its recipe.

python -m unitjax.train --config=configs/translation_base.py --config.data.path=DIR
"""

from unitjax.tasks.translation import Config, DataConfig, ModelConfig, OptimizerConfig, TrainConfig


def get_config() -> Config:
    return Config(
        data=DataConfig(num_batch_buckets=12),
        model=ModelConfig(encoder_normalize_before=False, decoder_normalize_before=False),
        optimizer=OptimizerConfig(lr=7e-4, clip_norm=0.0),
        train=TrainConfig(max_update=100_000, update_freq=8, keep_interval_updates=5),
    )
