"""SpeechLM's `fasttext2unit_s` and its recipe.

python -m unitjax.train --config=configs/text_to_unit_s.py --config.data.path=DIR
"""

from unitjax.tasks.text_to_unit import Config, DataConfig, LossConfig, ModelConfig, OptimizerConfig, TrainConfig


def get_config() -> Config:
    return Config(
        data=DataConfig(max_tokens=20_000, num_batch_buckets=12),
        model=ModelConfig(dropout=0.1, attention_dropout=0.1, max_target_positions=2048),
        loss=LossConfig(label_smoothing=0.1),
        optimizer=OptimizerConfig(
            lr_scheduler="tri_stage", warmup_updates=3000, warmup_init_lr=5e-6, adam_betas=(0.9, 0.999), clip_norm=5.0
        ),
        train=TrainConfig(max_update=10_000, update_freq=4),
    )
