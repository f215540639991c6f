"""Mimi as transformers stores it, such as kyutai/mimi, as our architecture and weights."""

from pathlib import Path
from typing import Literal

import numpy as np

from unitjax.core.errors import UserError
from unitjax.core.files import read_json
from unitjax.core.options import Count, Depth, SampleRate, known_options, options
from unitjax.data.formats.units import digest
from unitjax.interop import hub
from unitjax.interop.weights import NumpyParams, Weights
from unitjax.models.mimi import STEPS, Architecture

_BRANCHES = [f"quantizer.{branch}_residual_vector_quantizer" for branch in ("semantic", "acoustic")]
_LEAST_USAGE = 1e-5


@options
class _Settings:
    """What the weights do not show. A `Literal` is the only variant that is implemented."""

    model_type: Literal["mimi"]
    sampling_rate: SampleRate = 24_000
    num_attention_heads: Count = 8
    num_hidden_layers: Depth = 8
    sliding_window: Count = 250
    hidden_act: Literal["gelu"] = "gelu"
    norm_eps: Literal[1e-5] = 1e-5  # type: ignore[valid-type]
    rope_theta: Literal[10_000.0] = 10_000.0  # type: ignore[valid-type]
    pad_mode: Literal["constant"] = "constant"
    use_causal_conv: Literal[True] = True
    trim_right_ratio: Literal[1.0] = 1.0  # type: ignore[valid-type]
    num_residual_layers: Literal[1] = 1
    num_semantic_quantizers: Literal[1] = 1


def is_mimi(folder: Path) -> bool:
    return (folder / hub.CONFIG).is_file() and read_json(folder / hub.CONFIG).get("model_type") == "mimi"


