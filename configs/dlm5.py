"""DLM-5 of the dGSLM paper's ablation: cross-attention, edge units and delayed durations, as in dgslm_base.

python -m unitjax.train --config=configs/dlm5.py --config.data.path=DIR
"""

import unitjax
from unitjax.tasks.dialogue import Config


def get_config() -> Config:
    return unitjax.load_config("dgslm_base")
