"""DLM-4 of the dGSLM paper's ablation: cross-attention, edge units, and durations without the delay.

python -m unitjax.train --config=configs/dlm4.py --config.data.path=DIR
"""

import unitjax
from unitjax.tasks.dialogue import Config


def get_config() -> Config:
    return unitjax.load_config("dlm5", {"loss.delayed_duration_target": False})
