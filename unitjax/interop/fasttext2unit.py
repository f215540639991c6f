"""SpeechLM's `fasttext2unit` checkpoints as our settings and weights."""

import dataclasses

from unitjax.core.errors import UserError
from unitjax.core.files import JsonObject
from unitjax.interop import links
from unitjax.interop.fairseq import FairseqCheckpoint
from unitjax.interop.weights import NumpyParams
from unitjax.models.configs.fastspeech import ModelConfig

EMBEDDING, OUTPUT = "encoder.embed_tokens.weight", "encoder.out_proj.weight"
SPEAKER_TABLE, SPEAKER_MIX = "encoder.embed_speaker.weight", "encoder.spk_emb_proj.weight"
_ADAPTOR = "encoder.var_adaptor"


def read_config(checkpoint: FairseqCheckpoint) -> dict[str, JsonObject]:
    settings = checkpoint.settings
    if settings.get("add_postnet"):
        raise UserError(f"{checkpoint.path} has a postnet, which its loss never trained. It is not supported.")
    checkpoint.require("encoder_attention_heads", "decoder_attention_heads")
    model = {field.name: settings[field.name] for field in dataclasses.fields(ModelConfig) if field.name in settings}
    model["use_energy"] = settings.get("use_energe", False)
    # The original applies each limit to the other side.
    model["max_source_positions"] = settings.get("max_target_positions", ModelConfig.max_source_positions)
    model["max_target_positions"] = settings.get("max_source_positions", ModelConfig.max_target_positions)
    loss: JsonObject = {name: settings[name] for name in ("label_smoothing", "dur_loss_weight") if name in settings}
    return {"data": {"path": ""}, "model": model, "loss": loss}


def contour_ranges(checkpoint: FairseqCheckpoint, model: ModelConfig) -> dict[str, float]:
    """The ranges of pitch and energy that the model's bins were trained with, under their names in the YAML file."""
    names = (f"{contour}_{end}" for contour in model.contours for end in ("min", "max"))
    return {name: checkpoint.settings[name] for name in names if name in checkpoint.settings}


def read_params(checkpoint: FairseqCheckpoint, model: ModelConfig) -> NumpyParams:
    take = checkpoint.take
    params = {"embedding": take(EMBEDDING)} | checkpoint.linear("output", "encoder.out_proj")
    for side, scale in (("encoder", "pos_emb_alpha"), ("decoder", "dec_pos_emb_alpha")):
        params[f"{side}.position_scale"] = take(f"encoder.{scale}")
        for index, theirs in enumerate(checkpoint.numbered(f"encoder.{side}_fft_layers")):
            ours = f"{side}.layers.{index}"
            params |= checkpoint.read(links.self_attention(ours, f"{theirs}.self_attn"))
            params |= checkpoint.norm(f"{ours}.self_norm", f"{theirs}.layer_norm")
            params |= checkpoint.convolution(f"{ours}.feed_forward.expand", f"{theirs}.ffn.ffn.0")
            params |= checkpoint.convolution(f"{ours}.feed_forward.contract", f"{theirs}.ffn.ffn.2")
            params |= checkpoint.norm(f"{ours}.feed_forward_norm", f"{theirs}.ffn.layer_norm")
    for name in ("duration", *model.contours):
        ours, theirs = name if name == "duration" else f"contours.{name}", f"{_ADAPTOR}.{name}_predictor"
        params |= checkpoint.predictor(ours, theirs)
        if name != "duration":
            params[f"{ours}.embedding"] = take(f"{_ADAPTOR}.embed_{name}.weight")
    if SPEAKER_MIX in checkpoint.weights:
        params |= checkpoint.linear("speaker.mix", "encoder.spk_emb_proj")
    if SPEAKER_TABLE in checkpoint.weights:
        params["speaker.vectors"] = take(SPEAKER_TABLE)
    checkpoint.discard(f"{_ADAPTOR}.")  # the original builds predictors that it does not use
    checkpoint.check_all_taken()
    return params
