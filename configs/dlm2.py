"""DLM-2 of the dGSLM paper's ablation: cross-attention, and every frame's unit.

python -m unitjax.train --config=configs/dlm2.py --config.data.path=DIR
"""

import unitjax
from unitjax.tasks.dialogue import Config


def get_config() -> Config:
    return unitjax.load_config("dlm3", {"loss.next_unit_prediction": True, "loss.edge_unit_prediction": False})
