"""The encoder of wav2vec 2.0 (arXiv 2006.11477) and HuBERT (arXiv 2106.07447), up to a chosen layer.

Axes: B rows, N samples, T frames, D width.
"""

import dataclasses
import functools
import math

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from unitjax.backend.arrays import Taps, product
from unitjax.backend.plain import NORM_EPSILON, Backend
from unitjax.core.options import Activation
from unitjax.models.configs.block import BlockConfig
from unitjax.models.layers.context import BlockSettings, Context, States
from unitjax.models.layers.feed_forward import gelu
from unitjax.models.layers.linear import Convolution, Linear, masked, within
from unitjax.models.layers.norm import LayerNorm
from unitjax.models.layers.stack import Stack, StackSettings


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The sizes and variants of a wav2vec 2.0 or HuBERT encoder."""

    convolutions: tuple[tuple[int, int, int], ...]  # width, kernel, stride
    norm_each: bool  # a layer norm after each of them, instead of one norm over time after the first
    feature_norm: bool
    width: int
    position_kernel: int
    position_groups: int
    depth: int
    heads: int
    hidden: int
    activation: Activation
    norm_first: bool
    waveform_epsilon: float | None  # if the waveform is standardised
    sample_rate: int

    @property
    def hop(self) -> int:
        return math.prod(stride for _, _, stride in self.convolutions)

    @property
    def field(self) -> int:
        """The receptive field: how many samples one frame is computed from."""
        return functools.reduce(lambda span, layer: (span - 1) * layer[2] + layer[1], self.convolutions[::-1], 1)

    def frames[Length: (int, Array)](self, samples: Length) -> Length:
        return (samples - self.field) // self.hop + 1

    def samples(self, frames: int) -> int:
        return (frames - 1) * self.hop + self.field


class FeatureExtractor(nnx.Module):
    """The convolutions from a waveform to frames. They run a tile of frames at a time, if the backend sets one."""

    def __init__(self, shape: Architecture, backend: Backend, rngs: nnx.Rngs):
        self.shape, self.tile = shape, backend.feature_tile_frames
        widths = [1, *(width for width, _, _ in shape.convolutions)]
        # The first norm magnifies empty bands, such as a telephone's upper half, and bfloat16's noise with them.
        exact = dataclasses.replace(backend, dtype=jnp.float32)
        self.convolutions = nnx.List(
            Convolution(widths[index], width, Taps(kernel, stride, valid=True), backend if index else exact, rngs)
            for index, (width, kernel, stride) in enumerate(shape.convolutions)
        )
        self.norms = nnx.List(LayerNorm(width, backend) for width in (widths[1:] if shape.norm_each else widths[1:2]))

    def __call__(self, samples: Float[Array, "B N"], lengths: Int[Array, " B"]) -> Float[Array, "B 1 T D"]:
        shape, frames = self.shape, self.shape.frames(samples.shape[1])
        scaling = None if shape.norm_each else self._norm_over_time(samples[:, None, :, None], lengths)
        tile = math.gcd(frames, self.tile or frames)

        def extract(start: Array) -> Array:
            x = lax.dynamic_slice_in_dim(samples, start * shape.hop, shape.samples(tile), 1)[:, None, :, None]
            for index, convolution in enumerate(self.convolutions):
                x = convolution(x)
                if scaling is None:
                    x = self.norms[index](x)
                elif index == 0:
                    x = x * scaling[0] + scaling[1]
                x = gelu(x)
            return x[:, 0]

        return lax.map(extract, jnp.arange(0, frames, tile)).swapaxes(0, 1).reshape(len(samples), 1, frames, -1)

    def _norm_over_time(self, x: Float[Array, "B 1 N 1"], lengths: Int[Array, " B"]) -> tuple[Array, Array]:
        """The first layer's group norm as a gain and a shift for each filter.

        They come from the covariance of the input windows, so that the layer's whole output is never held.
        """
        first, norm = self.convolutions[0], self.norms[0]
        assert first.bias is not None
        taps, filters, dot = first.taps, first.weight[...], functools.partial(product, dtype=jnp.float32)
        counts = taps.frames(lengths).clip(1)
        windows = masked(taps.gather(x, taps.kernel, taps.frames(x.shape[2])), counts)
        mean = windows.sum(2, keepdims=True) / counts[:, None, None, None]
        # The covariance's square root keeps the digits that a filter for an empty band needs.
        root = jnp.linalg.qr(masked(windows - mean, counts), mode="r")
        variance = (dot("bcji,oi->bcjo", root, filters) ** 2).sum(2, keepdims=True) / counts[:, None, None, None]
        gain = norm.scale[...] * lax.rsqrt(variance + NORM_EPSILON)
        return gain, norm.bias[...] - gain * (dot("bcti,oi->bcto", mean, filters) + first.bias[...])


class Wav2Vec(Stack):
    """The encoder from a waveform to the output of its last transformer layer."""

    def __init__(self, shape: Architecture, backend: Backend, rngs: nnx.Rngs):
        block = BlockSettings(
            backend, shape.width, shape.heads, shape.hidden, shape.activation, norm_first=shape.norm_first
        )
        super().__init__(BlockConfig(), StackSettings(shape.depth, input_norm=not shape.norm_first), block, rngs)
        self.shape, features = shape, shape.convolutions[-1][0]
        self.extractor = FeatureExtractor(shape, backend, rngs)
        self.feature_norm = LayerNorm(features, backend) if shape.feature_norm else None
        self.projection = Linear(features, shape.width, backend, rngs)
        self.position = Linear(shape.position_kernel * shape.width // shape.position_groups, shape.width, backend, rngs)

    def __call__(self, samples: Float[Array, "B N"], lengths: Int[Array, " B"]) -> Float[Array, "B T D"]:
        if (epsilon := self.shape.waveform_epsilon) is not None:
            inside, counts = within(lengths, samples.shape[1]), lengths.clip(1)[:, None]
            samples = jnp.where(inside, samples - samples.sum(1, keepdims=True, where=inside) / counts, 0)
            samples *= lax.rsqrt((samples**2).sum(1, keepdims=True) / counts + epsilon)
        x, frames = self.extractor(samples, lengths), jnp.maximum(self.shape.frames(lengths), 0)
        x = masked(self.projection(x if self.feature_norm is None else self.feature_norm(x)), frames)
        return self.states(x + gelu(self._positions(x)), Context(lengths=frames))[0][-1][:, 0]

    def _positions(self, x: States) -> States:
        """The convolutional position embedding: one long grouped convolution."""
        assert self.position.bias is not None
        taps = Taps(self.shape.position_kernel)
        return self.backend.convolve(x, self.position.weight[...], taps) + self.position.bias[...]


def nearest(states: Float[Array, "... D"], centroids: Float[Array, "clusters D"]) -> Int[Array, "..."]:
    """The index of each state's closest centroid."""
    closeness = product("...d,kd->...k", states, centroids, jnp.float32) - (centroids**2).sum(1) / 2
    return closeness.argmax(-1)
