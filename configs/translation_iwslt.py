"""fairseq's `transformer_iwslt_de_en` and its recipe, for a few hundred thousand pairs.

python -m unitjax.train --config=configs/translation_iwslt.py --config.data.path=DIR
"""

from unitjax.tasks.translation import Config, DataConfig, ModelConfig, OptimizerConfig, TrainConfig


def get_config() -> Config:
    norms = {"encoder_normalize_before": False, "decoder_normalize_before": False}
    return Config(
        data=DataConfig(num_batch_buckets=12),
        model=ModelConfig.sized(
            layers=6, width=512, hidden=1024, heads=4, dropout=0.3, share_decoder_input_output_embed=True, **norms
        ),
        optimizer=OptimizerConfig(warmup_init_lr=0.0, weight_decay=1e-4, clip_norm=0.0),
        train=TrainConfig(max_update=50_000, keep_interval_updates=5),  # the recipe sets no end
    )