class MimiFile:
    """A Mimi model's folder. Each half is converted only when it is asked for."""

    def __init__(self, folder: Path):
        if not (is_mimi(folder) and (folder / hub.WEIGHTS).is_file()):
            raise UserError(f"{folder} is not Mimi as transformers stores it, with {hub.CONFIG} and {hub.WEIGHTS}.")
        values = read_json(folder / hub.CONFIG)
        rotary = values.get("rope_parameters")
        settings = known_options(_Settings, values | (rotary if isinstance(rotary, dict) else {}), folder / hub.CONFIG)
        weights = self._weights = Weights(folder / hub.WEIGHTS, hub.SafeTensors(folder / hub.WEIGHTS))
        self._stages = sum(
            name.startswith("encoder.") and name.endswith("block.1.conv.weight") for name in weights.weights
        )
        self._codebooks = [f"{x}.codebook" for branch in _BRANCHES for x in weights.numbered(f"{branch}.layers")]
        first = weights.filters("encoder.layers.0.conv")
        width, _, last_kernel = weights.filters(f"encoder.layers.{3 * self._stages + 2}.conv").shape
        entries, entry_width = (weights.shape(f"{_BRANCHES[0]}.layers.0.codebook.embed_sum", axis) for axis in (0, 1))
        self.shape = Architecture(
            sample_rate=settings.sampling_rate,
            strides=tuple(
                weights.filters(f"encoder.layers.{3 * n + 3}.conv").shape[2] // 2 for n in range(self._stages)
            ),
            filters=len(first),
            kernel=first.shape[2],
            last_kernel=last_kernel,
            residual_kernel=weights.filters("encoder.layers.1.block.1.conv").shape[2],
            width=width,
            depth=settings.num_hidden_layers,
            heads=settings.num_attention_heads,
            hidden=weights.shape("encoder_transformer.layers.0.mlp.fc1.weight", 0),
            window=settings.sliding_window,
            codebooks=len(self._codebooks),
            entries=entries,
            entry_width=entry_width,
        )

    @property
    def digest(self) -> str:
        """Tells this codec from any other."""
        return digest(self._weights.filters("downsample.conv"), self.codebook(0))

    def encoder(self) -> NumpyParams:
        convolution = self._weights.convolution
        params = convolution("first", "encoder.layers.0.conv") | convolution("downsample", "downsample.conv")
        for stage in range(self._stages):
            params |= self._residual_unit(f"units.{stage}", f"encoder.layers.{3 * stage + 1}")
            params |= convolution(f"strided.{stage}", f"encoder.layers.{3 * stage + 3}.conv")
        return (
            params | convolution("last", f"encoder.layers.{3 * self._stages + 2}.conv") | self._transformer("encoder")
        )

    def decoder(self) -> NumpyParams:
        weights = self._weights
        # Of a transposed convolution's taps, the second half acts on the previous frame.
        upsample = weights.filters("upsample.conv").reshape(-1, 2, STEPS)[:, ::-1].transpose(1, 2, 0)
        params = {"upsample": upsample} | weights.convolution("first", "decoder.layers.0.conv")
        for stage, stride in enumerate(reversed(self.shape.strides)):
            theirs = f"decoder.layers.{3 * stage + 2}.conv"
            filters = weights.filters(theirs)
            by_tap = filters.reshape(len(filters), -1, 2, stride)[:, :, ::-1].transpose(3, 1, 2, 0)
            params[f"transposed.{stage}.weight"] = by_tap.reshape(-1, 2 * len(filters))
            params[f"transposed.{stage}.bias"] = np.tile(weights.take(f"{theirs}.bias"), stride)
            params |= self._residual_unit(f"units.{stage}", f"decoder.layers.{3 * stage + 3}")
        last = weights.convolution("last", f"decoder.layers.{3 * self._stages + 2}.conv")
        return params | last | self._transformer("decoder")

    def quantizer(self) -> NumpyParams:
        weights = self._weights
        return {
            "project_in.weight": np.concatenate([weights.filters(f"{x}.input_proj")[..., 0] for x in _BRANCHES]),
            "project_out.weight": np.concatenate([weights.filters(f"{x}.output_proj")[..., 0] for x in _BRANCHES], 1),
            "codebooks": np.stack([self.codebook(index) for index in range(self.shape.codebooks)]),
        }

    def semantic_projection(self) -> np.ndarray:
        """The matrix [E, D] from the latent to what the first codebook quantises."""
        return self._weights.filters(f"{_BRANCHES[0]}.input_proj")[..., 0]

    def codebook(self, index: int) -> np.ndarray:
        """A codebook's entries, which are stored as sums and counts."""
        total, usage = (self._weights.take(f"{self._codebooks[index]}.{x}") for x in ("embed_sum", "cluster_usage"))
        return total / usage.clip(_LEAST_USAGE)[:, None]

    def _residual_unit(self, ours: str, theirs: str) -> NumpyParams:
        narrow = self._weights.convolution(f"{ours}.narrow", f"{theirs}.block.1.conv")
        return narrow | self._weights.convolution(f"{ours}.widen", f"{theirs}.block.3.conv")

    def _transformer(self, side: str) -> NumpyParams:
        """Layer scales are multiplied into the weights before them, and the biases that Mimi lacks are zeros."""
        take, params = self._weights.take, NumpyParams()
        for index in range(self.shape.depth):
            ours, theirs = f"transformer.layers.{index}", f"{side}_transformer.layers.{index}"
            attention_scale, mlp_scale = (
                take(f"{theirs}.{x}_layer_scale.scale")[:, None] for x in ("self_attn", "mlp")
            )
            matrices = {
                "self_attention.fused": take(*(f"{theirs}.self_attn.{part}_proj.weight" for part in "qkv")),
                "self_attention.output": attention_scale * take(f"{theirs}.self_attn.o_proj.weight"),
                "feed_forward.expand": take(f"{theirs}.mlp.fc1.weight"),
                "feed_forward.contract": mlp_scale * take(f"{theirs}.mlp.fc2.weight"),
            }
            for name, matrix in matrices.items():
                params |= {f"{ours}.{name}.weight": matrix, f"{ours}.{name}.bias": np.zeros(len(matrix), np.float32)}
            params |= self._weights.norm(f"{ours}.self_norm", f"{theirs}.input_layernorm")
            params |= self._weights.norm(f"{ours}.feed_forward_norm", f"{theirs}.post_attention_layernorm")
        self._weights.check_all_taken(f"{side}.", f"{side}_transformer.")
        return params
