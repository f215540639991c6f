"""Layer normalisation that keeps one array for the backward pass, where Flax's keeps four on a CPU."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from unitjax.models.numerics import row_sums

EPSILON = 1e-5
_dot = functools.partial(jnp.dot, precision=lax.Precision.HIGHEST)


class LayerNorm(nnx.Module):
    def __init__(self, width: int):
        self.scale, self.bias = nnx.Param(jnp.ones(width)), nnx.Param(jnp.zeros(width))

    def __call__(self, x: Array) -> Array:
        return _normalize(x, self.scale[...], self.bias[...])


@jax.custom_vjp
def _normalize(x: Array, scale: Array, bias: Array) -> Array:
    return _forward(x, scale, bias)[0]


def _forward(x: Array, scale: Array, bias: Array) -> tuple[Array, tuple[Array, ...]]:
    mean = row_sums(x) / len(scale)
    gain = lax.rsqrt(jnp.maximum(row_sums(x * x) / len(scale) - mean * mean, 0) + EPSILON)
    return (x - mean) * gain * scale + bias, (x, mean, gain, scale)


def _backward(saved: tuple[Array, ...], gradient: Array) -> tuple[Array, ...]:
    """Weighted sums are written as products with a vector, because XLA stores any broadcast that feeds a sum."""
    shape, scale = gradient.shape, saved[3]
    x, mean, gain, gradient = (array.reshape(-1, array.shape[-1]) for array in (*saved[:3], gradient))
    with_x = gradient * x
    shift = _dot(gradient, scale)[:, None] / len(scale)
    tilt = (_dot(with_x, scale)[:, None] / len(scale) - mean * shift) * gain * gain
    d_x = gain * (gradient * scale - shift - (x - mean) * tilt)
    d_scale = _dot(gain[:, 0], with_x) - _dot((gain * mean)[:, 0], gradient)
    return d_x.reshape(shape), d_scale, gradient.sum(0)


_normalize.defvjp(_forward, _backward)
