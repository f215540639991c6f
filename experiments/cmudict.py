"""Grapheme to phoneme on the standard split of CMUdict 0.7b. DIR holds train.txt, dev.txt and test.txt.

python -m unitjax.train --config=experiments/cmudict.py --config.data.path=DIR
python -m unitjax.evaluate --checkpoint=runs/cmudict --split=test --beam=5
"""

from unitjax.tasks.g2p import Config, DataConfig, ModelConfig, OptimizerConfig, TrainConfig


def get_config():
    return Config(
        data=DataConfig(valid_subset="dev", max_tokens=2048, num_batch_buckets=8),
        model=ModelConfig(encoder_layers=5),
        optimizer=OptimizerConfig(lr=2e-3, lr_scheduler="polynomial_decay", warmup_updates=300, weight_decay=0.05),
        train=TrainConfig(max_update=9000, log_interval=250, save_interval_updates=1500),
    )
