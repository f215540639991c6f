"""FastSpeech 2 (arXiv 2006.04558) with units for frames, as in SpeechLM (arXiv 2209.15329).

Axes: B rows, P phones, T frames, D width, V units.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from unitjax.backend.arrays import Taps
from unitjax.backend.plain import Backend
from unitjax.models.configs.fastspeech import ModelConfig
from unitjax.models.layers.context import BlockSettings, Context, States
from unitjax.models.layers.dropout import DropoutRng, dropout, split
from unitjax.models.layers.linear import Convolution, Linear, table
from unitjax.models.layers.norm import LayerNorm
from unitjax.models.layers.positions import sinusoids
from unitjax.models.layers.speaker import SpeakerMixer, Speakers
from unitjax.models.layers.stack import Stack, StackSettings
from unitjax.models.losses import Inputs


class Sizes(NamedTuple):
    """What the data decides about the model."""

    phones: int
    outputs: int
    speakers: Speakers | None
    ranges: Mapping[str, tuple[float, float]]  # of pitch and of energy


class Predictor(nnx.Module):
    """FastSpeech's variance predictor: two convolutions and a projection, which give one number for each phone."""

    def __init__(self, inputs: int, width: int, kernel: int, rate: float, backend: Backend, rngs: nnx.Rngs):
        self.rate = rate
        self.convolutions = nnx.List(Convolution(size, width, Taps(kernel), backend, rngs) for size in (inputs, width))
        self.norms = nnx.List(LayerNorm(width, backend) for _ in self.convolutions)
        self.output = Linear(width, 1, dataclasses.replace(backend, dtype=jnp.float32), rngs)  # durations need float32

    def __call__(self, x: States, lengths: Int[Array, " B"], rng: DropoutRng | None) -> Float[Array, "B P"]:
        for convolution, norm, own_rng in zip(self.convolutions, self.norms, split(rng, 2), strict=True):
            x = dropout(norm(jax.nn.relu(convolution(x, lengths))), self.rate, own_rng)
        return self.output(x)[:, 0, :, 0]


class ProsodyPredictor(Predictor):
    """A variance predictor of pitch or energy, with an embedding of the quantised value."""

    def __init__(self, config: ModelConfig, span: tuple[float, float], backend: Backend, rngs: nnx.Rngs):
        super().__init__(*config.predictor, backend, rngs)
        self.span, self.embedding = span, table(config.var_pred_n_bins, config.encoder_embed_dim, rngs)

    def embed(self, values: Float[Array, "B P"]) -> Float[Array, "B 1 P D"]:
        bounds = np.linspace(*self.span, self.embedding.shape[0] - 1, dtype=np.float32)
        return self.embedding[...][jnp.searchsorted(bounds, values, method="compare_all")][:, None]


class FftStack(Stack):
    """FastSpeech's feed-forward transformer (FFT) blocks, after sinusoids with a learned scale."""

    def __init__(self, config: ModelConfig, depth: int, heads: int, rate: float, backend: Backend, rngs: nnx.Rngs):
        layer = BlockSettings(
            width=config.encoder_embed_dim,
            heads=heads,
            hidden=config.fft_hidden_dim,
            activation="relu",
            dropout=config.dropout,
            attention_dropout=config.attention_dropout,
            backend=backend,
            norm_first=False,
            kernel=config.fft_kernel_size,
            drop_attention_output=False,
        )
        super().__init__(config, StackSettings(depth, rate), layer, rngs)
        self.position_scale = None if config.rotary_positions else nnx.Param(jnp.ones(1))

    def __call__(self, x: States, lengths: Int[Array, " B"], rng: DropoutRng | None) -> States:
        if self.position_scale is not None:
            x += self.position_scale[...] * sinusoids(jnp.arange(x.shape[2]), x.shape[3])
        return self.states(x, Context(rng, lengths))[0][-1]


class FastSpeech(nnx.Module):
    """A non-autoregressive model from phones to units: call `encode`, then `regulate`, then `decode`."""

    def __init__(self, config: ModelConfig, sizes: Sizes, backend: Backend, rngs: nnx.Rngs):
        width, self.names = config.encoder_embed_dim, tuple(config.contours)
        self.embedding = table(sizes.phones, width, rngs)
        self.encoder = FftStack(
            config, config.encoder_layers, config.encoder_attention_heads, config.dropout, backend, rngs
        )
        self.speaker = SpeakerMixer(width, sizes.speakers, backend, rngs) if sizes.speakers else None
        self.duration = Predictor(*config.predictor, backend, rngs)
        self.contours = nnx.Dict(
            {name: ProsodyPredictor(config, sizes.ranges[name], backend, rngs) for name in self.names}
        )
        self.decoder = FftStack(config, config.decoder_layers, config.decoder_attention_heads, 0.0, backend, rngs)
        self.output = Linear(width, sizes.outputs, backend, rngs)

    def encode(
        self, batch: Inputs, rng: DropoutRng | None = None, factors: Mapping[str, Array] | None = None
    ) -> tuple[Float[Array, "B 1 P D"], dict[str, Float[Array, "B P"]]]:
        """The phones' states, and their predicted log(1 + duration), pitch and energy.

        The batch's own pitch and energy take the place of the predicted ones.
        """
        lengths, rngs = batch["source_lengths"], iter(split(rng, 4))
        x = self.encoder(self.embedding[...][batch["source"][:, None]], lengths, next(rngs))
        x = x if self.speaker is None else self.speaker(x, batch["speaker"])
        predicted = {"duration": self.duration(x, lengths, next(rngs))}
        for name in self.names:
            predicted[name] = self.contours[name](x, lengths, next(rngs))
            x += self.contours[name].embed(batch.get(name, predicted[name]) * (factors[name] if factors else 1))
        return x, predicted

    def decode(self, x: States, lengths: Int[Array, " B"], rng: DropoutRng | None = None) -> Float[Array, "B T V"]:
        return self.output(self.decoder(x, lengths, rng))[:, 0]


def regulate(x: Float[Array, "B 1 P D"], durations: Int[Array, "B P"], frames: int) -> Float[Array, "B 1 T D"]:
    """The length regulator: repeats each phone's state for its duration. `frames` must be enough for them all."""
    owners = (durations.cumsum(1)[:, None] <= jnp.arange(frames)[:, None]).sum(-1)
    return jax.vmap(lambda row, own: row[:, own])(x, owners.clip(max=x.shape[2] - 1))
