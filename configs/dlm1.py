"""DLM-1 of the dGSLM paper's ablation: each channel hears only itself, and predicts every frame.

python -m unitjax.train --config=configs/dlm1.py --config.data.path=DIR
"""

import unitjax
from unitjax.tasks.dialogue import Config


def get_config() -> Config:
    return unitjax.load_config("dlm2", {"model.decoder_cross_layers": 0})
