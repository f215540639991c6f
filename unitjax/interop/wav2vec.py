"""wav2vec 2.0 and HuBERT models, from fairseq or Hugging Face, as our architecture and weights."""

import dataclasses
import re
from pathlib import Path
from typing import Literal

import numpy as np

from unitjax.core.errors import UserError
from unitjax.core.files import read_json
from unitjax.core.options import Activation, Count, SampleRate, known_options, options
from unitjax.interop import hub, links
from unitjax.interop.fairseq import FairseqCheckpoint
from unitjax.interop.inert import plain
from unitjax.interop.names import AUDIO_ENCODERS
from unitjax.interop.torch_file import TorchFile
from unitjax.interop.weights import NumpyParams, Weights, renamed
from unitjax.models.wav2vec import Architecture

_CONVOLUTIONS = "feature_extractor.conv_layers"
_WEIGHT_FILES = (hub.WEIGHTS, "pytorch_model.bin")
_FAIRSEQ_NAMES = {
    r"^(wav2vec2|hubert)\.": "",
    r"(conv_layers\.\d+)\.conv\.": r"\1.0.",
    r"(conv_layers\.\d+)\.layer_norm\.": r"\1.2.",
    r"^feature_projection\.layer_norm": "layer_norm",
    r"^feature_projection\.projection": "post_extract_proj",
    r"pos_conv_embed\.conv": "pos_conv.0",
    r"parametrizations\.weight\.original0": "weight_g",
    r"parametrizations\.weight\.original1": "weight_v",
    r"\.attention\.": ".self_attn.",
    r"(encoder\.layers\.\d+)\.layer_norm": r"\1.self_attn_layer_norm",
    r"feed_forward\.intermediate_dense": "fc1",
    r"feed_forward\.output_dense": "fc2",
}


@options
class _FairseqSettings:
    conv_feature_layers: str = "[(512,10,5)] + [(512,3,2)] * 4 + [(512,2,2)] * 2"
    encoder_attention_heads: Count = 12
    activation_fn: Activation = "gelu"
    layer_norm_first: bool = False
    normalize: bool = False
    sample_rate: SampleRate = 16_000

    def strides(self) -> list[int]:
        """The convolutions' strides, parsed from `conv_feature_layers`, which fairseq would run as Python."""
        lists = re.findall(r"\[(.*?)\](?:\s*\*\s*(\d\d?))?", self.conv_feature_layers[:1000])
        return [int(x) for part, times in lists for x in re.findall(r"([1-9]\d?)\s*\)", part) * int(times or 1)]


@options
class _HubSettings:
    model_type: Literal["wav2vec2", "hubert"]
    conv_stride: tuple[Count, ...] = (5, 2, 2, 2, 2, 2, 2)
    num_attention_heads: Count = 12
    hidden_act: Activation = "gelu"
    feat_extract_activation: Literal["gelu"] = "gelu"
    layer_norm_eps: Literal[1e-5] = 1e-5  # type: ignore[valid-type]
    do_stable_layer_norm: bool = False
    do_normalize: bool = True
    sampling_rate: SampleRate = 16_000


