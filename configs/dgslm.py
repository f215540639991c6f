"""A small dGSLM that trains in about a minute on two cores, on simulated conversations (not speech).

python -m unitjax.train --config=configs/dgslm.py
python -m unitjax.train --config=configs/dgslm.py --config.data.path=DIR --workdir=runs/mine
"""

from unitjax.tasks.dialogue import Config, DataConfig, LossConfig, ModelConfig, OptimizerConfig, TrainConfig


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
            rotary_positions=True,
            qk_norm=True,
        ),
        loss=LossConfig(duration_distribution=True, turn_loss_weight=0.5),
        optimizer=OptimizerConfig(algorithm="muon", lr=3e-3, lr_scheduler="polynomial_decay", warmup_updates=100),
        train=TrainConfig(max_update=300, save_interval_updates=100),
    )
