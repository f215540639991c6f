"""A small text-to-unit model that learns generated alignments in under a minute on two cores.

python -m unitjax.train --config=configs/text_to_unit.py
"""

from unitjax.tasks.text_to_unit import Config, DataConfig, ModelConfig, OptimizerConfig, TrainConfig


def get_config() -> Config:
    return Config(
        data=DataConfig(max_tokens=1024, num_batch_buckets=2),
        model=ModelConfig(
            encoder_layers=1,
            decoder_layers=2,
            encoder_embed_dim=64,
            fft_hidden_dim=128,
            fft_kernel_size=3,
            var_pred_hidden_dim=64,
            dropout=0.1,
            var_pred_dropout=0.1,
        ),
        optimizer=OptimizerConfig(lr=3e-3, warmup_updates=50),
        train=TrainConfig(max_update=300),
    )
