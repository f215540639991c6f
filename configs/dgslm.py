"""A small dialogue model that takes turns. It trains in about a minute, on simulated conversations (not speech).

python -m unitjax.train --config=configs/dgslm.py
python -m unitjax.train --config=configs/dgslm.py --config.data.path=DIR --workdir=runs/mine

It is dGSLM with durations as a distribution, a head that predicts turns, and a newer block and optimizer.
"""

from unitjax.tasks.dialogue import Config, DataConfig, LossConfig, ModelConfig, OptimizerConfig, TrainConfig


def get_config() -> Config:
    return Config(
        data=DataConfig(tokens_per_sample=256, max_tokens=2048),
        model=ModelConfig(
            decoder_layers=3,
            decoder_cross_layers=2,
            decoder_embed_dim=128,
            decoder_ffn_embed_dim=352,
            decoder_attention_heads=4,
            share_decoder_input_output_embed=True,
            dropout=0.0,
            rotary_positions=True,
            qk_norm=True,
            gated_feed_forward=True,
            activation_fn="swish",
            embedded_runs=4,
        ),
        loss=LossConfig(duration_distribution=True, turn_loss_weight=0.5),
        optimizer=OptimizerConfig(
            algorithm="muon", lr=8e-3, weight_decay=0.02, lr_scheduler="polynomial_decay", warmup_updates=40
        ),
        train=TrainConfig(max_update=200, save_interval_updates=100),
    )
