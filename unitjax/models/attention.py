"""The attention function."""

import jax.numpy as jnp
from jax import Array

from unitjax.backend.plain import Backend
from unitjax.models.cache import KeyValues, Slots
from unitjax.models.dropout import Noise, dropout
from unitjax.sharding import on_own_rows


def attention(
    queries: Array,
    keys: Array,
    values: Array,
    backend: Backend,
    *,
    lengths: Array | None = None,
    dropout_rate: float = 0.0,
    noise: Noise | None = None,
    cache: KeyValues | None = None,
    slots: Slots | None = None,
) -> tuple[Array, KeyValues | None]:
    """Attention over [row, channel, time, head, d]: to a row's first `lengths` keys, or else causal.

    Causal keys may come several to a frame.

    With a cache, the keys and values are stored in it: from its start, or in `slots`, which then also
    say what each query sees.
    """
    rows, channels, time, heads, width = queries.shape
    per_frame = keys.shape[2] // time if lengths is None else 1
    # One mask per head and key, shared by the queries, is the same as dropping values: any kernel can do it.
    values = dropout(values, dropout_rate, noise, (*values.shape[:-1], 1))
    keys, values = keys.astype(backend.dtype), values.astype(backend.dtype)
    if cache is not None and slots is not None:
        slots = slots.for_keys(per_frame)
        cache = cache.write(for_cache(keys, values, backend), slots.write)
        return attend_to_cache(queries, cache, slots.visible, backend), cache
    if cache is not None:
        cache = cache.write(for_cache(keys, values, backend), None)
    sequences = (x.reshape(rows * channels, -1, heads, width) for x in (_scaled(queries, backend), keys, values))
    out = on_own_rows(backend.attend)(*sequences, None if lengths is None else jnp.repeat(lengths, channels))
    return out.reshape(queries.shape), cache


def attend_to_cache(queries: Array, cache: KeyValues, visible: Array, backend: Backend) -> Array:
    """Attention to the `visible` [row, time, slot] keys of a cache, which stays as it is."""
    rows, channels, time, heads, width = queries.shape
    out = backend.attend_to_cache(_heads_first(_scaled(queries, backend)), *cache, visible)
    return out.reshape(rows, channels, heads, time, width).swapaxes(2, 3)


def for_cache(keys: Array, values: Array, backend: Backend) -> KeyValues:
    """Keys and values [row, channel, time, head, d] as a cache holds them."""
    return KeyValues(*(backend.to_cache(_heads_first(x.astype(backend.dtype))) for x in (keys, values)))


def _heads_first(x: Array) -> Array:
    """The layout of a cache."""
    rows, channels, time, heads, width = x.shape
    return x.swapaxes(2, 3).reshape(rows, channels * heads, time, width)


def _scaled(queries: Array, backend: Backend) -> Array:
    return (queries * queries.shape[-1] ** -0.5).astype(backend.dtype)
