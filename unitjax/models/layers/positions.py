"""Ways of telling a model where a frame stands."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

FIRST_POSITION = 2  # fairseq counts positions from just past the padding id
_LONGEST_PERIOD = 10_000  # in units of 2 pi


def sinusoids(positions: Int[Array, "*positions"], width: int) -> Float[Array, "*positions D"]:
    """Embeddings to add to the input: all the sines, then all the cosines, as in fairseq."""
    half, positions = width // 2, positions + FIRST_POSITION
    rates = np.exp(np.arange(half, dtype=np.float32) * np.float32(-math.log(_LONGEST_PERIOD) / max(half - 1, 1)))
    angles = positions[..., None].astype(jnp.float32) * rates
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles), jnp.zeros((*positions.shape, width % 2))], -1)


def rotate(x: Float[Array, "B C T H K"], positions: Int[Array, "#B T"]) -> Float[Array, "B C T H K"]:
    """Rotary positions (arXiv 2104.09864) for queries or keys. Feature i turns together with feature i + K / 2."""
    first, second = jnp.split(x, 2, -1)
    turns_per_frame = _LONGEST_PERIOD ** -np.linspace(0, 1, first.shape[-1], endpoint=False) / (2 * np.pi)
    # Whole turns overflow and are gone, so an angle is as exact after hours of a stream as at its start.
    phases = positions.astype(jnp.int32)[:, None, :, None, None] * np.rint(turns_per_frame * 2**32).astype(np.int32)
    angles = phases.astype(jnp.float32) * (2 * np.pi / 2**32)
    sin, cos = jnp.sin(angles), jnp.cos(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
