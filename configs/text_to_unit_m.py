"""SpeechLM's `fasttext2unit_m`, under the recipe of the small model.

python -m unitjax.train --config=configs/text_to_unit_m.py --config.data.path=DIR
"""

import unitjax
from unitjax.tasks.text_to_unit import Config


def get_config() -> Config:
    return unitjax.load_config("text_to_unit_s", {"model.encoder_layers": 6, "model.decoder_layers": 6})
