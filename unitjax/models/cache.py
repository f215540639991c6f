"""The key-value cache, and attention over it.

A row's cache is a pool of slots in no particular order. Each query says which slots it sees, so beams
and samples of one prompt share a row, and choosing among them never moves a key.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from unitjax.models.blockwise import Softmax, absorb_keys
from unitjax.models.numerics import from_bits, to_bits

SLOT_BLOCK, SMALL_BLOCK = 256, 32


class Slots(NamedTuple):
    """Where a chunk of frames goes in the cache, and what it attends to."""

    write: Array  # [row, frame]
    visible: Array  # [row, frame, slot]

    def for_keys(self, per_frame: int) -> "Slots":
        """The same, in a cache that has several keys to a frame."""
        write = self.write[..., None] * per_frame + jnp.arange(per_frame)
        return Slots(write.reshape(len(write), -1), jnp.repeat(self.visible, per_frame, -1))


class KeyValues(NamedTuple):
    """One attention's cache, [row, head, slot, d], as `to_bits` gives it."""

    keys: Array
    values: Array

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: Any) -> "KeyValues":
        return cls(to_bits(jnp.zeros(shape, dtype)), to_bits(jnp.zeros(shape, dtype)))

    def write(self, keys: Array, values: Array, slots: Array | None) -> "KeyValues":
        """Stores [row, head, frame, d] in the given slots, or else from slot 0 on."""

        def put(pool: Array, new: Array) -> Array:
            new = to_bits(new)
            if slots is None:
                return lax.dynamic_update_slice_in_dim(pool, new, 0, axis=2)
            return jax.vmap(lambda row, at, x: row.at[:, at].set(x, unique_indices=True))(pool, slots, new)

        return KeyValues(put(self.keys, keys), put(self.values, values))


@functools.partial(jax.jit, static_argnames="platform")
def attend_to_cache(queries: Array, cache: KeyValues, visible: Array, platform: str) -> Array:
    """Scaled queries [row, head, frame, d] over the blocks of slots that are in use."""
    rows, _, capacity, _ = cache.keys.shape
    if capacity < SLOT_BLOCK and (capacity % SMALL_BLOCK or capacity == SMALL_BLOCK):
        softmax = absorb_keys(None, queries, from_bits(cache.keys), from_bits(cache.values), visible[:, None])
        return softmax.weighted / softmax.total
    block = math.gcd(capacity, SLOT_BLOCK if capacity >= SLOT_BLOCK else SMALL_BLOCK)
    group = 1 if platform == "cpu" and block == SLOT_BLOCK else rows  # alone, a large block stays in the core's cache
    # Slots are handed out lowest first, but an old one may lie above those being written.
    filled = jnp.where(visible.any(1), jnp.arange(capacity) // block + 1, 0).reshape(-1, group * capacity).max(1)

    def attend(index: Array) -> Array:
        own = lax.dynamic_slice_in_dim(queries, index * group, group)

        def absorb(j: Array, softmax: Softmax) -> Softmax:
            def part(x: Array) -> Array:
                start = (index * group, 0, j * block, 0)[: x.ndim]
                return lax.dynamic_slice(x, start, (group, x.shape[1], block, *x.shape[3:]))

            keys, values = (from_bits(part(pool)) for pool in cache)
            return absorb_keys(softmax, own, keys, values, part(visible)[:, None])

        softmax = lax.fori_loop(0, filled[index], absorb, Softmax.empty(own.shape))
        return softmax.weighted / softmax.total

    return lax.map(attend, jnp.arange(rows // group)).reshape(queries.shape)
