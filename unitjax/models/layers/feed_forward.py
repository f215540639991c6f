"""The feed-forward part of a block."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from unitjax.backend.arrays import Taps
from unitjax.models.layers.context import BlockSettings, Context, States
from unitjax.models.layers.dropout import dropout
from unitjax.models.layers.linear import Convolution, Linear, masked


def gelu(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """The exact GELU. JAX's own goes through erfc, at twice the cost."""
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": gelu,
    "gelu_accurate": jax.nn.gelu,  # fairseq's two names for the tanh approximation
    "gelu_fast": jax.nn.gelu,
    "swish": jax.nn.silu,
    "tanh": jnp.tanh,
    "linear": lambda x: x,
}


class FeedForward(nnx.Module):
    """Two linear maps around an activation or, with a kernel above 1, two convolutions."""

    projections = 1  # that `activate` gets side by side

    def __init__(self, settings: BlockSettings, rngs: nnx.Rngs):
        def linear(inputs: int, outputs: int) -> Linear:
            if settings.kernel > 1:
                return Convolution(inputs, outputs, Taps(settings.kernel), settings.backend, rngs)
            return Linear(inputs, outputs, settings.backend, rngs)

        self.settings = settings
        self.expand = linear(settings.width, self.projections * settings.hidden)
        self.contract = linear(settings.hidden, settings.width)

    def __call__(self, x: States, context: Context) -> States:
        settings, lengths = self.settings, context.lengths if self.settings.kernel > 1 else None
        hidden = self.activate(self.expand(masked(x, lengths)))
        return self.contract(masked(dropout(hidden, settings.activation_dropout, context.rng), lengths))

    def activate(self, x: Float[Array, "B C T projected"]) -> Float[Array, "B C T hidden"]:
        backend, name = self.settings.backend, self.settings.activation
        return (backend.relu if name == "relu" else _ACTIVATIONS[name])(x.astype(backend.dtype))


class GatedFeedForward(FeedForward):
    """A feed-forward part whose activation gates a second projection (arXiv 2002.05202)."""

    projections = 2

    def activate(self, x: Float[Array, "B C T projected"]) -> Float[Array, "B C T hidden"]:
        gate, values = jnp.split(x, 2, -1)
        return super().activate(gate) * values
