"""Normalisation of each frame."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from unitjax.backend.plain import NORM_EPSILON, Backend

Norm = Callable[[Array], Array]
NormClass = Callable[[int, Backend], Norm]  # given the width


class LayerNorm(nnx.Module):
    """Gives each frame a mean of 0 and a variance of 1, then scales and shifts it."""

    def __init__(self, width: int, backend: Backend):
        self.scale, self.bias = nnx.Param(jnp.ones(width)), nnx.Param(jnp.zeros(width))
        self.backend = backend

    def __call__(self, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
        return self.backend.layer_norm(x, self.scale[...], self.bias[...])


class RmsNorm(nnx.Module):
    """Divides each frame by its root mean square, then scales it (arXiv 1910.07467)."""

    def __init__(self, width: int, backend: Backend):
        self.scale, self.backend = nnx.Param(jnp.ones(width)), backend

    def __call__(self, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
        return x * lax.rsqrt(self.backend.row_sums(x * x) / x.shape[-1] + NORM_EPSILON) * self.scale[...]
