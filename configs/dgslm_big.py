"""fairseq's large dGSLM architecture (`speech_dlm_big`), 202 M parameters, under the published recipe.

python -m unitjax.train --config=configs/dgslm_big.py --config.data.path=DIR
"""

import unitjax
from unitjax.tasks.dialogue import Config


def get_config() -> Config:
    model = {
        "decoder_layers": 12,
        "decoder_cross_layers": 12,
        "decoder_embed_dim": 1024,
        "decoder_ffn_embed_dim": 4096,
        "decoder_attention_heads": 16,
        "checkpoint_activations": True,
    }
    return unitjax.load_config("dgslm_base", {"model": model})
