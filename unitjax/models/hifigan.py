"""The unit HiFi-GAN (arXiv 2104.00355): units, and a speaker, to a waveform.

Axes: B rows, T frames, N samples.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from unitjax.backend.arrays import Taps
from unitjax.backend.plain import Backend
from unitjax.models.fastspeech import Predictor
from unitjax.models.layers.context import States
from unitjax.models.layers.linear import Convolution, table

_SLOPE, _LAST_SLOPE, _OUTER_KERNEL = 0.1, 0.01, 7


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The sizes of a unit HiFi-GAN."""

    units: int
    speakers: int  # 0 for a single voice
    embedding_width: int
    width: int  # it halves with each upsampling
    upsampling: tuple[tuple[int, int], ...]  # factor, and taps at the lower rate
    blocks: tuple[tuple[int, tuple[int, ...]], ...]  # kernel, dilations
    duration_predictor: tuple[int, int] | None  # width, kernel
    sample_rate: int

    @property
    def hop(self) -> int:
        return math.prod(factor for factor, _ in self.upsampling)

    @property
    def reach(self) -> int:
        """The receptive field: how many frames on each side can affect a frame's samples."""
        block = max(kernel // 2 * (sum(dilations) + len(dilations)) for kernel, dilations in self.blocks)
        reach = _OUTER_KERNEL // 2
        for factor, taps in reversed(self.upsampling):
            reach = -(-(reach + block) // factor) + taps // 2
        return reach + _OUTER_KERNEL // 2


class ResidualBlock(nnx.Module):
    def __init__(self, width: int, kernel: int, dilations: tuple[int, ...], backend: Backend, rngs: nnx.Rngs):
        self.dilated = nnx.List(Convolution(width, width, Taps(kernel, 1, step), backend, rngs) for step in dilations)
        self.plain = nnx.List(Convolution(width, width, Taps(kernel), backend, rngs) for _ in dilations)

    def __call__(self, x: States, lengths: Int[Array, " B"]) -> States:
        for dilated, plain in zip(self.dilated, self.plain, strict=True):
            x += plain(jax.nn.leaky_relu(dilated(jax.nn.leaky_relu(x, _SLOPE), lengths), _SLOPE), lengths)
        return x


class Stage(nnx.Module):
    """One upsampling and its residual blocks. A plain convolution with `factor` outputs replaces the transposed one."""

    def __init__(self, shape: Architecture, index: int, backend: Backend, rngs: nnx.Rngs):
        (self.factor, taps), inputs, width = shape.upsampling[index], shape.width >> index, shape.width >> index + 1
        self.upsample = Convolution(inputs, self.factor * width, Taps(taps), backend, rngs)
        self.blocks = nnx.List(ResidualBlock(width, *block, backend, rngs) for block in shape.blocks)

    def __call__(self, x: States, lengths: Int[Array, " B"]) -> tuple[States, Int[Array, " B"]]:
        x = self.upsample(jax.nn.leaky_relu(x, _SLOPE), lengths).reshape(*x.shape[:2], x.shape[2] * self.factor, -1)
        lengths = lengths * self.factor
        return sum((block(x, lengths) for block in self.blocks), jnp.zeros(())) / len(self.blocks), lengths


class UnitHifiGan(nnx.Module):
    """The generator, with a duration predictor if it was trained on units without repeats."""

    def __init__(self, shape: Architecture, backend: Backend, rngs: nnx.Rngs):
        inputs, outer, stages = shape.embedding_width, Taps(_OUTER_KERNEL), len(shape.upsampling)
        self.embedding = table(shape.units, inputs, rngs)
        self.speakers = table(shape.speakers, inputs, rngs) if shape.speakers else None
        predictor = shape.duration_predictor
        self.duration = Predictor(inputs, *predictor, 0.0, backend, rngs) if predictor else None
        self.first = Convolution(inputs * (2 if shape.speakers else 1), shape.width, outer, backend, rngs)
        self.stages = nnx.List(Stage(shape, index, backend, rngs) for index in range(stages))
        self.last = Convolution(shape.width >> stages, 1, outer, backend, rngs)

    def __call__(
        self, units: Int[Array, "B T"], speakers: Int[Array, " B"], lengths: Int[Array, " B"]
    ) -> Float[Array, "B N"]:
        x = self.embedding[...][units[:, None]]
        if self.speakers is not None:
            x = jnp.concatenate([x, jnp.broadcast_to(self.speakers[...][speakers[:, None, None]], x.shape)], -1)
        x = self.first(x, lengths)
        for stage in self.stages:
            x, lengths = stage(x, lengths)
        return jnp.tanh(self.last(jax.nn.leaky_relu(x, _LAST_SLOPE), lengths))[:, 0, :, 0]

    def durations(self, units: Int[Array, "B T"], lengths: Int[Array, " B"]) -> Int[Array, "B T"]:
        """How many frames each unit lasts."""
        assert self.duration is not None
        logs = self.duration(self.embedding[...][units[:, None]], lengths, None)
        return jnp.round(jnp.expm1(logs.clip(max=10))).clip(1).astype(jnp.int32)
