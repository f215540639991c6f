"""fairseq's `speech_dlm` checkpoints as our settings, weights and dictionaries.

Task and criterion names are ignored, since they have changed over time. The weights settle every size.
"""

import logging
import re
from pathlib import Path

import numpy as np

from unitjax.core.errors import UserError
from unitjax.core.files import JsonObject
from unitjax.data.corpus import dictionary_channels, dictionary_path
from unitjax.data.formats.dictionary import Dictionary
from unitjax.interop.fairseq import FairseqCheckpoint
from unitjax.interop.weights import NumpyParams
from unitjax.models.layers.positions import FIRST_POSITION

log = logging.getLogger(__name__)

_EMBEDDING, _POSITIONS = "decoder.embed_tokens.weight", "decoder.embed_positions.weight"
_CROSS = "cross_channel_attn"
_UNCHANGED = {
    "data": ("sample_break_mode", "tokens_per_sample", "add_bos_token", "shorten_method"),
    "model": (
        "decoder_attention_heads",
        "activation_fn",
        "dropout",
        "attention_dropout",
        "no_token_positional_embeddings",
        "no_scale_embedding",
        "max_target_positions",
    ),
    "loss": ("next_unit_prediction", "edge_unit_prediction", "delayed_duration_target"),
}


def read_config(checkpoint: FairseqCheckpoint) -> dict[str, JsonObject]:
    checkpoint.require("decoder_attention_heads")
    settings = checkpoint.settings
    config = {
        group: {name: settings[name] for name in names if name in settings} for group, names in _UNCHANGED.items()
    }
    data, model, loss = config["data"], config["model"], config["loss"]
    model |= _architecture(checkpoint)
    model["activation_dropout"] = settings.get("activation_dropout") or settings.get("relu_dropout", 0.0)
    if not model["decoder_learned_pos"] and model.get("max_target_positions") == data.get("tokens_per_sample"):
        model["max_target_positions"] = None  # fairseq's default, which forgets to count the BOS

    def listed(name: str) -> list[str] | None:
        return [part.strip() for part in str(settings[name]).split(",")] if settings.get(name) else None

    def positive(name: str) -> float | None:
        return settings[name] if isinstance(settings.get(name), int | float) and settings[name] > 0 else None

    data["channels"], data["shorten_data_split_list"] = (listed("channels"), listed("shorten_data_split_list") or ())
    data["path"] = ""  # the stored one is on its author's machine
    data["output_dictionary_size"] = positive("output_dictionary_size")
    loss["channel_weights"] = listed("channel_weights")
    loss["duration_prediction"] = bool(_heads(checkpoint, "output_duration_prediction"))
    several_heads = len(_heads(checkpoint, "output_projection")) > 1
    loss["main_and_cross_weights"] = listed("main_and_cross_weights") or (1, float(several_heads))
    if "max_target_durations" in settings:
        loss["max_target_durations"] = positive("max_target_durations")
    if "shift_duration_target" in settings:
        loss.setdefault("delayed_duration_target", settings["shift_duration_target"])
    for name in ("general_unit_loss_weight", "edge_unit_loss_weight", "duration_loss_weight"):
        loss[name] = positive(name) or 1.0
    return config


def _architecture(checkpoint: FairseqCheckpoint) -> JsonObject:
    weights, shape = checkpoint.weights, checkpoint.shape

    def count(suffix: str) -> int:
        return sum(name.endswith(suffix) for name in weights)

    width, inputs = shape("decoder.layers.0.fc1.weight", 1), shape(_EMBEDDING, 1)
    outputs = shape("decoder.project_out_dim.weight", 0) if "decoder.project_out_dim.weight" in weights else width
    heads = _heads(checkpoint, "output_projection")
    tied = not heads or np.array_equal(weights[f"{heads[0]}.weight"], weights[_EMBEDDING])
    model = {
        "decoder_layers": count(".fc1.weight"),
        "decoder_cross_layers": count(f".{_CROSS}.q_proj.weight"),
        "decoder_embed_dim": width,
        "decoder_ffn_embed_dim": shape("decoder.layers.0.fc1.weight", 0),
        "decoder_input_dim": None if inputs == width else inputs,
        "decoder_output_dim": None if outputs == width else outputs,
        "share_decoder_input_output_embed": tied,
        "decoder_learned_pos": _POSITIONS in weights,
        "layernorm_embedding": "decoder.layernorm_embedding.weight" in weights,
        "no_decoder_final_norm": "decoder.layer_norm.weight" not in weights,
    }
    if _POSITIONS in weights:
        model["max_target_positions"] = shape(_POSITIONS, 0) - FIRST_POSITION
    return model


def _heads(checkpoint: FairseqCheckpoint, kind: str) -> list[str]:
    matches = (re.fullmatch(rf"(decoder\.{kind}(\.\d+)?)\.weight", name) for name in checkpoint.weights)
    return sorted((match[1] for match in matches if match), key=lambda name: (len(name), name))


def read_params(checkpoint: FairseqCheckpoint, *, tied: bool) -> NumpyParams:
    weights, take = checkpoint.weights, checkpoint.take
    params = {"embedding": take(_EMBEDDING)}
    if _POSITIONS in weights:
        params["positions"] = take(_POSITIONS)[FIRST_POSITION:]
    for name in ("project_in", "project_out"):
        if f"decoder.{name}_dim.weight" in weights:
            params[f"{name}.weight"] = take(f"decoder.{name}_dim.weight")
    for ours, theirs in (("embedding_norm", "decoder.layernorm_embedding"), ("final_norm", "decoder.layer_norm")):
        if f"{theirs}.weight" in weights:
            params |= checkpoint.norm(ours, theirs)
    for index in range(sum(name.endswith(".fc1.weight") for name in weights)):
        layer = f"decoder.layers.{index}"
        params |= checkpoint.layer(
            f"layers.{index}", layer, _CROSS if f"{layer}.{_CROSS}.q_proj.weight" in weights else None
        )
    tables = [take(f"{head}.weight") for head in _heads(checkpoint, "output_projection")]
    if untied := tables[1:] if tied else tables:
        params["unit_heads"] = np.concatenate(untied)
    if heads := _heads(checkpoint, "output_duration_prediction"):
        params["duration_heads.kernel"] = take(*(f"{head}.weight" for head in heads)).T
        params["duration_heads.bias"] = take(*(f"{head}.bias" for head in heads))
    checkpoint.check_all_taken()
    return params


def read_dictionaries(
    checkpoint: FairseqCheckpoint, channels: list[str] | None, data: Path | None
) -> dict[str, Dictionary]:
    """Each channel's dictionary. Those beside the checkpoint come first, as the data's may be in another order."""
    folders = checkpoint.folders(data)
    for folder in folders:
        paths = {
            channel: dictionary_path(folder, channel) for channel in sorted(channels or dictionary_channels(folder))
        }
        if paths and all(path.is_file() for path in paths.values()):
            break
    else:
        wanted = ", ".join(f"dict.{channel}.txt" for channel in channels or ["CHANNEL"])
        raise UserError(
            f"{checkpoint.path} needs the dictionaries it was trained with ({wanted}), which are not in "
            f"{' or '.join(map(str, folders))}. Put them beside it, or name their folder with --data."
        )
    log.info("Using %s", ", ".join(map(str, paths.values())))
    return {channel: checkpoint.check_size(Dictionary.load(path), path, _EMBEDDING) for channel, path in paths.items()}
