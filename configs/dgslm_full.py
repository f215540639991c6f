"""The model of configs/dgslm.py at the published size, for one GPU. Its optimizer's settings have not been tuned.

python -m unitjax.train --config=configs/dgslm_full.py --config.data.path=DIR

An update is 24 blocks of a minute, and the run makes about ten passes over 2,000 hours.
"""

import unitjax
from unitjax.tasks.dialogue import Config


def get_config() -> Config:
    return unitjax.load_config(
        "dgslm",
        {
            "data.tokens_per_sample": 3072,
            "data.max_tokens": 6 * 3072,
            "model.decoder_layers": 6,
            "model.decoder_cross_layers": 4,
            "model.decoder_embed_dim": 512,
            "model.decoder_ffn_embed_dim": 1408,
            "model.decoder_attention_heads": 8,
            "model.dropout": 0.1,
            "optimizer.lr": 1e-3,
            "optimizer.warmup_updates": 1000,
            "optimizer.weight_decay": 0.05,
            "train.update_freq": 4,
            "train.max_update": 50_000,
            "train.save_interval_updates": 2000,
        },
    )
