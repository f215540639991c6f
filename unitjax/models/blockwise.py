"""Causal attention a block at a time, in plain JAX. It skips masked blocks and recomputes scores going backward.

Axes: g a group of heads, q queries, k keys, d a head's width. Queries come already scaled.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from unitjax.models.numerics import from_bits, product, to_bits

_MASKED = -1e30  # finite, so that a query that sees nothing gives no NaN
_BLOCK = 512
_STRIP = 256  # a block's strips of queries are independent, so two cores can work at once
_CPU_SCORES = 2**18  # as many as stay in a core's cache


class Softmax(NamedTuple):
    """Attention over the keys so far: sums that are relative to the highest score."""

    peak: Array
    total: Array
    weighted: Array

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Softmax":
        column = (*shape[:-1], 1)
        return cls(jnp.full(column, _MASKED, jnp.float32), jnp.zeros(column), jnp.zeros(shape))


def absorb_keys(before: Softmax | None, queries: Array, keys: Array, values: Array, visible: Array | None) -> Softmax:
    scores = _scores(queries, keys, visible)
    peak = scores.max(-1, keepdims=True)
    if before is not None:
        peak = jnp.maximum(peak, before.peak)
    weights = jnp.exp(scores - peak)
    total, weighted = weights.sum(-1, keepdims=True), product("...qk,...kd->...qd", weights, values, values.dtype)
    if before is None:
        return Softmax(peak, total, weighted)
    decay = jnp.exp(before.peak - peak)
    return Softmax(peak, total + before.total * decay, weighted + before.weighted * decay)


def _scores(queries: Array, keys: Array, visible: Array | None) -> Array:
    scores = product("...qd,...kd->...qk", queries, keys, keys.dtype)
    return scores if visible is None else jnp.where(visible, scores, _MASKED)


def blockwise_attention(queries: Array, keys: Array, values: Array, platform: str) -> Array:
    """[row, time, head, d]. There may be several keys to a frame, next to one another."""
    rows, time, heads, _ = queries.shape
    blocks, per_frame = -(-time // _BLOCK), keys.shape[1] // time
    block = time if blocks == 1 else 16 * -(-time // (16 * blocks))
    group = rows * heads
    if platform == "cpu":
        fitting = max(_CPU_SCORES // (min(block, _STRIP) * block * per_frame), 1)
        group = math.gcd(group, 1 << (fitting.bit_length() - 1))
    return _attend(queries, keys, values, _Tiling(rows, time, heads, per_frame, group, blocks, block)).reshape(
        queries.shape
    )


class _Tiling(NamedTuple):
    rows: int
    time: int
    heads: int
    per_frame: int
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

    def strips(self, diagonal: bool) -> list[tuple[slice, slice, Array | None]]:
        """Within a pair of blocks: some queries, the keys that they may see, and their mask."""
        strips = []
        for start in range(0, self.block, _STRIP):
            end = min(start + _STRIP, self.block)
            seen = (end if diagonal else self.block) * self.per_frame
            mask = jnp.arange(start, end)[:, None] >= jnp.arange(seen) // self.per_frame if diagonal else None
            strips.append((slice(start, end), slice(seen), mask))
        return strips


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _attend(queries: Array, keys: Array, values: Array, tiling: _Tiling) -> Array:
    """Gives [row * time, head * d], the very array that the output projection keeps, so that it is stored once."""
    return _forward(queries, keys, values, tiling)[0]


def _forward(queries: Array, keys: Array, values: Array, tiling: _Tiling) -> tuple[Array, tuple[Array, ...]]:
    dtype = queries.dtype
    queries, keys, values = map(tiling.split, (queries, keys, values))

    def query_block(index: Array) -> tuple[Array, Array]:
        group, i = jnp.divmod(index, tiling.blocks)
        own = queries[group, i]

        def absorb(j: Array, softmaxes: Sequence[Softmax | None], diagonal: bool = False) -> list[Softmax]:
            key, value = keys[group, j], values[group, j]
            return [
                absorb_keys(softmax, from_bits(own[:, rows]), from_bits(key[:, seen]), from_bits(value[:, seen]), mask)
                for softmax, (rows, seen, mask) in zip(softmaxes, tiling.strips(diagonal), strict=True)
            ]

        softmaxes = absorb(i, [None] * -(-tiling.block // _STRIP), diagonal=True)
        if tiling.blocks > 1:
            softmaxes = lax.fori_loop(0, i, absorb, softmaxes)
        out = [to_bits((weighted / total).astype(dtype)) for _, total, weighted in softmaxes]
        return jnp.concatenate(out, 1), jnp.concatenate([peak + jnp.log(total) for peak, total, _ in softmaxes], 1)

    results = lax.map(query_block, jnp.arange(len(queries) * tiling.blocks))
    out, log_total = (x.reshape(-1, tiling.blocks, *x.shape[1:]) for x in results)
    out = tiling.join(out).reshape(tiling.rows * tiling.time, -1)
    return out, (queries, keys, values, log_total, out)


def _backward(tiling: _Tiling, saved: tuple[Array, ...], gradient: Array) -> tuple[Array, ...]:
    *inputs, log_total, out = saved
    by_head = (tiling.rows, tiling.time, tiling.heads, -1)
    drift = (out.astype(jnp.float32) * gradient).reshape(by_head).sum(-1, keepdims=True)
    fixed = (log_total, from_bits(tiling.split(drift)), tiling.split(gradient.reshape(by_head)))

    def overwrite(group: Array, arrays: tuple[Array, ...]) -> tuple[Array, ...]:
        """Each group's gradients take the place of its inputs, which nothing needs any more."""
        results = _group_gradients(tiling, *(x[group] for x in (*arrays, *fixed)))
        return tuple(lax.dynamic_update_index_in_dim(x, new, group, 0) for x, new in zip(arrays, results, strict=True))

    return tuple(map(tiling.join, lax.fori_loop(0, len(log_total), overwrite, tuple(inputs))))


