"""fairseq's `transformer`, `s2t_transformer` and `s2ut_transformer` as our settings and weights, and back."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from unitjax.core.errors import UserError
from unitjax.core.files import JsonObject
from unitjax.data.formats.speech_config import SpeechConfig
from unitjax.interop import links
from unitjax.interop.fairseq import FairseqCheckpoint
from unitjax.interop.fairseq_export import as_arguments
from unitjax.interop.links import Link
from unitjax.models.configs.transformer import DecoderConfig, LossConfig, Side, SpeechModelConfig, TransformerConfig
from unitjax.models.encoder_decoder import Head
from unitjax.models.layers.positions import FIRST_POSITION

SPEAKER_MIX, CTC = "encoder.spk_emb_proj", "encoder.ctc_proj"
_SUBSAMPLER = "encoder.subsample.conv_layers"
VARIANTS = (  # of fairseq's transformer, which are not implemented
    "adaptive_input",
    "adaptive_softmax_cutoff",
    "base_layers",
    "cross_self_attention",
    "merge_src_tgt_embed",
    "no_cross_attention",
    "scale_attn",
    "scale_fc",
    "scale_heads",
    "scale_resids",
)


def read_config(checkpoint: FairseqCheckpoint, model_class: type[TransformerConfig]) -> dict[str, JsonObject]:
    """The checkpoint's options, by group. Where the weights show a size, they override the recorded one."""
    settings, weights = checkpoint.settings, checkpoint.weights
    checkpoint.refuse(*VARIANTS, "no_decoder_final_norm")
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


def write_config(model: TransformerConfig, loss: LossConfig) -> JsonObject:
    """The arguments from which fairseq builds the model and its criterion."""
    width = model.decoder_embed_dim
    criterion = f"label_smoothed_cross_entropy{'_with_ctc' if getattr(loss, 'ctc_weight', 0) else ''}"
    fixed = {"decoder_input_dim": width, "decoder_output_dim": width, "criterion": criterion}
    return as_arguments(model) | as_arguments(loss) | fixed


def table(model: TransformerConfig, heads: Sequence[Head] = (), *, speaker_vectors: bool = False) -> list[Link]:
    """The links between our parameters and fairseq's weights."""
    shared = getattr(model, "share_all_embeddings", False)
    found = _decoder(model, "decoder", "decoder", ("encoder.embed_tokens.weight",) * shared)
    if isinstance(model, SpeechModelConfig):
        found += _stack(model, "encoder", "encoder", "encoder", tokens=False)
        for index, kernel in enumerate(model.conv_kernel_sizes):
            found += links.convolution(f"encoder.subsampler.{index}", f"{_SUBSAMPLER}.{index}", kernel)
    else:
        found += _stack(model, "encoder", "encoder", "encoder")
        found += [] if shared else [Link("encoder.embedding", ["encoder.embed_tokens.weight"])]
    if speaker_vectors:
        found += links.linear("encoder.speaker.mix", SPEAKER_MIX)
    for index, head in enumerate(heads):
        ours, theirs = f"auxiliary.{index}", f"{head.name}_decoder"
        if head.decoder:
            found += _decoder(head.decoder, ours, theirs)
        else:
            found += links.linear(ours, CTC if head.layer is None else f"{theirs}.proj")
    return found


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


def _stack(config: DecoderConfig, side: Side, ours: str, theirs: str, *, tokens: bool = True) -> list[Link]:
    found, layers = [], "layers" if tokens else "transformer_layers"
    if getattr(config, f"{side}_learned_pos", False):
        found.append(links.positions(f"{ours}.positions", f"{theirs}.embed_positions.weight"))
    if tokens and config.layernorm_embedding:
        found += links.norm(f"{ours}.embedding_norm", f"{theirs}.layernorm_embedding")
    if getattr(config, f"{side}_normalize_before"):
        found += links.norm(f"{ours}.final_norm", f"{theirs}.layer_norm")
    for index in range(getattr(config, f"{side}_layers")):
        cross = "encoder_attn" if side == "decoder" else None
        found += links.layer(f"{ours}.layers.{index}", f"{theirs}.{layers}.{index}", cross)
    return found


def _decoder(config: DecoderConfig, ours: str, theirs: str, also_tied: tuple[str, ...] = ()) -> list[Link]:
    embedding, output = (
        Link(f"{ours}.embedding", [f"{theirs}.embed_tokens.weight"]),
        f"{theirs}.output_projection.weight",
    )
    if config.share_decoder_input_output_embed or also_tied:
        found = [embedding._replace(copies=(output, *also_tied))]
    else:
        found = [embedding, Link(f"{ours}.output_table", [output])]
    if getattr(config, "n_frames_per_step", 1) > 1:
        found.append(Link(f"{ours}.join.weight", [f"{theirs}.embed_tokens.project_in_dim.weight"]))
        found.append(Link(f"{ours}.fork.weight", [f"{theirs}.out_proj_n_frames.weight"]))
    return found + _stack(config, "decoder", ours, theirs)
