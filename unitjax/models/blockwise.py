"""Causal attention a tile at a time, in plain JAX. It skips masked tiles and recomputes scores going backward.

Axes: g a group of heads, q queries, k keys, d a head's width. Queries come already scaled.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from unitjax.models.numerics import from_bits, product, to_bits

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
    rows, time, heads, _ = queries.shape
    blocks = -(-time // (512 if time > 1024 else 256))
    block = time if blocks == 1 else 16 * -(-time // (16 * blocks))
    group = rows * heads
    if platform == "cpu":
        fitting = max(_CPU_TILE * time // (block * block * keys.shape[1]), 1)
        group = math.gcd(group, 1 << (fitting.bit_length() - 1))
    return _attend(queries, keys, values, _Tiling(rows, time, heads, group, blocks, block))


class _Tiling(NamedTuple):
    rows: int
    time: int
    heads: int
    group: int
    blocks: int
    block: int

    def split(self, x: Array) -> Array:
        """[row, time, head, d] to the bits of [groups, blocks, g, q or k, d]."""
        size = self.block * x.shape[1] // self.time
        x = jnp.pad(to_bits(x), ((0, 0), (0, self.blocks * size - x.shape[1]), (0, 0), (0, 0)))
        return x.swapaxes(1, 2).reshape(-1, self.group, self.blocks, size, x.shape[-1]).swapaxes(1, 2)

    def join(self, bits: Array) -> Array:
        *_, size, width = bits.shape
        x = bits.swapaxes(1, 2).reshape(self.rows, self.heads, -1, width).swapaxes(1, 2)
        return from_bits(x[:, : self.time * size // self.block])


def _causal(query_block: Array, key_block: Array, queries: int, keys: int) -> Array:
    query_frame = (query_block - key_block) * queries + jnp.arange(queries)
    return query_frame[:, None] >= jnp.arange(keys) // (keys // queries)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _attend(queries: Array, keys: Array, values: Array, tiling: _Tiling) -> Array:
    return _forward(queries, keys, values, tiling)[0]


def _forward(queries: Array, keys: Array, values: Array, tiling: _Tiling) -> tuple[Array, tuple[Array, ...]]:
    queries, keys, values = map(tiling.split, (queries, keys, values))
    groups, blocks = queries.shape[:2]

    def query_tile(index: Array) -> tuple[Array, Array]:
        group, i = jnp.divmod(index, blocks)
        own = from_bits(queries[group, i])

        def absorb(j: Array, softmax: Softmax) -> Softmax:
            visible = _causal(i, j, queries.shape[-2], keys.shape[-2])
            return softmax.absorb(own, from_bits(keys[group, j]), from_bits(values[group, j]), visible)

        peak, total, weighted = lax.fori_loop(0, i + 1, absorb, Softmax.empty(own.shape))
        return to_bits((weighted / total).astype(own.dtype)), peak + jnp.log(total)

    tiles = lax.map(query_tile, jnp.arange(groups * blocks))
    out, log_total = (x.reshape(groups, blocks, *x.shape[1:]) for x in tiles)
    out = tiling.join(out)
    return out, (queries, keys, values, log_total, out)


def _backward(tiling: _Tiling, saved: tuple[Array, ...], gradient: Array) -> tuple[Array, ...]:
    dtype = gradient.dtype

    def dot(equation: str, left: Array, right: Array) -> Array:
        return product(equation, left, right, dtype)

    def one_group(arrays: tuple[Array, ...]) -> tuple[Array, ...]:
        queries, keys, values, log_total, drift, gradient = arrays
        # Key and value gradients are built transposed, so that no tile of scores has to be.
        queries_t, gradient_t = queries.swapaxes(-1, -2), gradient.swapaxes(-1, -2)

        def key_tile(d_queries: Array, j: Array) -> tuple[Array, tuple[Array, ...]]:
            key, value = from_bits(keys[j]), from_bits(values[j])

            def add(i: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                d_queries, d_key, d_value = sums
                scores = dot("gqd,gkd->gqk", from_bits(queries[i]), key)
                visible = _causal(i, j, queries.shape[-2], keys.shape[-2])
                weights = jnp.exp(jnp.where(visible, scores, _MASKED) - log_total[i]).astype(dtype)
                d_scores = weights * (dot("gqd,gkd->gqk", from_bits(gradient[i]), value) - from_bits(drift[i]))
                d_query = d_queries[i] + dot("gqk,gkd->gqd", d_scores, key)
                return (
                    lax.dynamic_update_index_in_dim(d_queries, d_query, i, 0),
                    d_key + dot("gdq,gqk->gdk", from_bits(queries_t[i]), d_scores),
                    d_value + dot("gdq,gqk->gdk", from_bits(gradient_t[i]), weights),
                )

            # The barrier keeps this a loop even for one block. Inlined, XLA would swap these products' operands
            # into a form that the CPU cannot run in bfloat16.
            zeros = jnp.zeros(key.swapaxes(-1, -2).shape)
            sums = lax.fori_loop(j, lax.optimization_barrier(tiling.blocks), add, (d_queries, zeros, zeros))
            return sums[0], tuple(to_bits(x.swapaxes(-1, -2).astype(dtype)) for x in sums[1:])

        d_queries, (d_keys, d_values) = lax.scan(key_tile, jnp.zeros(queries.shape), jnp.arange(tiling.blocks))
        return to_bits(d_queries.astype(dtype)), d_keys, d_values

    *inputs, out = saved
    drift = (out.astype(jnp.float32) * gradient).sum(-1, keepdims=True)
    return tuple(map(tiling.join, lax.map(one_group, (*inputs, tiling.split(drift), tiling.split(gradient)))))


_attend.defvjp(_forward, _backward)
