"""Dynamic loss scaling, which keeps float16 gradients from vanishing or overflowing.

An update that overflows is computed again at half the scale, so no batch is skipped.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from unitjax.models.parameters import Params

INITIAL_SCALE = 2.0**15
_SMALLEST, _LARGEST = 2.0**-10, 2.0**24
_DOUBLING_INTERVAL = 256  # updates; a doubling that overflows costs one update's work


def scaled_gradients[T](
    compute: Callable[[Array], tuple[Params, T]], scale: Array, step: Array
) -> tuple[Params, T, Array]:
    """The true gradients, the statistics and the next scale, where `compute(scale)` differentiates the scaled loss.

    If even the smallest scale overflows, the gradients that come back are not finite.
    """

    def attempt(last: tuple[Params, T, Array, Array]) -> tuple[Params, T, Array, Array]:
        scale = last[2] / 2
        gradients, statistics = compute(scale)
        gradients = optax.tree.scale(1 / scale, gradients)
        return gradients, statistics, scale, jnp.isfinite(optax.tree.norm(gradients)) | (scale <= _SMALLEST)

    gradients, statistics = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(compute, scale))
    before = gradients, statistics, 2 * scale, jnp.array(False)
    gradients, statistics, scale, _ = lax.while_loop(lambda last: ~last[3], attempt, before)
    return gradients, statistics, jnp.where((step + 1) % _DOUBLING_INTERVAL, scale, jnp.minimum(2 * scale, _LARGEST))
