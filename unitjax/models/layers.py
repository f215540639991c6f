"""The layers that every model is built from. States are float32 [row, channel, time, width]."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from unitjax.models.attention import attention
from unitjax.models.cache import KeyValues, Slots
from unitjax.models.dropout import Noise, dropout, split
from unitjax.models.norm import LayerNorm
from unitjax.models.numerics import Numerics, project, to_bits
from unitjax.sharding import keep_rows_spread

Activation = Literal["relu", "gelu", "gelu_accurate", "gelu_fast", "tanh", "linear"]
LayerCache = dict[str, KeyValues]


@jax.custom_jvp
def _relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


# Told from the output, which the next product keeps anyway, the slope needs no array of its own.
_relu.defjvps(lambda tangent, out, x: jnp.where(to_bits(out) != 0, tangent, 0))

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": _relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_accurate": jax.nn.gelu,  # fairseq's two names for the tanh approximation
    "gelu_fast": jax.nn.gelu,
    "tanh": jnp.tanh,
    "linear": lambda x: x,
}


@dataclasses.dataclass(frozen=True)
class LayerSettings:
    width: int
    heads: int
    hidden: int
    activation: Activation
    dropout: float
    attention_dropout: float
    activation_dropout: float
    numerics: Numerics


def sinusoids(positions: Array, width: int) -> Array:
    """All the sines, then all the cosines, with periods from 2 pi to 20,000 pi."""
    half = width // 2
    rates = np.exp(np.arange(half, dtype=np.float32) * np.float32(-math.log(10000) / max(half - 1, 1)))
    angles = positions[..., None].astype(jnp.float32) * rates
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles), jnp.zeros((*positions.shape, width % 2))], -1)


class Linear(nnx.Module):
    """A weight [out, in], drawn uniformly with variance `gain` / in."""

    def __init__(
        self, inputs: int, outputs: int, numerics: Numerics, rngs: nnx.Rngs, *, gain: float = 1 / 3, bias: bool = True
    ):
        bound = math.sqrt(3 * gain / inputs)
        self.weight = nnx.Param(jax.random.uniform(rngs.params(), (outputs, inputs), minval=-bound, maxval=bound))
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None
        self.numerics = numerics

    def __call__(self, x: Array) -> Array:
        y = project(x.astype(self.numerics.dtype), self.weight[...], self.numerics)
        return keep_rows_spread(y if self.bias is None else y + self.bias[...])


class Attention(nnx.Module):
    """Multi-head attention of a sequence to itself or, with `cross`, to another one."""

    def __init__(self, settings: LayerSettings, rngs: nnx.Rngs, *, cross: bool = False):
        width, numerics = settings.width, settings.numerics
        self.settings = settings
        self.query = Linear(width, width, numerics, rngs, gain=0.5) if cross else None
        self.fused = Linear(width, (2 if cross else 3) * width, numerics, rngs, gain=0.5)  # [query,] key, value
        self.output = Linear(width, width, numerics, rngs, gain=1.0)

    def __call__(
        self, x: Array, source: Array, noise: Noise | None, cache: KeyValues | None, slots: Slots | None
    ) -> tuple[Array, KeyValues | None]:
        settings = self.settings
        if self.query is None:
            parts = jnp.split(self.fused(source), 3, -1)
        else:
            parts = [self.query(x), *jnp.split(self.fused(source), 2, -1)]
        queries, keys, values = (part.reshape(*part.shape[:-1], settings.heads, -1) for part in parts)
        out, cache = attention(
            queries,
            keys,
            values,
            settings.numerics,
            dropout_rate=settings.attention_dropout,
            noise=noise,
            cache=cache,
            slots=slots,
        )
        return self.output(out.reshape(x.shape)), cache


class FeedForward(nnx.Module):
    def __init__(self, settings: LayerSettings, rngs: nnx.Rngs):
        self.settings = settings
        self.expand = Linear(settings.width, settings.hidden, settings.numerics, rngs)
        self.contract = Linear(settings.hidden, settings.width, settings.numerics, rngs)

    def __call__(self, x: Array, noise: Noise | None) -> Array:
        hidden = _ACTIVATIONS[self.settings.activation](self.expand(x).astype(self.settings.numerics.dtype))
        return self.contract(dropout(hidden, self.settings.activation_dropout, noise))


def other_channels(x: Array) -> Array:
    """For each channel, the frames of all the others, interleaved in time. A lone channel gets itself."""
    rows, channels, _, width = x.shape
    others = [jnp.roll(x, -shift, axis=1) for shift in range(1, max(channels, 2))]
    return jnp.stack(others, axis=3).reshape(rows, channels, -1, width)


class TransformerLayer(nnx.Module):
    """Self-attention, optionally attention across channels, and a feed-forward block, each after a norm."""

    def __init__(self, settings: LayerSettings, rngs: nnx.Rngs, *, cross: bool):
        self.settings = settings
        self.self_norm = LayerNorm(settings.width)
        self.self_attention = Attention(settings, rngs)
        self.cross_norm = LayerNorm(settings.width) if cross else None
        self.cross_attention = Attention(settings, rngs, cross=True) if cross else None
        self.feed_forward_norm = LayerNorm(settings.width)
        self.feed_forward = FeedForward(settings, rngs)

    def __call__(
        self, x: Array, noise: Noise | None, cache: LayerCache, slots: Slots | None
    ) -> tuple[Array, LayerCache]:
        rate, noises, updated = self.settings.dropout, iter(split(noise, 6)), {}
        normed = self.self_norm(x)
        change, updated["self"] = self.self_attention(normed, normed, next(noises), cache.get("self"), slots)
        x += dropout(change, rate, next(noises))
        if self.cross_attention is not None and self.cross_norm is not None:
            # dGSLM takes keys and values from the state before the norm.
            others = other_channels(x.astype(self.settings.numerics.dtype))
            change, updated["cross"] = self.cross_attention(
                self.cross_norm(x), others, next(noises), cache.get("cross"), slots
            )
            x += dropout(change, rate, next(noises))
        x += dropout(self.feed_forward(self.feed_forward_norm(x), next(noises)), rate, next(noises))
        return x, {name: entry for name, entry in updated.items() if entry is not None}

    def empty_cache(self, rows: int, channels: int, capacity: int) -> LayerCache:
        settings = self.settings
        sizes = {"self": capacity}
        if self.cross_attention is not None:
            sizes["cross"] = capacity * max(channels - 1, 1)
        heads, width = channels * settings.heads, settings.width // settings.heads
        return {
            name: KeyValues.empty((rows, heads, size, width), settings.numerics.dtype) for name, size in sizes.items()
        }


@jax.jit  # like layers are then traced once
def apply_layer(
    layer: TransformerLayer, x: Array, noise: Noise | None, cache: LayerCache, slots: Slots | None
) -> tuple[Array, LayerCache]:
    return layer(x, noise, cache, slots)


def _recompute(saved: tuple[Any, ...], gradients: tuple[Array, Any]) -> tuple[Any, ...]:
    layer, x, *rest = saved
    # A CPU drops jax.checkpoint's barrier and reuses the first pass. Depending on the gradient prevents that.
    x += 0 * gradients[0][..., :1]
    backward = jax.vjp(lambda layer, x: apply_layer(layer, x, *rest)[0], layer, x)[1]
    return *backward(gradients[0]), *[None] * len(rest)


apply_and_recompute = jax.custom_vjp(apply_layer)
apply_and_recompute.defvjp(lambda *inputs: (apply_layer(*inputs), inputs), _recompute)
