"""Mimi (arXiv 2410.00037), a causal codec. Both halves take a chunk of any length and the state of the one before.

Axes: B rows, C channels, N samples, T frames, D the latent's width, Q codebooks, V their entries, E an entry's width.
"""

import dataclasses
import math

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from unitjax.backend.arrays import Taps
from unitjax.backend.plain import Backend
from unitjax.models.configs.block import BlockConfig
from unitjax.models.layers.cache import LayerCache, Slots, ring_size
from unitjax.models.layers.causal import CausalConvolution, History, StreamState
from unitjax.models.layers.context import BlockSettings, Context, States
from unitjax.models.layers.linear import Linear
from unitjax.models.layers.stack import Stack, StackSettings
from unitjax.models.wav2vec import nearest

STEPS = 2  # of the transformers, in each frame


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The sizes of a Mimi codec."""

    sample_rate: int
    strides: tuple[int, ...]  # from the waveform up
    filters: int  # at the waveform's rate; each stride doubles them
    kernel: int
    last_kernel: int
    residual_kernel: int
    width: int
    depth: int
    heads: int
    hidden: int
    window: int  # the steps that the transformers attend to
    codebooks: int
    entries: int
    entry_width: int

    @property
    def hop(self) -> int:
        return STEPS * math.prod(self.strides)

    @property
    def frame_rate(self) -> float:
        return self.sample_rate / self.hop


def elu(x: Array) -> Array:
    return jnp.where(x > 0, x, jnp.exp(x) - 1)  # JAX's own goes through expm1, which is slower


class ResidualUnit(nnx.Module):
    """A convolution to half the width and a linear map back, added to their input."""

    def __init__(self, width: int, kernel: int, backend: Backend, rngs: nnx.Rngs):
        self.narrow = CausalConvolution(width, width // 2, Taps(kernel), backend, rngs)
        self.widen = Linear(width // 2, width, backend, rngs)

    def __call__(self, x: States, history: History) -> States:
        return x + self.widen(elu(self.narrow(elu(x), history)))


class WindowedTransformer(Stack):
    """A causal transformer with rotary positions, whose cache is a ring that holds its window."""

    def __init__(self, shape: Architecture, backend: Backend, rngs: nnx.Rngs):
        block = BlockSettings(backend, shape.width, shape.heads, shape.hidden, "gelu")
        super().__init__(BlockConfig(rotary_positions=True), StackSettings(shape.depth), block, rngs)
        self.window = shape.window

    def __call__(self, x: States, state: StreamState | None) -> tuple[States, list[LayerCache]]:
        rows, channels, steps, _ = x.shape
        cache = state.cache if state else self.empty_cache(rows, channels, ring_size(self.window, steps))
        positions = STEPS * (state.frames if state else jnp.zeros(rows, jnp.int32))[:, None] + jnp.arange(steps)
        slots = Slots.in_ring(positions, cache[0]["self"].keys.shape[2], self.window)
        states, cache = self.states(x, Context(positions=positions, slots=slots), cache)
        return states[-1], cache


class MimiEncoder(nnx.Module):
    """From a waveform to the latent before it is quantised."""

    def __init__(self, shape: Architecture, backend: Backend, rngs: nnx.Rngs):
        widths = [shape.filters << stage for stage in range(len(shape.strides))]
        self.first = CausalConvolution(1, shape.filters, Taps(shape.kernel), backend, rngs)
        self.units = nnx.List(ResidualUnit(width, shape.residual_kernel, backend, rngs) for width in widths)
        self.strided = nnx.List(
            CausalConvolution(width, 2 * width, Taps(2 * stride, stride), backend, rngs)
            for width, stride in zip(widths, shape.strides, strict=True)
        )
        self.last = CausalConvolution(2 * widths[-1], shape.width, Taps(shape.last_kernel), backend, rngs)
        self.transformer = WindowedTransformer(shape, backend, rngs)
        self.downsample = CausalConvolution(shape.width, shape.width, Taps(2 * STEPS, STEPS), backend, rngs)

    def __call__(self, samples: Float[Array, "B C T hop"], state: StreamState | None) -> tuple[States, StreamState]:
        history = History(state)
        x = self.first(samples.reshape(*samples.shape[:2], -1, 1), history)
        for unit, strided in zip(self.units, self.strided, strict=True):
            x = strided(elu(unit(x, history)), history)
        x, cache = self.transformer(self.last(elu(x), history), state)
        return self.downsample(x, history, before_start=x[:, :, :1]), history.after(samples, cache)


class MimiDecoder(nnx.Module):
    """From a latent, quantised or not, to a waveform.

    A causal transposed convolution of stride s is a convolution of two taps that gives s frames side by side.
    """

    def __init__(self, shape: Architecture, backend: Backend, rngs: nnx.Rngs):
        widths = [shape.filters << stage for stage in reversed(range(len(shape.strides)))]
        self.upsample = nnx.Param(jnp.zeros((2, STEPS, shape.width)))  # such a convolution, of each feature alone
        self.transformer = WindowedTransformer(shape, backend, rngs)
        self.first = CausalConvolution(shape.width, 2 * widths[0], Taps(shape.kernel), backend, rngs)
        self.transposed = nnx.List(
            CausalConvolution(2 * width, stride * width, Taps(2), backend, rngs)
            for width, stride in zip(widths, reversed(shape.strides), strict=True)
        )
        self.units = nnx.List(ResidualUnit(width, shape.residual_kernel, backend, rngs) for width in widths)
        self.last = CausalConvolution(shape.filters, 1, Taps(shape.last_kernel), backend, rngs)

    def __call__(self, latent: States, state: StreamState | None) -> tuple[Float[Array, "B C T hop"], StreamState]:
        history, (rows, channels, frames, width) = History(state), latent.shape
        x = history.extend(latent, 1)[..., None, :]
        x = x[:, :, :-1] * self.upsample[0] + x[:, :, 1:] * self.upsample[1]
        x, cache = self.transformer(x.reshape(rows, channels, -1, width), state)
        x = self.first(x, history)
        for transposed, unit in zip(self.transposed, self.units, strict=True):
            x = unit(transposed(elu(x), history).reshape(rows, channels, -1, x.shape[3] // 2), history)
        return self.last(elu(x), history).reshape(rows, channels, frames, -1), history.after(latent, cache)


class MimiQuantizer(nnx.Module):
    """One semantic codebook and, beside it, acoustic ones that each quantise what the ones before left."""

    def __init__(self, shape: Architecture, backend: Backend, rngs: nnx.Rngs):
        exact = dataclasses.replace(backend, dtype=jnp.float32)
        self.project_in = Linear(shape.width, 2 * shape.entry_width, exact, rngs, bias=False)
        self.project_out = Linear(2 * shape.entry_width, shape.width, exact, rngs, bias=False)
        self.codebooks = nnx.Param(jnp.zeros((shape.codebooks, shape.entries, shape.entry_width)))

    def __call__(self, latent: States) -> tuple[States, Int[Array, "Q B C T"]]:
        """The quantised latent, and the codes that make it up."""

        def quantize(residual: Array, codebook: Array) -> tuple[Array, Array]:
            codes = nearest(residual, codebook)
            return residual - codebook[codes], codes

        semantic, acoustic = jnp.split(self.project_in(latent), 2, -1)
        semantic_left, first = quantize(semantic, self.codebooks[0])
        acoustic_left, others = lax.scan(quantize, acoustic, self.codebooks[1:])
        quantized = self.project_out(jnp.concatenate([semantic - semantic_left, acoustic - acoustic_left], -1))
        return quantized, jnp.concatenate([first[None], others])
