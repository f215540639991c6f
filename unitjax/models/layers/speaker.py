"""Speaker conditioning."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from unitjax.backend.plain import Backend
from unitjax.models.layers.context import States
from unitjax.models.layers.linear import Linear


class Speakers(NamedTuple):
    """The sizes of a model's speaker embeddings."""

    width: int
    names: int  # how many have a learned vector; 0 if the data brings the vectors


class SpeakerMixer(nnx.Module):
    """Appends the speaker's vector to every frame, and projects the result back to the model's width."""

    def __init__(self, width: int, speakers: Speakers, backend: Backend, rngs: nnx.Rngs):
        shape = (speakers.names, speakers.width)
        self.vectors = nnx.Param(jax.random.normal(rngs.params(), shape)) if speakers.names else None
        self.mix = Linear(width + speakers.width, width, backend, rngs, gain=1.0)

    def __call__(self, x: States, speaker: Int[Array, " B"] | Float[Array, "B width"]) -> States:
        vector = speaker if self.vectors is None else self.vectors[...][speaker]
        return self.mix(
            jnp.concatenate([x, jnp.broadcast_to(vector[:, None, None], (*x.shape[:3], vector.shape[1]))], -1)
        )
