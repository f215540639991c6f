"""fairseq's `s2t_transformer_s` and its LibriSpeech recipe.

python -m unitjax.train --config=configs/speech_to_text_s.py --config.data.path=DIR
"""

from unitjax.tasks.speech_to_text import Config, DataConfig, ModelConfig, OptimizerConfig, TrainConfig


def get_config() -> Config:
    rates = {"attention_dropout": 0.1, "activation_dropout": 0.1}
    return Config(
        data=DataConfig(max_tokens=40_000, num_batch_buckets=12),
        model=ModelConfig.sized(
            layers=6, width=256, hidden=2048, heads=4, encoder_layers=12, share_decoder_input_output_embed=True, **rates
        ),
        optimizer=OptimizerConfig(
            lr=2e-3, warmup_updates=10_000, warmup_init_lr=0.0, adam_betas=(0.9, 0.999), clip_norm=10.0
        ),
        train=TrainConfig(max_update=300_000, update_freq=8, keep_interval_updates=10),
    )
