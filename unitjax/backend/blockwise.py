"""Attention a block at a time, in plain JAX. It skips masked blocks and recomputes scores going backward.

Axes: g a group of heads, q queries, k keys, d a head's width. Queries come already scaled.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from unitjax.backend.arrays import from_bits, product, row_sums, to_bits

_MASKED = -1e30  # finite, so that a query that sees nothing gives no NaN
_BLOCK = 512
_STRIP = 256  # a block's strips of queries are independent, so two cores can work at once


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
    scores = masked_scores(queries, keys, visible)
    peak = scores.max(-1, keepdims=True)
    if before is not None:
        peak = jnp.maximum(peak, before.peak)
    weights = jnp.exp(scores - peak)
    total, weighted = weights.sum(-1, keepdims=True), product("...qk,...kd->...qd", weights, values, values.dtype)
    if before is None:
        return Softmax(peak, total, weighted)
    decay = jnp.exp(before.peak - peak)
    return Softmax(peak, total + before.total * decay, weighted + before.weighted * decay)


def masked_scores(queries: Array, keys: Array, visible: Array | None) -> Array:
    scores = product("...qd,...kd->...qk", queries, keys, keys.dtype)
    return scores if visible is None else jnp.where(visible, scores, _MASKED)


def blockwise_attention(
    queries: Array, keys: Array, values: Array, lengths: Array | None, most_scores: int | None = None
) -> Array:
    """[row, time, head, d]. Queries see a row's first `lengths` keys or, without lengths, those up to their own frame.

    In the causal case there may be several keys to a frame, next to one another. With `most_scores`, only as many
    heads are taken at a time as have that many scores in a block.
    """
    rows, time, heads, _ = queries.shape
    of_queries = _Blocks.covering(time)
    if lengths is None:
        of_keys = _Blocks(keys.shape[1], of_queries.count, of_queries.size * keys.shape[1] // time)
    else:
        of_keys = _Blocks.covering(keys.shape[1])
    group = rows * heads
    if most_scores:
        group = fitting_divisor(group, most_scores // (min(of_queries.size, _STRIP) * of_keys.size))
    if lengths is not None:
        lengths = jnp.repeat(lengths, heads).reshape(-1, group, 1, 1)
    return _attend(queries, keys, values, lengths, _Tiling(rows, heads, group, of_queries, of_keys)).reshape(
        queries.shape
    )


def fitting_divisor(number: int, limit: int) -> int:
    return next(size for size in range(max(min(number, limit), 1), 0, -1) if number % size == 0)


class _Blocks(NamedTuple):
    time: int
    count: int  # type: ignore[assignment]
    size: int

    @classmethod
    def covering(cls, time: int) -> "_Blocks":
        count = -(-time // _BLOCK)
        return cls(time, count, time if count == 1 else 16 * -(-time // (16 * count)))


class _Tiling(NamedTuple):
    rows: int
    heads: int
    group: int
    queries: _Blocks
    keys: _Blocks

    def split(self, x: Array, blocks: _Blocks) -> Array:
        """[row, time, head, d] to the bits of [groups, blocks, g, q or k, d]."""
        x = jnp.pad(to_bits(x), ((0, 0), (0, blocks.count * blocks.size - blocks.time), (0, 0), (0, 0)))
        return x.swapaxes(1, 2).reshape(-1, self.group, blocks.count, blocks.size, x.shape[-1]).swapaxes(1, 2)

    def join(self, bits: Array, blocks: _Blocks) -> Array:
        x = bits.swapaxes(1, 2).reshape(self.rows, self.heads, -1, bits.shape[-1]).swapaxes(1, 2)
        return from_bits(x[:, : blocks.time])

    def strips(self, j: Array, lengths: Array | None, diagonal: bool) -> list[tuple[slice, slice, Array | None]]:
        """Within a block of queries and key block `j`: some queries, the keys that they may see, and their mask."""
        strips = []
        for start in range(0, self.queries.size, _STRIP):
            end, seen, mask = min(start + _STRIP, self.queries.size), self.keys.size, None
            if lengths is not None:
                mask = j * seen + jnp.arange(seen) < lengths
            elif diagonal:
                per_frame = self.keys.size // self.queries.size
                seen = end * per_frame
                mask = jnp.arange(start, end)[:, None] >= jnp.arange(seen) // per_frame
            strips.append((slice(start, end), slice(seen), mask))
        return strips


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _attend(queries: Array, keys: Array, values: Array, lengths: Array | None, tiling: _Tiling) -> Array:
    """Gives [row * time, head * d], the very array that the output projection keeps, so that it is stored once."""
    return _forward(queries, keys, values, lengths, tiling)[0]


def _forward(
    queries: Array, keys: Array, values: Array, lengths: Array | None, tiling: _Tiling
) -> tuple[Array, tuple[Any, ...]]:
    dtype, blocks = queries.dtype, tiling.queries.count
    queries = tiling.split(queries, tiling.queries)
    keys, values = tiling.split(keys, tiling.keys), tiling.split(values, tiling.keys)

    def query_block(index: Array) -> tuple[Array, Array]:
        group, i = jnp.divmod(index, blocks)
        own, own_lengths = queries[group, i], None if lengths is None else lengths[group]

        def absorb(j: Any, softmaxes: Sequence[Softmax | None], diagonal: bool = False) -> list[Softmax]:
            key, value = keys[group, j], values[group, j]
            return [
                absorb_keys(softmax, from_bits(own[:, rows]), from_bits(key[:, seen]), from_bits(value[:, seen]), mask)
                for softmax, (rows, seen, mask) in zip(softmaxes, tiling.strips(j, own_lengths, diagonal), strict=True)
            ]

        last = i if lengths is None else tiling.keys.count - 1
        softmaxes = absorb(last, [None] * -(-tiling.queries.size // _STRIP), diagonal=True)
        if tiling.keys.count > 1:
            softmaxes = lax.fori_loop(0, last, absorb, softmaxes)
        out = [to_bits((weighted / total).astype(dtype)) for _, total, weighted in softmaxes]
        return jnp.concatenate(out, 1), jnp.concatenate([peak + jnp.log(total) for peak, total, _ in softmaxes], 1)

    results = lax.map(query_block, jnp.arange(len(queries) * blocks))
    out, log_total = (x.reshape(-1, blocks, *x.shape[1:]) for x in results)
    out = tiling.join(out, tiling.queries).reshape(tiling.rows * tiling.queries.time, -1)
    return out, (queries, keys, values, lengths, log_total, out)


def _backward(tiling: _Tiling, saved: tuple[Any, ...], gradient: Array) -> tuple[Array | None, ...]:
    *inputs, lengths, log_total, out = saved
    by_head = (tiling.rows, tiling.queries.time, tiling.heads, -1)
    row_terms = row_sums((out.astype(jnp.float32) * gradient).reshape(by_head))
    row_terms, gradient = (tiling.split(x, tiling.queries) for x in (row_terms, gradient.reshape(by_head)))
    fixed = (lengths, log_total, from_bits(row_terms), gradient)

    def overwrite(group: Array, arrays: tuple[Array, ...]) -> tuple[Array, ...]:
        """Each group's gradients take the place of its inputs, which nothing needs any more."""
        results = _group_gradients(tiling, *jax.tree.map(lambda x: x[group], (*arrays, *fixed)))
        return tuple(lax.dynamic_update_index_in_dim(x, new, group, 0) for x, new in zip(arrays, results, strict=True))

    gradients = lax.fori_loop(0, len(log_total), overwrite, tuple(inputs))
    return *map(tiling.join, gradients, (tiling.queries, tiling.keys, tiling.keys)), None


