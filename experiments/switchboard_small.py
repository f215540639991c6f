"""A small dGSLM for real dialogue, to compare with fairseq. docs/results.md has the result.

python -m unitjax.train --config=experiments/switchboard_small.py --config.data.path=DIR
"""

import unitjax


def get_config():
    return unitjax.load_config(
        "dgslm_small", {"data.max_tokens": 4096, "train.max_update": 800, "train.save_interval_updates": 800}
    )
