"""A stack of layers with its positions and norms: the body of every encoder and decoder."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from unitjax.backend.plain import Backend
from unitjax.models.cache import Slots
from unitjax.models.dropout import Noise, dropout, split
from unitjax.models.layers import LayerCache, Sight
from unitjax.models.linear import table
from unitjax.models.norm import LayerNorm

FIRST_POSITION = 2  # fairseq counts positions from just past the padding id


@dataclasses.dataclass(frozen=True)
class StackSettings:
    width: int
    depth: int
    dropout: float = 0.0  # on the input
    scale_input: bool = False  # by the square root of the width
    positions: Literal["sinusoids", "none"] | int = "none"  # or how many to learn
    input_norm: bool = False
    final_norm: bool = False
    recompute: bool = False


def position_setting(learned: bool, absent: bool, count: int) -> Literal["sinusoids", "none"] | int:
    return "none" if absent else count if learned else "sinusoids"


def sinusoids(positions: Array, width: int) -> Array:
    """All the sines, then all the cosines, with periods from 2 pi to 20,000 pi."""
    half, positions = width // 2, positions + FIRST_POSITION
    rates = np.exp(np.arange(half, dtype=np.float32) * np.float32(-math.log(10000) / max(half - 1, 1)))
    angles = positions[..., None].astype(jnp.float32) * rates
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles), jnp.zeros((*positions.shape, width % 2))], -1)


class Stack(nnx.Module):
    def __init__(
        self, settings: StackSettings, make_layer: Callable[[int], nnx.Module], backend: Backend, rngs: nnx.Rngs
    ):
        self.settings, self.backend, width = settings, backend, settings.width
        self.positions = table(settings.positions, width, rngs) if isinstance(settings.positions, int) else None
        self.embedding_norm = LayerNorm(width, backend) if settings.input_norm else None
        self.layers: nnx.List[Any] = nnx.List(map(make_layer, range(settings.depth)))
        self.final_norm = LayerNorm(width, backend) if settings.final_norm else None

    def states(
        self,
        x: Array,
        noise: Noise | None = None,
        sight: Sight | None = None,
        *,
        positions: Array | None = None,
        cache: list[LayerCache] | None = None,
        slots: Slots | None = None,
    ) -> tuple[list[Array], list[LayerCache]]:
        """The first layer's input and every layer's output, from `x` at `positions` [row, time]; and the new cache."""
        settings, (input_noise, *noises) = self.settings, split(noise, 1 + len(self.layers))
        positions = jnp.arange(x.shape[2])[None] if positions is None else positions
        if settings.scale_input:
            x *= math.sqrt(settings.width)
        if self.positions is not None:
            x += self.positions[...][positions][:, None]
        elif settings.positions == "sinusoids":
            x += sinusoids(positions, settings.width)[:, None]
        x = x if self.embedding_norm is None else self.embedding_norm(x)
        states, updated = [dropout(x, settings.dropout, input_noise)], []
        apply = self.backend.recomputing(_apply_layer) if settings.recompute else _apply_layer
        for index, layer in enumerate(self.layers):
            x, layer_cache = apply(layer, states[-1], noises[index], cache[index] if cache else {}, slots, sight)
            states.append(x)
            updated.append(layer_cache)
        return states, updated

    def finish(self, x: Array) -> Array:
        return x if self.final_norm is None else self.final_norm(x)

    def empty_cache(self, rows: int, channels: int, capacity: int, memory: Array | None = None) -> list[LayerCache]:
        return [layer.empty_cache(rows, channels, capacity, memory) for layer in self.layers]


@jax.jit  # like layers are then traced once
def _apply_layer(
    layer: Any, x: Array, noise: Noise | None, cache: LayerCache, slots: Slots | None, sight: Sight | None
) -> tuple[Array, LayerCache]:
    return layer(x, noise, cache, slots, sight or Sight())
