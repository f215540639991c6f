"""fairseq's `transformer_vaswani_wmt_en_de_big` and its WMT'16 recipe for 8 GPUs, for 300,000 updates.

python -m unitjax.train --config=configs/translation_big.py --config.data.path=DIR
"""

import unitjax
from unitjax.tasks.translation import Config


def get_config() -> Config:
    sizes = {"embed_dim": 1024, "ffn_embed_dim": 4096, "attention_heads": 16}
    model = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    changes = {
        "data.max_tokens": 3584,
        "model": model | {"dropout": 0.3},
        "optimizer": {"lr": 5e-4, "warmup_init_lr": 1e-7, "adam_eps": 1e-8},
        "train": {"max_update": 300_000, "keep_interval_updates": 10},
    }
    return unitjax.load_config("translation_base", changes)
