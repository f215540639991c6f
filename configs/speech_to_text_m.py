"""fairseq's `s2t_transformer_m` and its LibriSpeech recipe.

python -m unitjax.train --config=configs/speech_to_text_m.py --config.data.path=DIR
"""

import unitjax
from unitjax.tasks.speech_to_text import Config


def get_config() -> Config:
    sizes = {"embed_dim": 512, "ffn_embed_dim": 2048, "attention_heads": 8}
    model = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    rates = dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), 0.15)
    return unitjax.load_config("speech_to_text_s", {"model": model | rates, "optimizer.lr": 1e-3})
