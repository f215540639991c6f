"""GSLM's unit language model, fairseq's `transformer_lm_big`, and its recipe: a dialogue model of one channel.

python -m unitjax.train --config=configs/gslm.py --config.data.path=DIR
"""

from unitjax.tasks.dialogue import Config, DataConfig, LossConfig, ModelConfig, OptimizerConfig, TrainConfig


def get_config() -> Config:
    return Config(
        data=DataConfig(tokens_per_sample=3072, sample_break_mode="eos", skip_invalid_size_inputs_valid_test=True),
        model=ModelConfig(
            decoder_layers=12,
            decoder_cross_layers=0,
            decoder_embed_dim=1024,
            decoder_ffn_embed_dim=4096,
            decoder_attention_heads=16,
            share_decoder_input_output_embed=True,
            attention_dropout=0.1,
        ),
        loss=LossConfig(next_unit_prediction=True, edge_unit_prediction=False, duration_prediction=False),
        optimizer=OptimizerConfig(warmup_updates=4000),
        train=TrainConfig(max_update=500_000, update_freq=8 * 16, seed=100_501),
    )
