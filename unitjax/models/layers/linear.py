"""Linear maps of one frame and of a window of frames, embedding tables, and padding masks."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from unitjax.backend.arrays import Taps
from unitjax.backend.plain import Backend
from unitjax.backend.sharding import keep_rows_spread
from unitjax.models.layers.context import States


def table(rows: int, columns: int, rngs: nnx.Rngs) -> nnx.Param:
    """An embedding table, initialised so that each row has about unit length."""
    return nnx.Param(jax.random.normal(rngs.params(), (rows, columns)) * columns**-0.5)


def within(lengths: Int[Array, " B"], time: int) -> Bool[Array, "B T"]:
    """The mask of the frames that are not padding."""
    return jnp.arange(time) < lengths[:, None]


def masked(x: States, lengths: Int[Array, " B"] | None) -> States:
    """Sets the padding frames to zero."""
    return x if lengths is None else jnp.where(within(lengths, x.shape[2])[:, None, :, None], x, 0)


class Linear(nnx.Module):
    """A linear map of each frame. Its weight [out, in] is drawn uniformly with variance `gain` / in."""

    def __init__(
        self, inputs: int, outputs: int, backend: Backend, rngs: nnx.Rngs, *, gain: float = 1 / 3, bias: bool = True
    ):
        bound = math.sqrt(3 * gain / inputs)
        self.weight = nnx.Param(jax.random.uniform(rngs.params(), (outputs, inputs), minval=-bound, maxval=bound))
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None
        self.backend = backend

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        return self._finish(self.backend.linear(x.astype(self.backend.dtype), self.weight[...]))

    def _finish(self, y: Array) -> Array:
        return keep_rows_spread(y if self.bias is None else y + self.bias[...])


class Convolution(Linear):
    """A 1-D convolution over time. Frames past a row's length are read as zeros."""

    def __init__(self, inputs: int, outputs: int, taps: Taps, backend: Backend, rngs: nnx.Rngs, *, gain: float = 1.0):
        super().__init__(taps.kernel * inputs, outputs, backend, rngs, gain=gain)
        self.taps = nnx.static(taps)

    def __call__(self, x: States, lengths: Int[Array, " B"] | None = None) -> States:
        return self._finish(self.backend.convolve(masked(x, lengths), self.weight[...], self.taps))
