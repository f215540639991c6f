"""fairseq's `transformer_iwslt_de_en` and its recipe, for a few hundred thousand pairs.

python -m unitjax.train --config=configs/translation_iwslt.py --config.data.path=DIR
"""

import unitjax
from unitjax.tasks.translation import Config


def get_config() -> Config:
    sizes = {"ffn_embed_dim": 1024, "attention_heads": 4}
    model = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    changes = {
        "model": model | {"dropout": 0.3, "share_decoder_input_output_embed": True},
        "optimizer": {"lr": 5e-4, "weight_decay": 1e-4},
        "train": {"max_update": 50_000, "update_freq": 1},
    }
    return unitjax.load_config("translation_base", changes)
