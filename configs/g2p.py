"""A small Conformer that learns to pronounce a generated lexicon in under a minute on two cores.

python -m unitjax.train --config=configs/g2p.py
"""

from unitjax.tasks.g2p import Config, DataConfig, ModelConfig, OptimizerConfig, TrainConfig


def get_config() -> Config:
    return Config(
        data=DataConfig(max_tokens=512, num_batch_buckets=2),
        model=ModelConfig(encoder_layers=2, encoder_embed_dim=64, encoder_ffn_embed_dim=128),
        optimizer=OptimizerConfig(lr=3e-3, warmup_updates=50),
        train=TrainConfig(max_update=300),
    )
