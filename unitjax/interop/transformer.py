"""fairseq's `transformer`, `s2t_transformer` and `s2ut_transformer` as our settings and weights."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from unitjax.core.errors import UserError
from unitjax.core.files import JsonObject
from unitjax.data.formats.speech_config import SpeechConfig
from unitjax.interop.fairseq import FairseqCheckpoint
from unitjax.interop.weights import NumpyParams
from unitjax.models.configs.transformer import TransformerConfig
from unitjax.models.encoder_decoder import Head
from unitjax.models.layers.positions import FIRST_POSITION

_SUBSAMPLER = "encoder.subsample.conv_layers"
_UNSUPPORTED = (
    "adaptive_input",
    "adaptive_softmax_cutoff",
    "base_layers",
    "cross_self_attention",
    "merge_src_tgt_embed",
    "no_cross_attention",
    "no_decoder_final_norm",
    "scale_attn",
    "scale_fc",
    "scale_heads",
    "scale_resids",
)


def read_config(checkpoint: FairseqCheckpoint, model_class: type[TransformerConfig]) -> dict[str, JsonObject]:
    """The checkpoint's options, by group. Where the weights show a size, they override the recorded one."""
    settings, weights = checkpoint.settings, checkpoint.weights
    for name in _UNSUPPORTED:
        if settings.get(name):
            raise UserError(f"{checkpoint.path} was trained with {name}, which is not supported.")
    if settings.get("conv_version", "s2t_transformer") != "s2t_transformer":
        raise UserError(f"{checkpoint.path} has the subsampler {settings['conv_version']}, which is not supported.")
    checkpoint.require("encoder_attention_heads", "decoder_attention_heads")
    model = {"max_source_positions": 1024, **settings}
    model["activation_dropout"] = settings.get("activation_dropout") or settings.get("relu_dropout", 0.0)
    for side, limit in (("encoder", "max_source_positions"), ("decoder", "max_target_positions")):
        layers, positions = _layers(checkpoint, side), f"{side}.embed_positions.weight"
        first = f"{layers[0] if layers else side}.fc1.weight"
        model[f"{side}_layers"], model[f"{side}_learned_pos"] = len(layers), positions in weights
        model[f"{side}_ffn_embed_dim"], model[f"{side}_embed_dim"] = (checkpoint.shape(first, axis) for axis in (0, 1))
        model[f"{side}_normalize_before"] = f"{side}.layer_norm.weight" in weights
        if settings.get(f"{side}_normalize_before") and not model[f"{side}_normalize_before"]:
            raise UserError(f"{checkpoint.path} has {side}_normalize_before but no final norm, which is not supported.")
        if positions in weights:
            model[limit] = checkpoint.shape(positions, 0) - FIRST_POSITION
    model["share_decoder_input_output_embed"] = _tied(checkpoint, "decoder")
    model["layernorm_embedding"] = "decoder.layernorm_embedding.weight" in weights
    model["speaker_embed_dim"] = None
    if convolutions := [weights[f"{name}.weight"].shape for name in checkpoint.numbered(_SUBSAMPLER)]:
        model["conv_channels"], model["conv_kernel_sizes"] = convolutions[0][0], [shape[-1] for shape in convolutions]
    return {
        "data": {"path": ""},  # the stored one is on its author's machine
        "model": {field.name: model[field.name] for field in dataclasses.fields(model_class) if field.name in model},
        "loss": {name: settings.get(name, 0) for name in ("label_smoothing", "ignore_prefix_size")},
    }


def read_params(checkpoint: FairseqCheckpoint, model: TransformerConfig, heads: Sequence[Head] = ()) -> NumpyParams:
    params = _stack(checkpoint, "encoder", "encoder", None) | _decoder(checkpoint, "decoder", "decoder")
    if "encoder.embed_tokens.weight" in checkpoint.weights:
        embedding = checkpoint.take("encoder.embed_tokens.weight")
        params |= {} if getattr(model, "share_all_embeddings", False) else {"encoder.embedding": embedding}
    for index, name in enumerate(checkpoint.numbered(_SUBSAMPLER)):
        params |= checkpoint.convolution(f"encoder.subsampler.{index}", name)
    if "encoder.spk_emb_proj.weight" in checkpoint.weights:
        params |= checkpoint.linear("encoder.speaker.mix", "encoder.spk_emb_proj")
    for index, head in enumerate(heads):
        ours, theirs = f"auxiliary.{index}", f"{head.name}_decoder"
        params |= _decoder(checkpoint, ours, theirs) if head.decoder else checkpoint.linear(ours, f"{theirs}.proj")
    checkpoint.check_all_taken()
    return params


