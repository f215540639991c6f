"""Small array functions that the backends share."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike


def precision_for(dtype: DTypeLike) -> lax.Precision | None:
    """The setting under which a product uses all the bits of `dtype`. Accelerators otherwise round float32."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else None


def product(equation: str, left: Array, right: Array, dtype: DTypeLike) -> Array:
    """An einsum with operands in `dtype` and sums in float32."""
    operands = left.astype(dtype), right.astype(dtype)
    return jnp.einsum(equation, *operands, precision=precision_for(dtype), preferred_element_type=jnp.float32)


def row_sums(x: Array) -> Array:
    """Sums over the last axis, which stays. On a CPU they round the same way whatever the shape.

    A plain sum does not, and bfloat16 would magnify that until a prompt's samples depended on its batch.
    """

    def by_product(x: Array) -> Array:
        ones = np.repeat(np.eye(1, 8, dtype=np.float32), x.shape[-1], 0)  # one column would become a plain sum
        return (x.reshape(-1, x.shape[-1]) @ ones)[:, :1].reshape(*x.shape[:-1], 1)

    return lax.platform_dependent(x, cpu=by_product, default=lambda x: x.sum(-1, keepdims=True))


def to_bits(x: Array) -> Array:
    """The same bits as integers. On a CPU, XLA widens a whole bfloat16 array in order to move any part of it.

    float16 stays as it is, since `from_bits` could not tell it from bfloat16.
    """
    return x if x.dtype == jnp.float16 else lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))


def from_bits(bits: Array) -> Array:
    if bits.dtype == jnp.float16:
        return bits
    return lax.bitcast_convert_type(bits, {2: jnp.bfloat16, 4: jnp.float32}[bits.dtype.itemsize])


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def moved(move: Callable[[Array], Array], x: Array) -> Array:
    """Applies a function that only rearranges, or pads with zeros, to the bits of `x`."""
    return from_bits(move(to_bits(x)))


moved.defjvp(lambda move, primals, tangents: (moved(move, *primals), move(*tangents)))


def shifted(x: Array, offset: int, stride: int = 1, frames: int | None = None) -> Array:
    """Frame t of the result is frame t * stride + offset of `x`, or zeros where there is none."""
    span = ((frames or x.shape[2]) - 1) * stride + 1
    edges = (-offset, offset + span - x.shape[2], 0)
    return lax.pad(x, jnp.zeros((), x.dtype), ((0, 0, 0), (0, 0, 0), edges, (0, 0, 0)))[:, :, ::stride]


class Taps(NamedTuple):
    """Where a convolution reads. Frame t is centred on frame t * stride of the input, or starts there if `valid`."""

    kernel: int
    stride: int = 1
    dilation: int = 1
    valid: bool = False  # only windows that lie inside the input

    def frames[Size: (int, Array)](self, time: Size) -> Size:
        return (time - 1 - self.valid * self.dilation * (self.kernel - 1)) // self.stride + 1

    def gather(self, x: Array, count: int, frames: int) -> Array:
        """The first `count` taps of each frame, side by side."""
        first = 0 if self.valid else -(self.kernel // 2)
        offsets = [(first + tap) * self.dilation for tap in range(count)]
        return moved(lambda x: jnp.concatenate([shifted(x, at, self.stride, frames) for at in offsets], -1), x)
