"""SpeechLM's `fasttext2unit_l`, under the recipe of the small model.

python -m unitjax.train --config=configs/text_to_unit_l.py --config.data.path=DIR
"""

import unitjax
from unitjax.tasks.text_to_unit import Config


def get_config() -> Config:
    heads = {"encoder_attention_heads": 6, "decoder_attention_heads": 6}
    return unitjax.load_config("text_to_unit_m", {"model": {"encoder_embed_dim": 384, "fft_hidden_dim": 1536, **heads}})