def input_layout(checkpoint: FairseqCheckpoint, settings: SpeechConfig, yaml: Path) -> dict[str, int]:
    """A speech model's input_feat_per_channel and input_channels, as the checkpoint has them and not by default."""
    weight = checkpoint.weights.get(f"{_SUBSAMPLER}.0.weight")
    if weight is None or weight.ndim != 3:
        raise UserError(f"{checkpoint.path} has no convolution {_SUBSAMPLER}.0.")
    width, copies = weight.shape[1], settings.input_transformed_channels // settings.input_channels
    stated = settings.model_dump(include={"input_feat_per_channel", "input_channels"}, exclude_unset=True)
    bins = int(checkpoint.settings.get("input_feat_per_channel") or width // settings.input_transformed_channels or 1)
    recorded = {"input_feat_per_channel": bins, "input_channels": width // bins}
    # fairseq counts deltas among the channels or the features, and we count both before the transforms.
    counting = "input_feat_per_channel" if recorded["input_channels"] % copies else "input_channels"
    layout = recorded | {counting: recorded[counting] // copies}
    for name, value in stated.items():
        if value not in (recorded[name], layout[name]):
            raise UserError(f"{yaml} sets {name} to {value}, but {checkpoint.path} was trained with {recorded[name]}.")
    if math.prod(layout.values()) * copies != width:
        raise UserError(
            f"{checkpoint.path} reads {width} features a frame, which the transforms of {yaml} cannot give."
        )
    return layout


def _layers(checkpoint: FairseqCheckpoint, prefix: str) -> list[str]:
    return checkpoint.numbered(f"{prefix}.layers") or checkpoint.numbered(f"{prefix}.transformer_layers")


def _tied(checkpoint: FairseqCheckpoint, prefix: str) -> bool:
    weights, output = checkpoint.weights, f"{prefix}.output_projection.weight"
    return output not in weights or np.array_equal(weights[output], weights.get(f"{prefix}.embed_tokens.weight", []))


def _stack(checkpoint: FairseqCheckpoint, ours: str, theirs: str, cross: str | None) -> NumpyParams:
    params: NumpyParams = {}
    if f"{theirs}.embed_positions.weight" in checkpoint.weights:
        params[f"{ours}.positions"] = checkpoint.take(f"{theirs}.embed_positions.weight")[FIRST_POSITION:]
    for our_norm, their_norm in (("embedding_norm", "layernorm_embedding"), ("final_norm", "layer_norm")):
        if f"{theirs}.{their_norm}.weight" in checkpoint.weights:
            params |= checkpoint.norm(f"{ours}.{our_norm}", f"{theirs}.{their_norm}")
    for index, layer in enumerate(_layers(checkpoint, theirs)):
        params |= checkpoint.layer(f"{ours}.layers.{index}", layer, cross)
    return params


def _decoder(checkpoint: FairseqCheckpoint, ours: str, theirs: str) -> NumpyParams:
    names = {
        "embedding": "embed_tokens.weight",
        "output_table": "output_projection.weight",
        "join.weight": "embed_tokens.project_in_dim.weight",
        "fork.weight": "out_proj_n_frames.weight",
    }
    params = {
        f"{ours}.{our_name}": checkpoint.take(f"{theirs}.{name}")
        for our_name, name in names.items()
        if f"{theirs}.{name}" in checkpoint.weights
    }
    if _tied(checkpoint, theirs):
        params.pop(f"{ours}.output_table", None)
    return params | _stack(checkpoint, ours, theirs, "encoder_attn")
