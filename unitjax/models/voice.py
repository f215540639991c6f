"""A voice's network, from units to a codec's latent.

Axes: B rows, C channels, T the codec's frames, N units in one of them, D the latent's width.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from unitjax.backend.arrays import Taps
from unitjax.backend.plain import Backend
from unitjax.models.configs.voice import ModelConfig
from unitjax.models.fastspeech import Predictor
from unitjax.models.layers.causal import CausalConvolution, History, StreamState
from unitjax.models.layers.context import States
from unitjax.models.layers.dropout import DropoutRng, dropout, split
from unitjax.models.layers.linear import Linear, table
from unitjax.models.layers.norm import LayerNorm

LOOK_AHEAD = 2  # frames, which are 160 ms in Mimi
_PREDICTOR_WIDTH = 64


class VoiceNetwork(nnx.Module):
    """Causal convolutions over units, whose output for a frame comes `LOOK_AHEAD` frames later.

    A unit is embedded through its centroid, so that a rare one learns from those that sound like it.
    """

    def __init__(
        self,
        config: ModelConfig,
        centroids: tuple[int, int],
        per_frame: int,
        latent: int,
        backend: Backend,
        rngs: nnx.Rngs,
    ):
        (units, features), width, self.rate = centroids, config.embed_dim, config.dropout
        self.embedding = Linear(features, width, backend, rngs, gain=1.0)
        self.join = Linear(per_frame * width, width, backend, rngs, gain=1.0)
        self.first = CausalConvolution(width, width, Taps(2 * LOOK_AHEAD + 1), backend, rngs)
        self.speaker_vector = Linear(latent, config.speaker_dim, backend, rngs)
        self.speaker = Linear(config.speaker_dim, width, backend, rngs)
        self.layers = nnx.List(CausalConvolution(width, width, Taps(3), backend, rngs) for _ in range(config.layers))
        self.norms = nnx.List(LayerNorm(width, backend) for _ in self.layers)
        self.output = Linear(width, latent, backend, rngs, gain=0.05)
        self.run_embedding = table(units, _PREDICTOR_WIDTH, rngs)
        self.predictor = Predictor(_PREDICTOR_WIDTH, _PREDICTOR_WIDTH, 3, config.dropout, backend, rngs)

    def __call__(
        self,
        centroids: Float[np.ndarray | Array, "units features"],
        units: Int[Array, "B C T N"],
        speaker: Float[Array, "B C #T D"],
        state: StreamState | None = None,
        rng: DropoutRng | None = None,
    ) -> tuple[States, StreamState]:
        """The standardised latent. `speaker` is the mean of that latent over some of the speaker's speech."""
        history, (input_rng, *rngs) = History(state), split(rng, 1 + len(self.layers))
        x = self.join(self.embedding(jnp.asarray(centroids))[units].reshape(*units.shape[:3], -1))
        x = self.first(dropout(x, self.rate, input_rng), history)
        x += self.speaker(self.speaker_vector(speaker))
        for layer, norm, own_rng in zip(self.layers, self.norms, rngs, strict=True):
            x += dropout(layer(jax.nn.gelu(norm(x)), history), self.rate, own_rng)
        return self.output(x), history.after(units)

    def log_durations(
        self, runs: Int[Array, "B R"], lengths: Int[Array, " B"], rng: DropoutRng | None = None
    ) -> Float[Array, "B R"]:
        """For units without repeats, the logarithm of how many times each comes."""
        return self.predictor(self.run_embedding[...][runs[:, None]], lengths, rng)
