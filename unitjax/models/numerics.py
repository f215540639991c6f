"""Matrix products: operands in the working precision, sums in float32, forward and backward."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from unitjax.options import Kernel
from unitjax.sharding import rows_are_spread

_STRIP = 64


@dataclasses.dataclass(frozen=True)
class Numerics:
    """How a model computes, as opposed to what."""

    dtype: Any = jnp.float32
    kernel: Kernel = "auto"
    platform: str = "cpu"


def to_bits(x: Array) -> Array:
    """The same bits as integers. On a CPU, XLA widens a whole bfloat16 array in order to move any part of it."""
    return lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))


def from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, {2: jnp.bfloat16, 4: jnp.float32}[bits.dtype.itemsize])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def moved(move: Callable[[Array], Array], x: Array) -> Array:
    """Applies a function that only rearranges, or pads with zeros, to the bits of `x`."""
    return from_bits(move(to_bits(x)))


moved.defjvp(lambda move, primals, tangents: (moved(move, *primals), move(*tangents)))


def product(equation: str, left: Array, right: Array, dtype: Any) -> Array:
    # Accelerators round float32 operands unless asked not to.
    precision = lax.Precision.HIGHEST if dtype == jnp.float32 else None
    return jnp.einsum(
        equation, left.astype(dtype), right.astype(dtype), precision=precision, preferred_element_type=jnp.float32
    )


def row_sums(x: Array) -> Array:
    """Sums over the last axis, which stays. On a CPU they round the same way whatever the shape.

    A plain sum does not, and bfloat16 would magnify that until a prompt's samples depended on its batch.
    """

    def by_product(x: Array) -> Array:
        ones = np.repeat(np.eye(1, 8, dtype=np.float32), x.shape[-1], 0)  # one column would become a plain sum
        return (x.reshape(-1, x.shape[-1]) @ ones)[:, :1].reshape(*x.shape[:-1], 1)

    return lax.platform_dependent(x, cpu=by_product, default=lambda x: x.sum(-1, keepdims=True))


def project(x: Array, weight: Array, numerics: Numerics) -> Array:
    """[..., in] times [out, in] to float32 [..., out]."""
    return _project(x.reshape(-1, x.shape[-1]), weight, numerics).reshape(*x.shape[:-1], -1)


# JAX's own derivative would multiply float32 gradients, at half the speed or less.
@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _project(x: Array, weight: Array, numerics: Numerics) -> Array:
    return product("mi,oi->mo", x, weight, numerics.dtype)


def _project_forward(x: Array, weight: Array, numerics: Numerics) -> tuple[Array, tuple[Array, Array]]:
    return _project(x, weight, numerics), (x, weight)


def _project_backward(numerics: Numerics, saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, weight = saved
    dtype = numerics.dtype
    x_gradient = product("mo,oi->mi", gradient, weight, dtype)
    if numerics.platform != "cpu" or dtype == jnp.float32 or rows_are_spread():
        weight_gradient = product("mo,mi->oi", gradient, x, dtype)
    elif len(weight) <= weight.shape[1]:
        weight_gradient = product("om,mi->oi", _transpose(gradient.astype(dtype)), x, dtype)
    else:
        weight_gradient = _transpose(product("im,mo->io", _transpose(x.astype(dtype)), gradient, dtype))
    return x_gradient.astype(x.dtype), weight_gradient.astype(weight.dtype)


@jax.jit
def _transpose(matrix: Array) -> Array:
    """The CPU's bfloat16 kernel needs the summed axis last on the left, and XLA folds a plain transpose away.

    A loop over strips keeps it, and is four times as fast as one strided copy.
    """
    bits, rows = to_bits(matrix), len(matrix)
    strip = min(_STRIP, -(-rows // 2))

    def copy(index: Array, out: Array) -> Array:
        part = lax.dynamic_slice_in_dim(bits, index * strip, strip)  # the last strip may overlap the one before
        return lax.dynamic_update_slice_in_dim(out, part.T, index * strip, 1)

    # All of it is overwritten. XLA would allocate constant zeros at the very start of the update.
    return from_bits(lax.fori_loop(0, -(-rows // strip), copy, jnp.full(bits.shape[::-1], bits[0, 0])))


_project.defvjp(_project_forward, _project_backward)
