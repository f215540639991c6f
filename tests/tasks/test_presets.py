"""Each preset against its published recipe. Where a recipe's command is silent, the value is fairseq's default."""

import dataclasses

import pytest

import unitjax
from unitjax.core.options import flatten


def sides(**sizes):
    return {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}


def rates(rate):
    return dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), rate)


ADAM = {"adam_betas": (0.9, 0.999), "adam_eps": 1e-8, "weight_decay": 0, "clip_norm": 0, "seed": 1}
FAIRSEQ = ADAM | {"lr_scheduler": "inverse_sqrt", "warmup_init_lr": 0, "activation_fn": "relu", "label_smoothing": 0.1}
TEXT = (
    FAIRSEQ | rates(0) | sides(layers=6, normalize_before=False) | {"adam_betas": (0.9, 0.98), "warmup_updates": 4000}
)
SPEECH = FAIRSEQ | sides(normalize_before=True) | {"encoder_layers": 12, "decoder_layers": 6, "clip_norm": 10}
SPEECH |= {"conv_channels": 1024, "conv_kernel_sizes": (5, 5), "max_source_positions": 6000}
SPEECH |= {"share_decoder_input_output_embed": True, "warmup_updates": 10_000}
LIBRISPEECH = SPEECH | {"tokens": 8 * 40_000, "max_update": 300_000, "max_target_positions": 1024}
SPEECHLM = ADAM | {"tokens": 4 * 20_000, "max_update": 10_000, "label_smoothing": 0.1, "dur_loss_weight": 1}
SPEECHLM |= {"lr": 5e-4, "warmup_updates": 3000, "warmup_init_lr": 5e-6, "clip_norm": 5, "max_target_positions": 2048}
SPEECHLM |= {"lr_scheduler": "tri_stage"}
SPEECHLM |= {"dropout": 0.1, "attention_dropout": 0.1, "var_pred_dropout": 0.5, "fft_kernel_size": 9}
SPEECHLM |= {"encoder_embed_dim": 256, "fft_hidden_dim": 1024, "var_pred_hidden_dim": 256, **sides(attention_heads=2)}

RECIPES = {
    "translation_iwslt": [
        TEXT,
        sides(embed_dim=512, ffn_embed_dim=1024, attention_heads=4),
        {"share_decoder_input_output_embed": True, "share_all_embeddings": False, "dropout": 0.3},
        {"lr": 5e-4, "weight_decay": 1e-4, "tokens": 4096},
    ],
    "translation_base": [
        TEXT,
        sides(embed_dim=512, ffn_embed_dim=2048, attention_heads=8),
        {"share_all_embeddings": True, "dropout": 0.1, "tokens": 25_000, "max_update": 100_000},
        {"lr": pytest.approx((512 * 4000) ** -0.5, rel=0.01), "adam_eps": 1e-9},
    ],
    "translation_big": [
        TEXT,
        sides(embed_dim=1024, ffn_embed_dim=4096, attention_heads=16),
        {"share_all_embeddings": True, "dropout": 0.3, "lr": 5e-4, "warmup_init_lr": 1e-7, "tokens": 8 * 3584},
    ],
    "speech_to_text_s": [
        LIBRISPEECH,
        sides(embed_dim=256, ffn_embed_dim=2048, attention_heads=4),
        rates(0.1),
        {"lr": 2e-3},
    ],
    "speech_to_text_m": [
        LIBRISPEECH,
        sides(embed_dim=512, ffn_embed_dim=2048, attention_heads=8),
        rates(0.15),
        {"lr": 1e-3},
    ],
    "speech_to_text_l": [
        LIBRISPEECH,
        sides(embed_dim=1024, ffn_embed_dim=4096, attention_heads=16),
        rates(0.2),
        {"lr": 5e-4},
    ],
    "speech_to_unit_fisher": [
        SPEECH,
        sides(embed_dim=256, ffn_embed_dim=2048),
        rates(0.1),
        {"encoder_attention_heads": 4, "decoder_attention_heads": 8, "max_target_positions": 3000},
        {"lr": 5e-4, "warmup_init_lr": 1e-7, "adam_betas": (0.9, 0.98), "label_smoothing": 0.2},
        {"tokens": 4 * 20_000, "max_update": 400_000},
    ],
    "text_to_unit_s": [SPEECHLM, sides(layers=4)],
    "text_to_unit_m": [SPEECHLM, sides(layers=6)],
    "text_to_unit_l": [
        SPEECHLM,
        sides(layers=6, attention_heads=6),
        {"encoder_embed_dim": 384, "fft_hidden_dim": 1536},
    ],
    "g2p_conformer": [
        {"encoder_layers": 16, "encoder_embed_dim": 176, "encoder_ffn_embed_dim": 4 * 176},
        {"encoder_attention_heads": 4, "depthwise_conv_kernel_size": 31, "dropout": 0.1, "attention_dropout": 0.1},
    ],
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_preset_has_the_options_of_its_recipe(name):
    ours = {key.partition(".")[2]: x for key, x in flatten(dataclasses.asdict(unitjax.load_config(name))).items()}
    ours["tokens"] = ours["max_tokens"] * ours["update_freq"]
    expected = {key: value for part in RECIPES[name] for key, value in part.items()}
    assert {key: ours[key] for key in expected} == expected
