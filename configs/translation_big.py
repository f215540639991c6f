"""The big transformer of "Attention Is All You Need" (fairseq's `transformer_vaswani_wmt_en_de_big`).

python -m unitjax.train --config=configs/translation_big.py --config.data.path=DIR
"""

import unitjax
from unitjax.tasks.translation import Config


def get_config() -> Config:
    sizes = {"embed_dim": 1024, "ffn_embed_dim": 4096, "attention_heads": 16}
    model = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    changes = {"model": model | {"dropout": 0.3}, "optimizer.lr": 5e-4, "train.max_update": 300_000}
    return unitjax.load_config("translation_base", changes)
