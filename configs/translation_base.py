"""The base transformer of "Attention Is All You Need" (fairseq's `transformer`), with the paper's recipe.

python -m unitjax.train --config=configs/translation_base.py --config.data.path=DIR
"""

from unitjax.tasks.translation import Config, DataConfig, ModelConfig, OptimizerConfig, TrainConfig


def get_config() -> Config:
    return Config(
        data=DataConfig(max_tokens=3125, num_batch_buckets=12),
        model=ModelConfig(encoder_normalize_before=False, decoder_normalize_before=False, share_all_embeddings=True),
        optimizer=OptimizerConfig(lr=7e-4, warmup_init_lr=0.0, adam_eps=1e-9, clip_norm=0.0),
        train=TrainConfig(max_update=100_000, update_freq=8, keep_interval_updates=5),
    )
