"""Matrix products: operands in the working precision, sums in float32, forward and backward."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from unitjax.options import Kernel


@dataclasses.dataclass(frozen=True)
class Numerics:
    """How a model computes, as opposed to what."""

    dtype: Any = jnp.float32
    kernel: Kernel = "auto"
    platform: str = "cpu"


def product(equation: str, left: Array, right: Array, dtype: Any) -> Array:
    # Accelerators round float32 operands unless asked not to.
    precision = lax.Precision.HIGHEST if dtype == jnp.float32 else None
    return jnp.einsum(
        equation, left.astype(dtype), right.astype(dtype), precision=precision, preferred_element_type=jnp.float32
    )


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
    if numerics.platform == "cpu":
        # The CPU's fast kernel needs the summed axis last on the left; the barrier keeps the transpose.
        weight_gradient = product("im,mo->io", lax.optimization_barrier(x.astype(dtype).T), gradient, dtype).T
    else:
        weight_gradient = product("mo,mi->oi", gradient, x, dtype)
    return x_gradient.astype(x.dtype), weight_gradient.astype(weight.dtype)


_project.defvjp(_project_forward, _project_backward)
