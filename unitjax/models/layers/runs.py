"""Embeddings of a channel's latest runs (repeats of one unit).

Attention is slow to learn to count frames, and to skip over repeats to the units before them.

Axes: B rows, C channels, T frames, N earlier frames, R runs, D width.
"""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int

from unitjax.models.layers.cache import KeyValues
from unitjax.models.layers.context import Context, States
from unitjax.models.layers.linear import table

LOOK_BACK = 128  # frames
_EXACT, _STEP = 32, 4  # longer runs share an embedding with their neighbours
_LENGTHS = _EXACT + (LOOK_BACK - _EXACT) // _STEP + 1


class RunEmbedding(nnx.Module):
    """Embeds how long each frame's run has lasted so far, and the units and lengths of the runs before it."""

    def __init__(self, runs: int, vocabulary: int, width: int, rngs: nnx.Rngs):
        self.runs, self.vocabulary = runs, vocabulary
        self.lengths = table(runs * _LENGTHS, width, rngs)
        self.units = table((runs - 1) * vocabulary, width, rngs) if runs > 1 else None

    def __call__(
        self, tokens: Int[Array, "B C T"], context: Context, cache: KeyValues | None
    ) -> tuple[States, KeyValues | None]:
        """The sum of the embeddings, and the cache with these tokens added. Its keys are their positions."""
        time, slots = tokens.shape[-1], context.slots
        positions = jnp.arange(time) if context.positions is None else context.positions
        positions = jnp.broadcast_to(positions, (len(tokens), time))
        if cache is not None:
            cache = cache.write(KeyValues(positions[:, None], tokens), slots.write if slots else None)
        if cache is not None and slots is not None:
            earlier = cache.values[:, :, None]
            ages = jnp.where(slots.visible, positions[..., None] - cache.keys, LOOK_BACK)
        else:
            times = jnp.arange(time)[:, None] - jnp.arange(LOOK_BACK)
            earlier = jnp.asarray(tokens)[:, :, times.clip(0)]
            ages = jnp.where(times < 0, LOOK_BACK, jnp.arange(LOOK_BACK))[None]
        units, lengths = latest_runs(earlier, ages[:, None], self.runs)

        buckets = jnp.minimum(lengths, _EXACT + (lengths - _EXACT).clip(0) // _STEP)
        total = self.lengths[...][buckets + _LENGTHS * np.arange(self.runs)].sum(-2)
        if self.units is not None:
            total += self.units[...][units[..., 1:] + self.vocabulary * np.arange(self.runs - 1)].sum(-2)
        return total / self.runs**0.5, cache

    def empty_cache(self, rows: int, channels: int, slots: int) -> KeyValues:
        return KeyValues(jnp.zeros((rows, 1, slots), jnp.int32), jnp.zeros((rows, channels, slots), jnp.int32))


def latest_runs(
    tokens: Int[Array, "B C #T N"], ages: Int[Array, "#B 1 T N"], runs: int
) -> tuple[Int[Array, "B C T R"], Int[Array, "B C T R"]]:
    """The units and lengths of the latest runs, from tokens in any order and how many frames back each one lies.

    Nothing is seen from `LOOK_BACK` frames back on. A run that is not seen has unit 0 and length 0.
    """
    seen = (ages < LOOK_BACK).sum(-1, keepdims=True)
    start, units, lengths = jnp.zeros_like(seen), [], []
    for _ in range(runs):
        unit = jnp.where((ages == start) & (start < seen), tokens, 0).max(-1, keepdims=True)
        end = jnp.minimum(jnp.where((ages > start) & (tokens != unit), ages, LOOK_BACK).min(-1, keepdims=True), seen)
        units.append(unit)
        lengths.append(end - start)
        start = end
    return jnp.concatenate(units, -1), jnp.concatenate(lengths, -1)