def _group_gradients(tiling: _Tiling, *arrays: Array) -> tuple[Array, ...]:
    """The gradients of keys and values are built transposed, so that no block of scores has to be."""
    queries, keys, values, log_total, drift, gradient = arrays
    queries_t, gradient_t = queries.swapaxes(-1, -2), gradient.swapaxes(-1, -2)
    dtype = from_bits(queries).dtype
    dot = functools.partial(product, dtype=dtype)

    def key_block(d_queries: Array, j: Array) -> tuple[Array, tuple[Array, ...]]:
        def add(i: Array, sums: tuple[Array, ...], diagonal: bool = False) -> tuple[Array, ...]:
            d_queries, d_key, d_value = sums
            d_query = []
            for rows, seen, mask in tiling.strips(diagonal):
                key, value = from_bits(keys[j][:, seen]), from_bits(values[j][:, seen])
                scores = _scores(from_bits(queries[i][:, rows]), key, mask)
                weights = jnp.exp(scores - log_total[i][:, rows]).astype(dtype)
                d_weights = dot("gqd,gkd->gqk", from_bits(gradient[i][:, rows]), value)
                d_scores = weights * (d_weights - drift[i][:, rows])
                d_query.append(dot("gqk,gkd->gqd", d_scores, key))
                unseen = ((0, 0), (0, 0), (0, keys.shape[-2] - seen.stop))
                d_key += jnp.pad(dot("gdq,gqk->gdk", from_bits(queries_t[i][..., rows]), d_scores), unseen)
                d_value += jnp.pad(dot("gdq,gqk->gdk", from_bits(gradient_t[i][..., rows]), weights), unseen)
            d_queries = lax.dynamic_update_index_in_dim(d_queries, d_queries[i] + jnp.concatenate(d_query, 1), i, 0)
            return d_queries, d_key, d_value

        zeros = jnp.zeros(keys[0].swapaxes(-1, -2).shape)
        sums = add(j, (d_queries, zeros, zeros), diagonal=True)
        if tiling.blocks > 1:
            sums = lax.fori_loop(j + 1, tiling.blocks, add, sums)
        return sums[0], tuple(to_bits(x.astype(dtype)) for x in sums[1:])

    d_queries, transposed = lax.scan(key_block, jnp.zeros(queries.shape), jnp.arange(tiling.blocks))
    return to_bits(d_queries.astype(dtype)), *(x.swapaxes(-1, -2) for x in transposed)


_attend.defvjp(_forward, _backward)
