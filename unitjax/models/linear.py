"""Linear maps over states [row, channel, time, width]: of one frame, and of a window of frames."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from unitjax.models.numerics import Numerics, project
from unitjax.sharding import keep_rows_spread


def table(rows: int, columns: int, rngs: nnx.Rngs) -> nnx.Param:
    """Embeddings of about unit length."""
    return nnx.Param(jax.random.normal(rngs.params(), (rows, columns)) * columns**-0.5)


def within(lengths: Array, time: int) -> Array:
    """Which frames [row, time] are not padding."""
    return jnp.arange(time) < lengths[:, None]


def masked(x: Array, lengths: Array | None) -> Array:
    return x if lengths is None else jnp.where(within(lengths, x.shape[2])[:, None, :, None], x, 0)


def shifted(x: Array, offset: int, stride: int = 1, frames: int | None = None) -> Array:
    """Frame t of the result is frame t * stride + offset of `x`, or zeros where there is none."""
    span = ((frames or x.shape[2]) - 1) * stride + 1
    edges = (-offset, offset + span - x.shape[2], 0)
    return lax.pad(x, jnp.zeros((), x.dtype), ((0, 0, 0), (0, 0, 0), edges, (0, 0, 0)))[:, :, ::stride]


class Linear(nnx.Module):
    """A weight [out, in], drawn uniformly with variance `gain` / in."""

    def __init__(
        self, inputs: int, outputs: int, numerics: Numerics, rngs: nnx.Rngs, *, gain: float = 1 / 3, bias: bool = True
    ):
        bound = math.sqrt(3 * gain / inputs)
        self.weight = nnx.Param(jax.random.uniform(rngs.params(), (outputs, inputs), minval=-bound, maxval=bound))
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None
        self.numerics = numerics

    def __call__(self, x: Array) -> Array:
        y = project(x.astype(self.numerics.dtype), self.weight[...], self.numerics)
        return keep_rows_spread(y if self.bias is None else y + self.bias[...])


class Convolution(Linear):
    """A weight [out, kernel * in] over time, as one matrix product. It reads padding as zeros.

    Frame t is centred on frame t * stride of the input.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        numerics: Numerics,
        rngs: nnx.Rngs,
        *,
        stride: int = 1,
        gain: float = 1.0,
    ):
        super().__init__(kernel * inputs, outputs, numerics, rngs, gain=gain)
        self.kernel, self.stride = kernel, stride

    def __call__(self, x: Array, lengths: Array | None = None) -> Array:
        x = masked(x, lengths).astype(self.numerics.dtype)
        offsets = [tap - self.kernel // 2 for tap in range(self.kernel)]
        frames = -(-x.shape[2] // self.stride)
        return super().__call__(jnp.concatenate([shifted(x, offset, self.stride, frames) for offset in offsets], -1))
