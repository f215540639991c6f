"""DLM-3 of the dGSLM paper's ablation: cross-attention, and units only where they change.

python -m unitjax.train --config=configs/dlm3.py --config.data.path=DIR
"""

import unitjax
from unitjax.tasks.dialogue import Config


def get_config() -> Config:
    return unitjax.load_config("dlm4", {"loss.duration_prediction": False})
