"""The published dGSLM (DLM-5) at a small size, to compare with fairseq or with configs/dgslm.py.

python -m unitjax.train --config=configs/dgslm_small.py --config.data.path=DIR
"""

from unitjax.tasks.dialogue import Config, DataConfig, ModelConfig, OptimizerConfig, TrainConfig


def get_config() -> Config:
    return Config(
        data=DataConfig(tokens_per_sample=256, max_tokens=2048),
        model=ModelConfig(
            decoder_layers=3,
            decoder_cross_layers=2,
            decoder_embed_dim=128,
            decoder_ffn_embed_dim=512,
            decoder_attention_heads=4,
            share_decoder_input_output_embed=True,
            dropout=0.0,
        ),
        optimizer=OptimizerConfig(lr=3e-3, warmup_updates=100),
        train=TrainConfig(max_update=300, save_interval_updates=100),
    )
