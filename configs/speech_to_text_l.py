"""fairseq's `s2t_transformer_l` and its LibriSpeech recipe.

python -m unitjax.train --config=configs/speech_to_text_l.py --config.data.path=DIR
"""

import unitjax
from unitjax.tasks.speech_to_text import Config


def get_config() -> Config:
    sizes = {"embed_dim": 1024, "ffn_embed_dim": 4096, "attention_heads": 16}
    model = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    rates = dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), 0.2)
    return unitjax.load_config("speech_to_text_s", {"model": model | rates, "optimizer.lr": 5e-4})
