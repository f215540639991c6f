"""Layer normalisation."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from unitjax.backend.plain import Backend


class LayerNorm(nnx.Module):
    def __init__(self, width: int, backend: Backend):
        self.scale, self.bias = nnx.Param(jnp.ones(width)), nnx.Param(jnp.zeros(width))
        self.backend = backend

    def __call__(self, x: Array) -> Array:
        return self.backend.layer_norm(x, self.scale[...], self.bias[...])