def _group_gradients(tiling: _Tiling, *arrays: Any) -> tuple[Array, ...]:
    """The gradients of keys and values are built transposed, so that no block of scores has to be."""
    queries, keys, values, lengths, log_total, row_terms, gradient = arrays
    queries_t, gradient_t = queries.swapaxes(-1, -2), gradient.swapaxes(-1, -2)
    dtype = from_bits(queries).dtype
    dot = functools.partial(product, dtype=dtype)

    def key_block(d_queries: Array, j: Array) -> tuple[Array, tuple[Array, ...]]:
        def add(i: Any, sums: tuple[Array, ...], diagonal: bool = False) -> tuple[Array, ...]:
            d_queries, d_key, d_value = sums
            d_query = []
            for rows, seen, mask in tiling.strips(j, lengths, diagonal):
                key, value = from_bits(keys[j][:, seen]), from_bits(values[j][:, seen])
                scores = masked_scores(from_bits(queries[i][:, rows]), key, mask)
                weights = jnp.exp(scores - log_total[i][:, rows]).astype(dtype)
                d_weights = dot("gqd,gkd->gqk", from_bits(gradient[i][:, rows]), value)
                d_scores = weights * (d_weights - row_terms[i][:, rows])
                d_query.append(dot("gqk,gkd->gqd", d_scores, key))
                unseen = ((0, 0), (0, 0), (0, keys.shape[-2] - seen.stop))
                d_key += jnp.pad(dot("gdq,gqk->gdk", from_bits(queries_t[i][..., rows]), d_scores), unseen)
                d_value += jnp.pad(dot("gdq,gqk->gdk", from_bits(gradient_t[i][..., rows]), weights), unseen)
            d_queries = lax.dynamic_update_index_in_dim(d_queries, d_queries[i] + jnp.concatenate(d_query, 1), i, 0)
            return d_queries, d_key, d_value

        zeros = jnp.zeros(keys[0].swapaxes(-1, -2).shape)
        first = j if lengths is None else 0
        sums = add(first, (d_queries, zeros, zeros), diagonal=True)
        if tiling.queries.count > 1:
            sums = lax.fori_loop(first + 1, tiling.queries.count, add, sums)
        return sums[0], tuple(to_bits(x.astype(dtype)) for x in sums[1:])

    d_queries, transposed = lax.scan(key_block, jnp.zeros(queries.shape), jnp.arange(tiling.keys.count))
    return to_bits(d_queries.astype(dtype)), *(x.swapaxes(-1, -2) for x in transposed)


_attend.defvjp(_forward, _backward)
