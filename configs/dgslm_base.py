"""The published dGSLM recipe (DLM-5): 23 M parameters, and 96 blocks of 6144 frames an update.

python -m unitjax.train --config=configs/dgslm_base.py --config.data.path=DIR

A pass is three blocks, for one GPU. docs/scaling.md has the settings for more devices.
"""

from unitjax.tasks.dialogue import Config, DataConfig, ModelConfig, OptimizerConfig, TrainConfig


def get_config() -> Config:
    return Config(
        data=DataConfig(tokens_per_sample=6144, max_tokens=3 * 6144),
        model=ModelConfig(decoder_cross_layers=4, share_decoder_input_output_embed=True, attention_dropout=0.1),
        optimizer=OptimizerConfig(warmup_updates=20_000),
        train=TrainConfig(max_update=250_000, update_freq=32, keep_interval_updates=5),
    )