def read_encoder(name: str, layer: int | None) -> tuple[Architecture, NumpyParams]:
    """Reads a fairseq file, a transformers folder or a name on the hub, up to `layer`: by default the middle one."""
    path = Path(name).expanduser()
    if path.is_file():
        checkpoint = FairseqCheckpoint(path)
        if others := checkpoint.architectures - set(AUDIO_ENCODERS):
            raise UserError(
                f"{name} is not a wav2vec 2.0 or HuBERT model from before fine-tuning: its architecture is "
                f"{min(others)}, and not {' or '.join(AUDIO_ENCODERS)}."
            )
        weights: Weights = checkpoint
        own = known_options(_FairseqSettings, checkpoint.settings, path)
        strides, heads, activation = own.strides(), own.encoder_attention_heads, own.activation_fn
        norm_first, epsilon, rate = own.layer_norm_first, 1e-5 if own.normalize else None, own.sample_rate
    else:
        weights, theirs = _read_folder(_folder(name))
        strides, heads, activation = list(theirs.conv_stride), theirs.num_attention_heads, theirs.hidden_act
        norm_first, rate = theirs.do_stable_layer_norm, theirs.sampling_rate
        epsilon = 1e-7 if theirs.do_normalize else None

    layers, filters = len(weights.numbered("encoder.layers")), weights.numbered(_CONVOLUTIONS)
    if not layers or len(filters) != len(strides):
        raise UserError(f"{name} is not a wav2vec 2.0 or HuBERT model (from fairseq, give one before fine-tuning).")
    if layer is not None and not 1 <= layer <= layers:
        raise UserError(f"layer must be from 1 to {layers} for {name}.")
    sizes = [weights.filters(f"{each}.0").shape for each in filters]
    width, per_group, kernel = weights.filters("encoder.pos_conv.0").shape
    if width % heads or width % per_group:
        raise UserError(f"{name}: its width, {width}, does not divide among its heads or groups.")
    shape = Architecture(
        convolutions=tuple((size[0], size[2], stride) for size, stride in zip(sizes, strides, strict=True)),
        norm_each=any(each.startswith(f"{_CONVOLUTIONS}.1.2.") for each in weights.weights),
        feature_norm="layer_norm.weight" in weights.weights,
        width=width,
        position_kernel=kernel,
        position_groups=width // per_group,
        depth=layer or -(-layers // 2),
        heads=heads,
        hidden=weights.shape("encoder.layers.0.fc1.weight", 0),
        activation=activation,
        norm_first=norm_first,
        waveform_epsilon=epsilon,
        sample_rate=rate,
    )
    return shape, _params(weights, shape)


def _params(weights: Weights, shape: Architecture) -> NumpyParams:
    params = weights.convolution("position", "encoder.pos_conv.0")
    for index, theirs in enumerate(weights.numbered(_CONVOLUTIONS)):
        params |= weights.convolution(f"extractor.convolutions.{index}", f"{theirs}.0")
        if shape.norm_each or not index:
            nested = f"{theirs}.2.1.weight" in weights.weights
            params |= weights.norm(f"extractor.norms.{index}", f"{theirs}.2" + ".1" * nested)
    if shape.feature_norm:
        params |= weights.norm("feature_norm", "layer_norm")
    if "post_extract_proj.weight" in weights.weights:
        params |= weights.linear("projection", "post_extract_proj")
    else:  # fairseq has none between equal widths
        params |= {"projection.weight": np.eye(shape.width, dtype="f"), "projection.bias": np.zeros(shape.width, "f")}
    if not shape.norm_first:
        params |= weights.norm("embedding_norm", "encoder.layer_norm")
    for index in range(shape.depth):
        params |= weights.read(links.layer(f"layers.{index}", f"encoder.layers.{index}", None))
    # What else stands before the chosen layer, such as an adapter, would change the result.
    weights.check_all_taken("feature_extractor.", "encoder.pos_conv", "encoder.layers.0.")
    return params


def _read_folder(folder: Path) -> tuple[Weights, _HubSettings]:
    path = next((folder / name for name in _WEIGHT_FILES if (folder / name).is_file()), None)
    if path is None:
        raise UserError(f"{folder} has neither {' nor '.join(_WEIGHT_FILES)}.")
    config, preprocessor = folder / hub.CONFIG, folder / "preprocessor_config.json"
    values = read_json(config) | (read_json(preprocessor) if preprocessor.is_file() else {})
    settings = known_options(_HubSettings, values, config)
    if "do_normalize" not in values:  # the large models, which have these norms, are the ones that need it
        settings = dataclasses.replace(settings, do_normalize=values.get("feat_extract_norm") == "layer")
    if path.suffix == ".bin":
        file = TorchFile(path)
        arrays = file.arrays(state if isinstance(state := plain(file.root), dict) else {})
        return Weights(path, {renamed(name, _FAIRSEQ_NAMES): value for name, value in arrays.items()}), settings
    return Weights(path, hub.SafeTensors(path, _FAIRSEQ_NAMES)), settings


def _folder(name: str) -> Path:
    """A model's folder. The older kind of weights file is fetched only if there is no other."""
    folder = hub.model_folder(name)
    return folder if (folder / hub.WEIGHTS).exists() else hub.model_folder(name, _WEIGHT_FILES[1:])
