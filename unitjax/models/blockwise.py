"""Causal attention a tile at a time, in plain JAX. It skips masked tiles and recomputes scores going backward.

Axes: g a group of heads, q queries, k keys, d a head's width. Queries come already scaled.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from unitjax.models.numerics import product

_MASKED = -1e30  # finite, so that a query that sees nothing gives no NaN
_CPU_TILE = 2**18  # scores that stay in a core's cache


class Softmax(NamedTuple):
    """Attention over the keys so far: sums that are relative to the highest score."""

    peak: Array
    total: Array
    weighted: Array

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Softmax":
        column = (*shape[:-1], 1)
        return cls(jnp.full(column, _MASKED, jnp.float32), jnp.zeros(column), jnp.zeros(shape))

    def absorb(self, queries: Array, keys: Array, values: Array, visible: Array) -> "Softmax":
        scores = jnp.where(visible, product("...qd,...kd->...qk", queries, keys, keys.dtype), _MASKED)
        peak = jnp.maximum(self.peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - peak), jnp.exp(self.peak - peak)
        weighted = product("...qk,...kd->...qd", weights, values, values.dtype)
        return Softmax(peak, self.total * decay + weights.sum(-1, keepdims=True), self.weighted * decay + weighted)


def blockwise_attention(queries: Array, keys: Array, values: Array, platform: str) -> Array:
    """[row, time, head, d]. There may be several keys to a frame, next to one another."""
    rows, time, heads, width = queries.shape
    per_frame = keys.shape[1] // time
    blocks = -(-time // (512 if time > 1024 else 256))
    block = time if blocks == 1 else 16 * -(-time // (16 * blocks))
    group = rows * heads
    if platform == "cpu":
        fitting = max(_CPU_TILE // (block * block * per_frame), 1)
        group = math.gcd(group, 1 << (fitting.bit_length() - 1))

    def tiled(x: Array, size: int) -> Array:
        x = jnp.pad(x, ((0, 0), (0, blocks * size - x.shape[1]), (0, 0), (0, 0)))
        return x.transpose(0, 2, 1, 3).reshape(-1, group, blocks, size, width).swapaxes(1, 2)

    out = _attend(tiled(queries, block), tiled(keys, block * per_frame), tiled(values, block * per_frame))
    return out.swapaxes(1, 2).reshape(rows, heads, -1, width).transpose(0, 2, 1, 3)[:, :time]


def _causal(query_block: Array, key_block: Array, queries: int, keys: int) -> Array:
    query_frame = (query_block - key_block) * queries + jnp.arange(queries)
    return query_frame[:, None] >= jnp.arange(keys) // (keys // queries)


@jax.custom_vjp
def _attend(queries: Array, keys: Array, values: Array) -> Array:
    """Each array is [groups, blocks, g, q or k, d]."""
    return _forward(queries, keys, values)[0]


@jax.jit
def _forward(queries: Array, keys: Array, values: Array) -> tuple[Array, tuple[Array, ...]]:
    groups, blocks = queries.shape[:2]

    def query_tile(index: Array) -> tuple[Array, Array]:
        group, i = jnp.divmod(index, blocks)
        own = queries[group, i]

        def absorb(j: Array, softmax: Softmax) -> Softmax:
            visible = _causal(i, j, queries.shape[-2], keys.shape[-2])
            return softmax.absorb(own, keys[group, j], values[group, j], visible)

        peak, total, weighted = lax.fori_loop(0, i + 1, absorb, Softmax.empty(own.shape))
        return (weighted / total).astype(queries.dtype), peak + jnp.log(total)

    out, log_total = (x.reshape(groups, blocks, *x.shape[1:]) for x in lax.map(query_tile, jnp.arange(groups * blocks)))
    return out, (queries, keys, values, out, log_total)


@jax.jit
def _backward(saved: tuple[Array, ...], gradient: Array) -> tuple[Array, ...]:
    dtype = gradient.dtype
    dot = functools.partial(product, dtype=dtype)

    def one_group(arrays: tuple[Array, ...]) -> tuple[Array, ...]:
        queries, keys, values, out, log_total, gradient = arrays
        blocks = len(queries)
        drift = (out.astype(jnp.float32) * gradient).sum(-1, keepdims=True)
        # Key and value gradients are built transposed, so that no tile of scores has to be.
        queries_t, gradient_t = queries.swapaxes(-1, -2), gradient.swapaxes(-1, -2)

        def key_tile(d_queries: Array, j: Array) -> tuple[Array, tuple[Array, ...]]:
            key, value = keys[j], values[j]

            def add(i: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                d_queries, d_key, d_value = sums
                visible = _causal(i, j, queries.shape[-2], keys.shape[-2])
                weights = jnp.exp(jnp.where(visible, dot("gqd,gkd->gqk", queries[i], key), _MASKED) - log_total[i])
                d_scores = weights * (dot("gqd,gkd->gqk", gradient[i], value) - drift[i])
                d_query = d_queries[i] + dot("gqk,gkd->gqd", d_scores, key)
                return (
                    lax.dynamic_update_index_in_dim(d_queries, d_query, i, 0),
                    d_key + dot("gdq,gqk->gdk", queries_t[i], d_scores),
                    d_value + dot("gdq,gqk->gdk", gradient_t[i], weights),
                )

            zeros = jnp.zeros(key.swapaxes(-1, -2).shape)
            d_queries, *transposed = lax.fori_loop(j, blocks, add, (d_queries, zeros, zeros))
            return d_queries, tuple(x.swapaxes(-1, -2) for x in transposed)

        d_queries, (d_keys, d_values) = lax.scan(key_tile, jnp.zeros(queries.shape), jnp.arange(blocks))
        return d_queries.astype(dtype), d_keys.astype(dtype), d_values.astype(dtype)

    return lax.map(one_group, (*saved, gradient))


_attend.defvjp(_forward, _backward)
