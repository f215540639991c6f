"""A Conformer encoder (arXiv 2005.08100) with a CTC head. It has layer norm where the paper has batch norm.

Axes: B rows, T input positions, R frames to a position, V labels and the blank.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from unitjax.backend.arrays import shifted
from unitjax.backend.plain import Backend
from unitjax.models.configs.conformer import ModelConfig
from unitjax.models.layers.block import Parts
from unitjax.models.layers.cache import LayerCache
from unitjax.models.layers.context import BlockSettings, Context, States
from unitjax.models.layers.dropout import DropoutRng, dropout, split
from unitjax.models.layers.linear import Linear, masked, table
from unitjax.models.layers.norm import LayerNorm
from unitjax.models.layers.stack import Stack, StackSettings


class ConvolutionBlock(nnx.Module):
    """The Conformer's convolution module: a GLU, a depthwise convolution, a norm, swish and a projection."""

    def __init__(self, width: int, kernel: int, backend: Backend, rngs: nnx.Rngs):
        self.gate = Linear(width, 2 * width, backend, rngs, gain=1.0)
        self.taps = nnx.Param(jax.random.normal(rngs.params(), (kernel, width)) * kernel**-0.5)
        self.norm = LayerNorm(width, backend)
        self.output = Linear(width, width, backend, rngs)

    def __call__(self, x: States, lengths: Int[Array, " B"] | None) -> States:
        x, taps = masked(jax.nn.glu(self.gate(x)), lengths), self.taps[...]
        mixed = sum((shifted(x, index - len(taps) // 2) * tap for index, tap in enumerate(taps)), jnp.zeros(()))
        return self.output(jax.nn.silu(self.norm(mixed)))


class ConformerBlock(nnx.Module):
    """Attention and a convolution, between two feed-forward parts at half weight."""

    def __init__(self, settings: BlockSettings, parts: Parts, kernel: int, rngs: nnx.Rngs):
        self.rate = settings.dropout
        self.norms = nnx.List(parts.norm(settings.width, settings.backend) for _ in range(5))
        self.first, self.last = parts.feed_forward(settings, rngs), parts.feed_forward(settings, rngs)
        self.attention = parts.build_attention(settings, rngs)
        self.convolution = ConvolutionBlock(settings.width, kernel, settings.backend, rngs)

    def __call__(self, x: States, context: Context) -> tuple[States, LayerCache]:
        norms, rngs = iter(self.norms), iter(split(context.rng, 5))
        x += dropout(0.5 * self.first(next(norms)(x), Context()), self.rate, next(rngs))
        normed = next(norms)(x)
        x += dropout(self.attention(normed, normed, context._replace(rng=next(rngs)))[0], self.rate, next(rngs))
        x += dropout(self.convolution(next(norms)(x), context.lengths), self.rate, next(rngs))
        x += dropout(0.5 * self.last(next(norms)(x), Context()), self.rate, next(rngs))
        return next(norms)(x), {}


class CtcConformer(Stack):
    """A Conformer that gives R frames of CTC logits for each input token.

    Positions are repeated after the layers, each copy with its own output weights, which costs almost nothing.
    """

    config: ModelConfig

    def __init__(self, config: ModelConfig, inputs: int, outputs: int, backend: Backend, rngs: nnx.Rngs):
        width = config.encoder_embed_dim
        layer = BlockSettings(
            width=width,
            heads=config.encoder_attention_heads,
            hidden=config.encoder_ffn_embed_dim,
            activation="swish",
            dropout=config.dropout,
            attention_dropout=config.attention_dropout,
            backend=backend,
        )
        stack = StackSettings(config.encoder_layers, config.dropout, scale_input=True, positions="sinusoids")
        super().__init__(config, stack, layer, rngs)
        self.embedding, self.outputs = table(inputs, width, rngs), outputs
        self.head = Linear(width, config.repeat * outputs, backend, rngs)

    def build_block(self, index: int, block: BlockSettings, parts: Parts, rngs: nnx.Rngs) -> ConformerBlock:
        return ConformerBlock(block, parts, self.config.depthwise_conv_kernel_size, rngs)

    def __call__(
        self, tokens: Int[Array, "B T"], lengths: Int[Array, " B"], rng: DropoutRng | None = None
    ) -> Float[Array, "B T*R V"]:
        states, _ = self.states(self.embedding[...][tokens[:, None]], Context(rng, lengths))
        return self.head(states[-1]).reshape(len(tokens), -1, self.outputs)
