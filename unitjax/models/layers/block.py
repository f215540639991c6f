"""The transformer block, and the parts that it is put together from."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from unitjax.models.configs.block import BlockConfig
from unitjax.models.layers.attention import Attention, PositionEncoding
from unitjax.models.layers.cache import KeyValues, LayerCache
from unitjax.models.layers.context import BlockSettings, Context, States
from unitjax.models.layers.dropout import dropout, split
from unitjax.models.layers.feed_forward import FeedForward, GatedFeedForward
from unitjax.models.layers.norm import LayerNorm, Norm, NormClass, RmsNorm
from unitjax.models.layers.positions import rotate


class Parts(NamedTuple):
    """The classes and functions that a block uses. Replace one to change every block of a model."""

    norm: NormClass = LayerNorm
    attention: type[Attention] = Attention
    feed_forward: type[FeedForward] = FeedForward
    positions: PositionEncoding | None = None  # applied to queries and keys, in place of position embeddings
    head_norm: NormClass | None = None  # applied to each head's queries and keys

    @classmethod
    def of(cls, config: BlockConfig) -> "Parts":
        return cls(
            norm=RmsNorm if config.rms_norm else LayerNorm,
            feed_forward=GatedFeedForward if config.gated_feed_forward else FeedForward,
            positions=rotate if config.rotary_positions else None,
            head_norm=RmsNorm if config.qk_norm else None,
        )

    def build_attention(self, settings: BlockSettings, rngs: nnx.Rngs, source_width: int | None = None) -> Attention:
        return self.attention(
            settings, rngs, source_width=source_width, positions=self.positions, head_norm=self.head_norm
        )


class TransformerBlock(nnx.Module):
    """Self-attention, optionally cross-attention, and a feed-forward part, each on a residual branch.

    Cross-attention reads an encoder's states of `source_width` or, if the context has none, the other channels.
    """

    def __init__(self, settings: BlockSettings, parts: Parts, rngs: nnx.Rngs, *, source_width: int | None = None):
        def norm() -> Norm:
            return parts.norm(settings.width, settings.backend)

        self.settings = settings
        self.self_norm, self.self_attention = norm(), parts.build_attention(settings, rngs)
        self.cross_norm: Norm | None = norm() if source_width else None
        self.cross_attention = parts.build_attention(settings, rngs, source_width) if source_width else None
        self.feed_forward_norm, self.feed_forward = norm(), parts.feed_forward(settings, rngs)

    def __call__(self, x: States, context: Context) -> tuple[States, LayerCache]:
        """The block's output and its new cache."""
        settings, rngs = self.settings, iter(split(context.rng, 6))
        cache: dict[str, KeyValues | None] = dict(context.cache or {})

        def residual(x: States, norm: Norm, branch: Callable[[States, Context], States], rate: float) -> States:
            change = branch(norm(x) if settings.norm_first else x, context._replace(rng=next(rngs)))
            x += dropout(change, rate, next(rngs))
            return x if settings.norm_first else norm(x)

        def attend_to_self(y: States, context: Context) -> States:
            change, cache["self"] = self.self_attention(y, y, context, cache.get("self"))
            return change

        def attend_across(y: States, context: Context) -> States:
            assert self.cross_attention is not None
            if context.memory is not None:
                return self.cross_attention(y, context.memory, Context(context.rng, context.memory_lengths))[0]
            if context.memory_lengths is not None and context.cache:
                return self.cross_attention.attend_to_memory(y, context.cache["memory"], context.memory_lengths)
            others = other_channels(x.astype(settings.backend.dtype))  # dGSLM reads the state before the norm
            change, cache["cross"] = self.cross_attention(y, others, context, cache.get("cross"))
            return change

        x = residual(x, self.self_norm, attend_to_self, settings.dropout if settings.drop_attention_output else 0)
        if self.cross_norm is not None:
            x = residual(x, self.cross_norm, attend_across, settings.dropout)
        x = residual(x, self.feed_forward_norm, self.feed_forward, settings.dropout)
        return x, {name: entry for name, entry in cache.items() if entry is not None}

    def empty_cache(self, rows: int, channels: int, slots: int, memory: States | None = None) -> LayerCache:
        """A cache with nothing of the block's own sequence yet, but with an encoder's states, if there are any."""
        settings = self.settings

        def pool(size: int) -> KeyValues:
            shape = (rows, channels * settings.heads, size, settings.width // settings.heads)
            return KeyValues(*(settings.backend.to_cache(jnp.zeros(shape)) for _ in KeyValues._fields))

        if self.cross_attention is None:
            return {"self": pool(slots)}
        if memory is None:
            return {"self": pool(slots), "cross": pool(slots * max(channels - 1, 1))}
        return {"self": pool(slots), "memory": self.cross_attention.cache_memory(memory)}


def other_channels(x: States) -> Float[Array, "B C T*(C-1) D"]:
    """For each channel, the frames of all the others, interleaved in time. A lone channel gets itself."""
    rows, channels, _, width = x.shape
    others = [jnp.roll(x, -shift, axis=1) for shift in range(1, max(channels, 2))]
    return jnp.stack(others, axis=3).reshape(rows, channels, -1, width)
