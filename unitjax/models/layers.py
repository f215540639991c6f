"""The layers that every model is built from. States are float32 [row, channel, time, width]."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from unitjax.backend.arrays import Taps
from unitjax.backend.plain import Backend
from unitjax.models.attention import attend_to_cache, attention, for_cache
from unitjax.models.cache import KeyValues, Slots
from unitjax.models.dropout import Noise, dropout, split
from unitjax.models.linear import Convolution, Linear, masked, within
from unitjax.models.norm import LayerNorm
from unitjax.options import Activation

LayerCache = dict[str, KeyValues]


def gelu(x: Array) -> Array:
    """JAX's own goes through erfc, at twice the cost."""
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


@dataclasses.dataclass(frozen=True)
class LayerSettings:
    width: int
    heads: int
    hidden: int
    activation: Activation
    dropout: float
    attention_dropout: float
    activation_dropout: float
    backend: Backend
    norm_first: bool = True
    kernel: int = 1  # of the feed-forward block
    drop_attention_output: bool = True


class Sight(NamedTuple):
    """What a layer's frames attend to. The default is their own past."""

    lengths: Array | None = None  # [row]: with these, all of their row's frames
    memory: Array | None = None  # an encoder's states, unless the cache has them
    memory_lengths: Array | None = None


class Attention(nnx.Module):
    """Multi-head attention of a sequence to itself or to another one, of `source_width`."""

    def __init__(self, settings: LayerSettings, rngs: nnx.Rngs, *, source_width: int | None = None):
        width, backend = settings.width, settings.backend
        self.settings = settings
        self.query = Linear(width, width, backend, rngs, gain=0.5) if source_width else None
        parts = 2 if source_width else 3  # [query,] key, value
        self.fused = Linear(source_width or width, parts * width, backend, rngs, gain=0.5)
        self.output = Linear(width, width, backend, rngs, gain=1.0)

    def __call__(
        self,
        x: Array,
        source: Array,
        noise: Noise | None,
        cache: KeyValues | None = None,
        slots: Slots | None = None,
        lengths: Array | None = None,
    ) -> tuple[Array, KeyValues | None]:
        parts = self._heads(self.fused(source))
        queries, keys, values = parts if self.query is None else self._heads(self.query(x)) + parts
        out, cache = attention(
            queries,
            keys,
            values,
            self.settings.backend,
            lengths=lengths,
            dropout_rate=self.settings.attention_dropout,
            noise=noise,
            cache=cache,
            slots=slots,
        )
        return self.output(out.reshape(x.shape)), cache

    def memorize(self, source: Array) -> KeyValues:
        keys, values = self._heads(self.fused(source))
        return for_cache(keys, values, self.settings.backend)

    def recall(self, x: Array, memory: KeyValues, lengths: Array) -> Array:
        """Attention to a source that `memorize` has read."""
        assert self.query is not None
        (queries,), visible = self._heads(self.query(x)), within(lengths, memory.keys.shape[2])[:, None]
        return self.output(attend_to_cache(queries, memory, visible, self.settings.backend).reshape(x.shape))

    def _heads(self, x: Array) -> list[Array]:
        parts = jnp.split(x, x.shape[-1] // self.settings.width, -1)
        return [part.reshape(*part.shape[:-1], self.settings.heads, -1) for part in parts]


class FeedForward(nnx.Module):
    """Two linear maps or, with a kernel above 1, two convolutions."""

    def __init__(self, settings: LayerSettings, rngs: nnx.Rngs):
        def linear(inputs: int, outputs: int) -> Linear:
            if settings.kernel > 1:
                return Convolution(inputs, outputs, Taps(settings.kernel), settings.backend, rngs)
            return Linear(inputs, outputs, settings.backend, rngs)

        self.settings = settings
        self.expand = linear(settings.width, settings.hidden)
        self.contract = linear(settings.hidden, settings.width)

    def __call__(self, x: Array, noise: Noise | None, lengths: Array | None = None) -> Array:
        settings, lengths = self.settings, lengths if self.settings.kernel > 1 else None
        activate = settings.backend.relu if settings.activation == "relu" else _ACTIVATIONS[settings.activation]
        hidden = activate(self.expand(masked(x, lengths)).astype(settings.backend.dtype))
        return self.contract(masked(dropout(hidden, settings.activation_dropout, noise), lengths))


def other_channels(x: Array) -> Array:
    """For each channel, the frames of all the others, interleaved in time. A lone channel gets itself."""
    rows, channels, _, width = x.shape
    others = [jnp.roll(x, -shift, axis=1) for shift in range(1, max(channels, 2))]
    return jnp.stack(others, axis=3).reshape(rows, channels, -1, width)


class TransformerLayer(nnx.Module):
    """Self-attention, optionally a second attention, and a feed-forward block.

    The second attention reads an encoder's states of `source_width` or, without any, the other channels.
    """

    def __init__(self, settings: LayerSettings, rngs: nnx.Rngs, *, source_width: int | None = None):
        self.settings = settings
        self.self_norm = LayerNorm(settings.width, settings.backend)
        self.self_attention = Attention(settings, rngs)
        self.cross_norm = LayerNorm(settings.width, settings.backend) if source_width else None
        self.cross_attention = Attention(settings, rngs, source_width=source_width) if source_width else None
        self.feed_forward_norm = LayerNorm(settings.width, settings.backend)
        self.feed_forward = FeedForward(settings, rngs)

    def __call__(
        self, x: Array, noise: Noise | None, cache: LayerCache, slots: Slots | None, sight: Sight
    ) -> tuple[Array, LayerCache]:
        settings, noises = self.settings, iter(split(noise, 6))
        updated: dict[str, KeyValues | None] = dict(cache)

        def add(x: Array, norm: LayerNorm, block: Callable[[Array, Noise | None], Array], rate: float) -> Array:
            change = block(norm(x) if settings.norm_first else x, next(noises))
            x += dropout(change, rate, next(noises))
            return x if settings.norm_first else norm(x)

        def attend(y: Array, noise: Noise | None) -> Array:
            change, updated["self"] = self.self_attention(y, y, noise, cache.get("self"), slots, sight.lengths)
            return change

        def attend_across(y: Array, noise: Noise | None) -> Array:
            assert self.cross_attention is not None
            if sight.memory is not None:
                return self.cross_attention(y, sight.memory, noise, lengths=sight.memory_lengths)[0]
            if sight.memory_lengths is not None:
                return self.cross_attention.recall(y, cache["memory"], sight.memory_lengths)
            others = other_channels(x.astype(settings.backend.dtype))  # dGSLM reads the state before the norm
            change, updated["cross"] = self.cross_attention(y, others, noise, cache.get("cross"), slots)
            return change

        x = add(x, self.self_norm, attend, settings.dropout if settings.drop_attention_output else 0)
        if self.cross_norm is not None:
            x = add(x, self.cross_norm, attend_across, settings.dropout)
        x = add(
            x, self.feed_forward_norm, functools.partial(self.feed_forward, lengths=sight.lengths), settings.dropout
        )
        return x, {name: entry for name, entry in updated.items() if entry is not None}

    def empty_cache(self, rows: int, channels: int, capacity: int, memory: Array | None = None) -> LayerCache:
        """With nothing of its own sequence yet, but with an encoder's states, if there are any."""
        settings = self.settings

        def pool(size: int) -> KeyValues:
            shape = (rows, channels * settings.heads, size, settings.width // settings.heads)
            return KeyValues(*(settings.backend.to_cache(jnp.zeros(shape)) for _ in KeyValues._fields))

        if self.cross_attention is None:
            return {"self": pool(capacity)}
        if memory is None:
            return {"self": pool(capacity), "cross": pool(capacity * max(channels - 1, 1))}
        return {"self": pool(capacity), "memory": self.cross_attention.memorize(memory)}
