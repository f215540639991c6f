"""The sizes of NeMo's G2P-Conformer, for sentences or large lexicons. The training settings are our own.

python -m unitjax.train --config=configs/g2p_conformer.py --config.data.path=DIR
"""

from unitjax.tasks.g2p import Config, ModelConfig, OptimizerConfig, TrainConfig


def get_config() -> Config:
    return Config(
        model=ModelConfig(
            encoder_layers=16,
            encoder_embed_dim=176,
            encoder_ffn_embed_dim=704,
            depthwise_conv_kernel_size=31,
            attention_dropout=0.1,
        ),
        optimizer=OptimizerConfig(lr=1e-3, warmup_updates=10_000),
        train=TrainConfig(max_update=100_000),
    )
