"""The key-value cache.

A row's cache is a pool of slots in no particular order. Each query says which slots it sees, so beams
and samples of one prompt share a row, and choosing among them never moves a key.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, Shaped

from unitjax.backend.cpu import SLOT_BLOCK


def ring_size(window: int, chunk: int) -> int:
    """The slots of a ring in which each frame of a `chunk` finds the `window` latest frames."""
    return -(-(window + chunk) // SLOT_BLOCK) * SLOT_BLOCK


class Slots(NamedTuple):
    """Where a chunk of frames goes in the cache, and what it attends to."""

    write: Int[Array, "B T"]
    visible: Bool[Array, "B T S"]

    @classmethod
    def in_ring(cls, times: Int[Array, "B T"], size: int, window: Array | int) -> "Slots":
        """Frame t goes in slot t, counting round, and sees the `window` latest frames with itself."""
        ages = (times[..., None] - jnp.arange(size)) % size
        return cls(times % size, ages < jnp.minimum(window, times[..., None] + 1))

    def for_keys(self, per_frame: int) -> "Slots":
        """These slots in a cache that has several keys to a frame."""
        write = self.write[..., None] * per_frame + jnp.arange(per_frame)
        return Slots(write.reshape(len(write), -1), jnp.repeat(self.visible, per_frame, -1))


class KeyValues(NamedTuple):
    """One attention's cached keys and values, in the form that `Backend.to_cache` gives them."""

    keys: Shaped[Array, "B C*H S K"]
    values: Shaped[Array, "B C*H S K"]

    def write(self, entries: "KeyValues", slots: Int[Array, "B T"] | None) -> "KeyValues":
        """Stores T new entries in the given slots, or else from slot 0 on."""

        def put(pool: Array, new: Array) -> Array:
            if slots is None:
                return lax.dynamic_update_slice_in_dim(pool, new, 0, axis=2)
            return jax.vmap(lambda row, at, x: row.at[:, at].set(x, unique_indices=True))(pool, slots, new)

        return KeyValues(*map(put, self, entries))


LayerCache = dict[str, KeyValues]  # by attention: "self", and "cross" or "memory"
