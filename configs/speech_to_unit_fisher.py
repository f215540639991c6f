"""fairseq's `s2ut_transformer_fisher` and its recipe (arXiv 2107.05604).

python -m unitjax.train --config=configs/speech_to_unit_fisher.py --config.data.path=DIR \\
    --config.data.multitask_config_yaml=config_multitask.yaml
"""

from unitjax.tasks.speech_to_unit import Config, DataConfig, LossConfig, ModelConfig, OptimizerConfig, TrainConfig


def get_config() -> Config:
    return Config(
        data=DataConfig(num_batch_buckets=12),
        model=ModelConfig.sized(
            layers=6,
            width=256,
            hidden=2048,
            heads=4,
            encoder_layers=12,
            decoder_attention_heads=8,
            share_decoder_input_output_embed=True,
            attention_dropout=0.1,
            activation_dropout=0.1,
            max_target_positions=3000,
        ),
        loss=LossConfig(label_smoothing=0.2),
        optimizer=OptimizerConfig(warmup_updates=10_000, clip_norm=10.0),
        train=TrainConfig(max_update=400_000, update_freq=4),
    )
