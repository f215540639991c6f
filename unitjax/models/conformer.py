"""A Conformer encoder (arXiv 2005.08100) with a CTC head. It has layer norm where the paper has batch norm.

Axes: B rows, T input positions, R frames to a position, V labels and the blank.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from unitjax.backend.arrays import shifted
from unitjax.backend.plain import Backend
from unitjax.models.conformer_config import ModelConfig
from unitjax.models.dropout import Noise, dropout, split
from unitjax.models.layers import Attention, FeedForward, LayerCache, LayerSettings, Sight
from unitjax.models.linear import Linear, masked, table
from unitjax.models.norm import LayerNorm
from unitjax.models.stack import Stack, StackSettings


class ConvolutionBlock(nnx.Module):
    def __init__(self, width: int, kernel: int, backend: Backend, rngs: nnx.Rngs):
        self.gate = Linear(width, 2 * width, backend, rngs, gain=1.0)
        self.taps = nnx.Param(jax.random.normal(rngs.params(), (kernel, width)) * kernel**-0.5)
        self.norm = LayerNorm(width, backend)
        self.output = Linear(width, width, backend, rngs)

    def __call__(self, x: Array, lengths: Array | None) -> Array:
        x, taps = masked(jax.nn.glu(self.gate(x)), lengths), self.taps[...]
        mixed = sum((shifted(x, index - len(taps) // 2) * tap for index, tap in enumerate(taps)), jnp.zeros(()))
        return self.output(jax.nn.silu(self.norm(mixed)))


class ConformerLayer(nnx.Module):
    def __init__(self, settings: LayerSettings, kernel: int, rngs: nnx.Rngs):
        self.rate = settings.dropout
        self.norms = nnx.List(LayerNorm(settings.width, settings.backend) for _ in range(5))
        self.first, self.last = FeedForward(settings, rngs), FeedForward(settings, rngs)
        self.attention = Attention(settings, rngs)
        self.convolution = ConvolutionBlock(settings.width, kernel, settings.backend, rngs)

    def __call__(
        self, x: Array, noise: Noise | None, cache: LayerCache, slots: None, sight: Sight
    ) -> tuple[Array, LayerCache]:
        norms, noises = iter(self.norms), iter(split(noise, 5))
        x += dropout(0.5 * self.first(next(norms)(x), None), self.rate, next(noises))
        normed = next(norms)(x)
        x += dropout(self.attention(normed, normed, next(noises), lengths=sight.lengths)[0], self.rate, next(noises))
        x += dropout(self.convolution(next(norms)(x), sight.lengths), self.rate, next(noises))
        x += dropout(0.5 * self.last(next(norms)(x), None), self.rate, next(noises))
        return next(norms)(x), cache


class CtcConformer(Stack):
    """Positions are repeated after the layers, each copy with its own output weights, which costs almost nothing."""

    def __init__(self, config: ModelConfig, inputs: int, outputs: int, backend: Backend, rngs: nnx.Rngs):
        width = config.encoder_embed_dim
        layer = LayerSettings(
            width=width,
            heads=config.encoder_attention_heads,
            hidden=config.encoder_ffn_embed_dim,
            activation="swish",
            dropout=config.dropout,
            attention_dropout=config.attention_dropout,
            activation_dropout=0.0,
            backend=backend,
        )
        stack = StackSettings(width, config.encoder_layers, config.dropout, scale_input=True, positions="sinusoids")
        super().__init__(stack, lambda _: ConformerLayer(layer, config.depthwise_conv_kernel_size, rngs), backend, rngs)
        self.embedding, self.outputs = table(inputs, width, rngs), outputs
        self.head = Linear(width, config.repeat * outputs, backend, rngs)

    def __call__(self, tokens: Array, lengths: Array, noise: Noise | None = None) -> Array:
        """Tokens [B, T] to logits [B, T * R, V]."""
        states, _ = self.states(self.embedding[...][tokens[:, None]], noise, Sight(lengths))
        return self.head(states[-1]).reshape(len(tokens), -1, self.outputs)
