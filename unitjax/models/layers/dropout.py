"""Dropout whose masks depend only on the key and on each row's number in the whole update."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32


class DropoutRng(NamedTuple):
    """The random state of dropout in one training pass: a seed for each row."""

    seeds: UInt32[Array, " B"]

    @classmethod
    def for_rows(cls, key: Array, rows: Int[Array, " B"]) -> "DropoutRng":
        return cls(_scramble(jax.random.bits(key, dtype=jnp.uint32) + _scramble(rows.astype(jnp.uint32))))


def split(rng: DropoutRng | None, count: int) -> list[DropoutRng | None]:
    if rng is None:
        return [None] * count
    return [DropoutRng(_scramble(rng.seeds + np.uint32(0x9E3779B9 * (index + 1) % 2**32))) for index in range(count)]


def keep_mask(rng: DropoutRng, shape: tuple[int, ...], rate: float) -> Bool[Array, "..."]:
    """A mask that is True with probability 1 - rate. Its first axis is the row."""
    places = jnp.arange(math.prod(shape[1:]), dtype=jnp.uint32).reshape(shape[1:])
    seeds = rng.seeds.reshape(-1, *[1] * places.ndim)
    return _scramble(seeds + places * np.uint32(0x9E3779B9)) >= np.uint32(rate * 2**32)


def dropout(
    x: Float[Array, "B ..."], rate: float, rng: DropoutRng | None, mask_shape: tuple[int, ...] | None = None
) -> Float[Array, "B ..."]:
    if rng is None or rate == 0:
        return x
    return jnp.where(keep_mask(rng, mask_shape or x.shape, rate), x * (1 / (1 - rate)), 0)


def _scramble(bits: Array) -> Array:
    """MurmurHash3's 32-bit finaliser. It fuses into its consumer, where threefry costs as much as a layer."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
