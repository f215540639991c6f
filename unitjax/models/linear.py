"""Linear maps over states [row, channel, time, width]: of one frame, and of a window of frames."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from unitjax.models.numerics import Numerics, moved, project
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
        self.bias: Any = nnx.Param(jnp.zeros(outputs)) if bias else None
        self.numerics = numerics

    def __call__(self, x: Array) -> Array:
        return self._finish(project(x.astype(self.numerics.dtype), self.weight[...], self.numerics))

    def _finish(self, y: Array) -> Array:
        return keep_rows_spread(y if self.bias is None else y + self.bias[...])


class Taps(NamedTuple):
    """Where a convolution reads. Frame t is centred on frame t * stride of the input, or starts there if `valid`."""

    kernel: int
    stride: int = 1
    dilation: int = 1
    valid: bool = False  # only windows that lie inside the input

    def frames(self, time: Any) -> Any:
        return (time - 1 - self.valid * self.dilation * (self.kernel - 1)) // self.stride + 1

    def gather(self, x: Array, count: int, frames: int) -> Array:
        """The first `count` taps of each frame, side by side."""
        first = 0 if self.valid else -(self.kernel // 2)
        offsets = [(first + tap) * self.dilation for tap in range(count)]
        return moved(lambda x: jnp.concatenate([shifted(x, at, self.stride, frames) for at in offsets], -1), x)


def convolve(x: Array, weight: Array, taps: Taps, numerics: Numerics) -> Array:
    """A weight [out, kernel * in] over time."""
    if numerics.dtype != jnp.float32 or x.shape[3] == 1:
        return _convolve_by_product(x, weight, taps, numerics)
    reach = (taps.kernel // 2 * taps.dilation, (taps.kernel - 1) // 2 * taps.dilation)
    y = lax.conv_general_dilated(
        x.reshape(-1, *x.shape[2:]),
        weight.reshape(len(weight), taps.kernel, -1).astype(jnp.float32),
        (taps.stride,),
        "VALID" if taps.valid else (reach,),
        rhs_dilation=(taps.dilation,),
        dimension_numbers=("NWC", "OWI", "NWC"),
        precision=lax.Precision.HIGHEST,
    )
    return y.reshape(*x.shape[:2], *y.shape[1:])


def _convolve_by_product(x: Array, weight: Array, taps: Taps, numerics: Numerics) -> Array:
    """On a CPU, XLA's convolution has no bfloat16 kernel, and is slow on a waveform.

    Some taps are gathered before it and the others added up after it, whichever way moves the least memory.
    """
    (kernel, stride, dilation, _), outputs, frames = taps, len(weight), taps.frames(x.shape[2])
    choices = [count for count in range(1, kernel + 1) if kernel % count == 0 and (stride == 1 or count == kernel)]
    gathered = min(choices, key=lambda count: count * x.shape[3] + 2 * kernel // count * outputs)
    windows = taps.gather(x.astype(numerics.dtype), gathered, frames + (kernel - gathered) * dilation)
    if gathered == kernel:
        return project(windows, weight, numerics)
    by_shift = moved(lambda w: jnp.concatenate(jnp.split(w, kernel // gathered, 1)), weight)
    parts = jnp.split(project(windows, by_shift, numerics), kernel // gathered, -1)
    shifts = (part[:, :, index * gathered * dilation :][:, :, :frames] for index, part in enumerate(parts))
    return functools.reduce(jnp.add, shifts)


class Convolution(Linear):
    """It reads padding as zeros."""

    def __init__(self, inputs: int, outputs: int, taps: Taps, numerics: Numerics, rngs: nnx.Rngs, *, gain: float = 1.0):
        super().__init__(taps.kernel * inputs, outputs, numerics, rngs, gain=gain)
        self.taps = nnx.static(taps)

    def __call__(self, x: Array, lengths: Array | None = None) -> Array:
        return self._finish(convolve(masked(x, lengths), self.weight[...], self.taps, self.numerics))
