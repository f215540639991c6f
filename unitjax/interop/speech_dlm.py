"""fairseq's `speech_dlm` and `transformer_lm` checkpoints as our settings, weights and dictionaries, and back.

Task and criterion names are ignored, since they have changed over time. The weights settle every size.
"""

import logging
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from unitjax.core.errors import UserError
from unitjax.core.files import JsonObject
from unitjax.data.corpus import UNNAMED_CHANNEL, dictionary_channels, dictionary_path
from unitjax.data.dialogue import DataConfig
from unitjax.data.formats.dictionary import Dictionary
from unitjax.interop import links
from unitjax.interop.fairseq import FairseqCheckpoint
from unitjax.interop.fairseq_export import FairseqExport, as_arguments
from unitjax.interop.links import Link
from unitjax.interop.transformer import VARIANTS
from unitjax.interop.weights import NumpyParams
from unitjax.models.configs.dialogue import LossConfig, ModelConfig
from unitjax.models.layers.positions import FIRST_POSITION

log = logging.getLogger(__name__)

_EMBEDDING, _POSITIONS = "decoder.embed_tokens.weight", "decoder.embed_positions.weight"
_CROSS, _LANGUAGE_MODEL = "cross_channel_attn", "transformer_lm"
_HEAD_KINDS = ("output_projection", "output_duration_prediction")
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
    checkpoint.refuse(*VARIANTS, "character_embeddings", "self_target", "past_target")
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
    if any(name.startswith(_LANGUAGE_MODEL) for name in checkpoint.architectures):
        data["channels"] = [UNNAMED_CHANNEL]
        loss |= {"next_unit_prediction": True, "edge_unit_prediction": False}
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


def read_params(checkpoint: FairseqCheckpoint, model: ModelConfig) -> NumpyParams:
    return checkpoint.read_all(_table(model, *(_heads(checkpoint, kind) for kind in _HEAD_KINDS)))


def export(
    model: ModelConfig, loss: LossConfig, data: DataConfig, dictionaries: Mapping[str, Dictionary], params: NumpyParams
) -> FairseqExport:
    """A model as a `speech_dlm` or, if it is just a language model of GSLM's one channel, as a `transformer_lm`."""
    if loss.predicts_stops:
        raise UserError("fairseq cannot express this model: it has no duration_distribution.")
    channels, targets = list(dictionaries), loss.target_weights
    arguments = as_arguments(model) | as_arguments(loss) | {name: getattr(data, name) for name in _UNCHANGED["data"]}
    arguments |= {
        "channels": ",".join(channels),
        "decoder_normalize_before": True,
        "decoder_cross_layers": model.cross_layers,
        "decoder_input_dim": model.input_width,
        "decoder_output_dim": model.output_width,
        "max_target_positions": model.max_target_positions or data.tokens_per_sample + data.add_bos_token,
        "output_dictionary_size": data.output_dictionary_size or -1,
        "max_target_durations": loss.max_target_durations or -1,
        "next_unit_prediction": str("next" in targets),
        **{
            name: str(arguments[name])
            for name in ("edge_unit_prediction", "duration_prediction", "delayed_duration_target")
        },
    }
    if channels == [UNNAMED_CHANNEL] and list(targets) == ["next"] and not model.cross_layers:
        arguments |= {"arch": _LANGUAGE_MODEL, "task": "language_modeling", "criterion": "cross_entropy"}
        table, files = _table(model, ["decoder.output_projection"], []), {"dict.txt": dictionaries[UNNAMED_CHANNEL]}
    else:
        arguments |= {"arch": "speech_dlm", "task": "speech_dlm_task", "criterion": "speech_dlm_criterion"}
        heads = range(len(channels) if loss.main_and_cross_weights[1] else 1)
        units, durations = ([f"decoder.{kind}.{index}" for index in heads] for kind in _HEAD_KINDS)
        table = _table(model, units, durations if loss.duration_prediction else [])
        files = {f"dict.{name}.txt": dictionary for name, dictionary in dictionaries.items()}
    return FairseqExport(arguments, links.state_dict(table, params), {name: x.text() for name, x in files.items()})


def _table(model: ModelConfig, unit_heads: list[str], duration_heads: list[str]) -> list[Link]:
    """The links between our parameters and fairseq's weights, given its names for the heads."""
    outputs = [f"{head}.weight" for head in unit_heads]
    tied = int(model.share_decoder_input_output_embed)
    found = [Link("embedding", [_EMBEDDING], copies=tuple(outputs[:tied]))]
    if outputs[tied:]:
        found.append(Link("unit_heads", outputs[tied:]))
    if duration_heads:
        weight, bias = links.linear("duration_heads", *duration_heads)
        found += [weight._replace(ours="duration_heads.kernel", to_ours=np.transpose, to_theirs=np.transpose), bias]
    if model.decoder_learned_pos:
        found.append(links.positions("positions", _POSITIONS))
    for name, width in (("project_in", model.input_width), ("project_out", model.output_width)):
        if width != model.decoder_embed_dim:
            found.append(Link(f"{name}.weight", [f"decoder.{name}_dim.weight"]))
    if model.layernorm_embedding:
        found += links.norm("embedding_norm", "decoder.layernorm_embedding")
    if not model.no_decoder_final_norm:
        found += links.norm("final_norm", "decoder.layer_norm")
    for index in range(model.decoder_layers):
        cross = _CROSS if index >= model.decoder_layers - model.cross_layers else None
        found += links.layer(f"layers.{index}", f"decoder.layers.{index}", cross)
    return found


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
        wanted = "dict.txt" if channels == [UNNAMED_CHANNEL] else wanted
        raise UserError(
            f"{checkpoint.path} needs the dictionaries it was trained with ({wanted}), which are not in "
            f"{' or '.join(map(str, folders))}. Put them beside it, or name their folder with --data."
        )
    log.info("Using %s", ", ".join(map(str, paths.values())))
    return {channel: checkpoint.check_size(Dictionary.load(path), path, _EMBEDDING) for channel, path in paths.items()}
