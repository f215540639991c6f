"""Multi-head attention, with and without a cache."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from unitjax.backend.plain import Backend
from unitjax.backend.sharding import on_own_rows
from unitjax.models.layers.cache import KeyValues
from unitjax.models.layers.context import BlockSettings, Context, States
from unitjax.models.layers.dropout import dropout
from unitjax.models.layers.linear import Linear, within
from unitjax.models.layers.norm import NormClass

Heads = Float[Array, "B C T H K"]
PositionEncoding = Callable[[Heads, Int[Array, "#B T"]], Heads]


class Attention(nnx.Module):
    """Multi-head attention of a sequence to itself or to another one, of `source_width`."""

    def __init__(
        self,
        settings: BlockSettings,
        rngs: nnx.Rngs,
        *,
        source_width: int | None = None,
        positions: PositionEncoding | None = None,
        head_norm: NormClass | None = None,
    ):
        width, backend = settings.width, settings.backend
        self.settings, self.encode_positions = settings, positions
        self.query = Linear(width, width, backend, rngs, gain=0.5) if source_width else None
        parts = 2 if source_width else 3  # [query,] key, value
        self.fused = Linear(source_width or width, parts * width, backend, rngs, gain=0.5)
        self.output = Linear(width, width, backend, rngs, gain=1.0)
        self.head_norm = head_norm(width // settings.heads, backend) if head_norm else None

    def __call__(
        self, x: States, source: Float[Array, "B C S D"], context: Context, cache: KeyValues | None = None
    ) -> tuple[States, KeyValues | None]:
        """The attention's output, and the cache with the source's keys and values added."""
        parts = self._split_heads(self.fused(source))
        queries, keys, values = parts if self.query is None else self._split_heads(self.query(x)) + parts
        positions = key_positions = context.positions
        if positions is not None:  # other channels give several keys to a frame
            key_positions = jnp.repeat(positions, keys.shape[2] // queries.shape[2], 1)
        queries, keys = self.prepare(queries, positions), self.prepare(keys, key_positions)
        out, cache = attend(
            queries, keys, values, self.settings.backend, context, self.settings.attention_dropout, cache
        )
        return self.output(out.reshape(x.shape)), cache

    def prepare(self, x: Heads, positions: Int[Array, "#B T"] | None) -> Heads:
        """Queries or keys as they are compared. Attention to an encoder has no `positions`."""
        x = x if self.head_norm is None else self.head_norm(x)
        return x if self.encode_positions is None or positions is None else self.encode_positions(x, positions)

    def cache_memory(self, memory: Float[Array, "B 1 S D"]) -> KeyValues:
        """The keys and values of an encoder's states, computed once for all steps of decoding."""
        keys, values = self._split_heads(self.fused(memory))
        return _for_cache(self.prepare(keys, None), values, self.settings.backend)

    def attend_to_memory(self, x: States, memory: KeyValues, lengths: Int[Array, " B"]) -> States:
        """Attention to the result of `cache_memory`."""
        assert self.query is not None
        (queries,), visible = self._split_heads(self.query(x)), within(lengths, memory.keys.shape[2])[:, None]
        out = _attend_to_cache(self.prepare(queries, None), memory, visible, self.settings.backend)
        return self.output(out.reshape(x.shape))

    def _split_heads(self, x: Float[Array, "B C T fused"]) -> list[Heads]:
        parts = jnp.split(x, x.shape[-1] // self.settings.width, -1)
        return [part.reshape(*part.shape[:-1], self.settings.heads, -1) for part in parts]


def attend(
    queries: Heads,
    keys: Float[Array, "B C S H K"],
    values: Float[Array, "B C S H K"],
    backend: Backend,
    context: Context,
    dropout_rate: float = 0.0,
    cache: KeyValues | None = None,
) -> tuple[Heads, KeyValues | None]:
    """Scaled dot-product attention: to the first `context.lengths` keys of a row, or else causal.

    Causal keys may come several to a frame. With a cache, the keys and values are stored in it: from its start, or in
    `context.slots`, which then also say what each query sees.
    """
    (rows, channels, time, heads, width), lengths = queries.shape, context.lengths
    # One mask per head and key, shared by the queries, is the same as dropping values: any kernel can do it.
    values = dropout(values, dropout_rate, context.rng, (*values.shape[:-1], 1))
    keys, values = keys.astype(backend.dtype), values.astype(backend.dtype)
    if cache is not None and context.slots is not None:
        slots = context.slots.for_keys(keys.shape[2] // time)
        cache = cache.write(_for_cache(keys, values, backend), slots.write)
        return _attend_to_cache(queries, cache, slots.visible, backend), cache
    if cache is not None:
        cache = cache.write(_for_cache(keys, values, backend), None)
    sequences = (x.reshape(rows * channels, -1, heads, width) for x in (_scaled(queries, backend), keys, values))
    out = on_own_rows(backend.attend)(*sequences, None if lengths is None else jnp.repeat(lengths, channels))
    return out.reshape(queries.shape), cache


def _attend_to_cache(queries: Heads, cache: KeyValues, visible: Bool[Array, "B T S"], backend: Backend) -> Heads:
    rows, channels, time, heads, width = queries.shape
    out = backend.attend_to_cache(_heads_first(_scaled(queries, backend)), *cache, visible)
    return out.reshape(rows, channels, heads, time, width).swapaxes(2, 3)


def _for_cache(keys: Heads, values: Heads, backend: Backend) -> KeyValues:
    return KeyValues(*(backend.to_cache(_heads_first(x.astype(backend.dtype))) for x in (keys, values)))


def _heads_first(x: Heads) -> Float[Array, "B C*H T K"]:
    rows, channels, time, heads, width = x.shape
    return x.swapaxes(2, 3).reshape(rows, channels * heads, time, width)


def _scaled(queries: Heads, backend: Backend) -> Heads:
    return (queries * queries.shape[-1] ** -0.5).astype(backend.dtype)
