"""fairseq's CodeHiFiGAN checkpoints, with their config.json, as our architecture and weights."""

from pathlib import Path
from typing import Annotated

import numpy as np
import pydantic
from jaxtyping import Float

from unitjax.core.errors import UserError
from unitjax.core.files import read_json
from unitjax.core.options import SampleRate, known_options, options
from unitjax.interop.inert import plain
from unitjax.interop.torch_file import TorchFile
from unitjax.interop.weights import NumpyParams, Weights
from unitjax.models.hifigan import Architecture

_Small = Annotated[int, pydantic.Field(ge=1, le=256)]
_Few = Annotated[tuple[_Small, ...], pydantic.Field(min_length=1, max_length=16)]
_UNSUPPORTED = {"f0": "pitch", "embedder_params": "speaker vectors"}


@options
class _Settings:
    """The entries of config.json that the weights do not show."""

    upsample_rates: _Few
    resblock_kernel_sizes: _Few
    resblock_dilation_sizes: tuple[_Few, ...]
    sampling_rate: SampleRate = 16_000


def read_vocoder(path: Path, config: Path) -> tuple[Architecture, NumpyParams]:
    values, file = read_json(config), TorchFile(path)
    for key, what in _UNSUPPORTED.items():
        if values.get(key):
            raise UserError(f"{config} sets {key}: a vocoder that needs {what} is not supported.")
    settings, root = known_options(_Settings, values, config), plain(file.root)
    state = plain(root.get("generator")) if isinstance(root, dict) else None
    if not isinstance(state, dict):
        raise UserError(f"{path} is not a HiFi-GAN checkpoint: it has no 'generator'.")
    weights = Weights(path, file.arrays(state))
    params = {"embedding": weights.take("dict.weight")}
    params |= weights.convolution("first", "conv_pre") | weights.convolution("last", "conv_post")
    if speakers := "spkr.weight" in weights.weights and weights.shape("spkr.weight", 0):
        params["speakers"] = weights.take("spkr.weight")
    predictor = None
    if "dur_predictor.proj.weight" in weights.weights:
        params |= weights.predictor("duration", "dur_predictor")
        width, _, kernel = weights.filters("dur_predictor.conv1.0").shape
        predictor = width, kernel

    blocks = tuple(zip(settings.resblock_kernel_sizes, settings.resblock_dilation_sizes, strict=False))
    upsampling, residuals = [], iter(range(len(blocks) * len(settings.upsample_rates)))
    for stage, factor in enumerate(settings.upsample_rates):
        filters = weights.filters(f"ups.{stage}")
        if filters.shape[2] < factor or (filters.shape[2] - factor) % 2:
            raise UserError(f"{config}: a kernel of {filters.shape[2]} does not upsample exactly {factor} times.")
        phases = _by_phase(filters, factor)
        upsampling.append((factor, phases.shape[2]))
        params[f"stages.{stage}.upsample.weight"] = phases.reshape(factor * filters.shape[1], -1)
        params[f"stages.{stage}.upsample.bias"] = np.tile(weights.take(f"ups.{stage}.bias"), factor)
        for block, (_, dilations) in enumerate(blocks):
            ours, theirs = f"stages.{stage}.blocks.{block}", f"resblocks.{next(residuals)}"
            for index in range(len(dilations)):
                params |= weights.convolution(f"{ours}.dilated.{index}", f"{theirs}.convs1.{index}")
                params |= weights.convolution(f"{ours}.plain.{index}", f"{theirs}.convs2.{index}")
    weights.check_all_taken()
    shape = Architecture(
        units=weights.shape("dict.weight", 0),
        speakers=int(speakers),
        embedding_width=weights.shape("dict.weight", 1),
        width=len(params["first.bias"]),
        upsampling=tuple(upsampling),
        blocks=blocks,
        duration_predictor=predictor,
        sample_rate=settings.sampling_rate,
    )
    return shape, params


def _by_phase(
    filters: Float[np.ndarray, "inputs outputs kernel"], factor: int
) -> Float[np.ndarray, "factor outputs taps inputs"]:
    """A transposed convolution as a centred one at the input's rate, with a set of filters for each phase."""
    kernel = filters.shape[2]
    padding = (kernel - factor) // 2
    reach = (factor - 1 + padding) // factor
    taps = np.arange(factor)[:, None] + padding - np.arange(-reach, reach + 1) * factor
    return np.where((taps >= 0) & (taps < kernel), filters[:, :, taps.clip(0, kernel - 1)], 0).transpose(2, 1, 3, 0)
