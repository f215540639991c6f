"""German to English on Multi30k. DIR holds train.de, train.en and so on, tokenised and in lower case.

python -m unitjax.train --config=experiments/multi30k.py --config.data.path=DIR
python -m unitjax.evaluate --checkpoint=runs/multi30k --split=test
"""

from unitjax.tasks.translation import Config, DataConfig, ModelConfig, OptimizerConfig, TrainConfig


def get_config():
    return Config(
        data=DataConfig(source_lang="de", threshold=2, max_tokens=2048),
        model=ModelConfig.sized(
            layers=3, width=256, hidden=512, heads=4, dropout=0.2, share_decoder_input_output_embed=True
        ),
        optimizer=OptimizerConfig(lr=2e-3, lr_scheduler="polynomial_decay", warmup_updates=300, weight_decay=0.01),
        train=TrainConfig(max_update=3000, log_interval=100, save_interval_updates=1500),
    )
