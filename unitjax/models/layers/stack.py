"""A stack of blocks with its position embeddings and norms: the body of every encoder and decoder."""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx

from unitjax.models.configs.block import BlockConfig
from unitjax.models.layers.block import Parts, TransformerBlock
from unitjax.models.layers.cache import LayerCache
from unitjax.models.layers.context import BlockSettings, Context, States
from unitjax.models.layers.dropout import dropout, split
from unitjax.models.layers.linear import table
from unitjax.models.layers.positions import sinusoids


@dataclasses.dataclass(frozen=True)
class StackSettings:
    """What a stack does around its blocks."""

    depth: int
    dropout: float = 0.0  # on the input
    scale_input: bool = False  # by the square root of the width
    positions: Literal["sinusoids", "none"] | int = "none"  # or how many to learn
    input_norm: bool = False
    final_norm: bool = False
    cross_blocks: int = 0  # how many of the last have cross-attention
    source_width: int | None = None  # of what they attend to


def position_setting(learned: bool, absent: bool, count: int) -> Literal["sinusoids", "none"] | int:
    return "none" if absent else count if learned else "sinusoids"


class Stack(nnx.Module):
    """Blocks applied in turn. A subclass changes them by overriding `choose_parts` or `build_block`."""

    def __init__(self, config: BlockConfig, settings: StackSettings, block: BlockSettings, rngs: nnx.Rngs):
        parts, width, backend = self.choose_parts(config), block.width, block.backend
        self.settings = settings if parts.positions is None else dataclasses.replace(settings, positions="none")
        self.config, self.width, self.backend = config, width, backend
        learned = self.settings.positions
        self.positions = table(learned, width, rngs) if isinstance(learned, int) else None
        self.embedding_norm = parts.norm(width, backend) if settings.input_norm else None
        self.layers: nnx.List = nnx.List(self.build_block(i, block, parts, rngs) for i in range(settings.depth))
        self.final_norm = parts.norm(width, backend) if settings.final_norm else None

    def choose_parts(self, config: BlockConfig) -> Parts:
        """The norm, attention, feed-forward part and positions of all blocks."""
        return Parts.of(config)

    def build_block(self, index: int, block: BlockSettings, parts: Parts, rngs: nnx.Rngs) -> nnx.Module:
        has_cross_attention = index >= self.settings.depth - self.settings.cross_blocks
        source_width = self.settings.source_width if has_cross_attention else None
        return TransformerBlock(block, parts, rngs, source_width=source_width)

    def states(
        self, x: States, context: Context, cache: list[LayerCache] | None = None
    ) -> tuple[list[States], list[LayerCache]]:
        """The first block's input and every block's output, before the final norm; and the new cache."""
        settings, (input_rng, *rngs) = self.settings, split(context.rng, 1 + len(self.layers))
        positions = jnp.arange(x.shape[2])[None] if context.positions is None else context.positions
        if settings.scale_input:
            x *= math.sqrt(self.width)
        if self.positions is not None:
            x += self.positions[...][positions][:, None]
        elif settings.positions == "sinusoids":
            x += sinusoids(positions, self.width)[:, None]
        x = x if self.embedding_norm is None else self.embedding_norm(x)
        states, updated = [dropout(x, settings.dropout, input_rng)], []
        apply = self.backend.recomputing(_apply_block) if self.config.checkpoint_activations else _apply_block
        for index, block in enumerate(self.layers):
            block_context = context._replace(
                rng=rngs[index], positions=positions, cache=cache[index] if cache else None
            )
            x, block_cache = apply(block, states[-1], block_context)
            states.append(x)
            updated.append(block_cache)
        return states, updated

    def apply_final_norm(self, x: States) -> States:
        return x if self.final_norm is None else self.final_norm(x)

    def empty_cache(self, rows: int, channels: int, slots: int, memory: States | None = None) -> list[LayerCache]:
        return [block.empty_cache(rows, channels, slots, memory) for block in self.layers]


@jax.jit  # like blocks are then traced once
def _apply_block(
    block: Callable[[States, Context], tuple[States, LayerCache]], x: States, context: Context
) -> tuple[States, LayerCache]:
    return block(x, context)
