"""Causal convolutions, which give the same result for a whole sequence as for its chunks in turn."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from unitjax.backend.arrays import Taps
from unitjax.backend.plain import Backend
from unitjax.models.layers.cache import LayerCache
from unitjax.models.layers.context import States
from unitjax.models.layers.linear import Linear


class StreamState(NamedTuple):
    """What a causal network keeps from one chunk to the next. A row whose `frames` is 0 starts anew."""

    frames: Int[Array, " B"]
    tails: list[States]  # the last inputs of each convolution
    cache: list[LayerCache]


class History:
    """Hands each convolution of one pass the end of its previous chunk, and collects the ends of this one."""

    def __init__(self, state: StreamState | None = None):
        self._state = state
        self.tails: list[States] = []

    def extend(self, x: States, frames: int, before_start: Array | float = 0) -> States:
        """`x` with the `frames` that came before it in front."""
        earlier = jnp.broadcast_to(before_start, (*x.shape[:2], frames, x.shape[3])).astype(x.dtype)
        if self._state is not None:
            earlier = jnp.where(
                self._state.frames[:, None, None, None] > 0, self._state.tails[len(self.tails)], earlier
            )
        x = jnp.concatenate([earlier, x], 2)
        self.tails.append(x[:, :, x.shape[2] - frames :])
        return x

    def after(self, chunk: Array, cache: list[LayerCache] | None = None) -> StreamState:
        """The state once the pass has read `chunk` [B, C, T, ...]."""
        frames = jnp.zeros(len(chunk), jnp.int32) if self._state is None else self._state.frames
        return StreamState(frames + chunk.shape[2], self.tails, cache or [])


class CausalConvolution(Linear):
    """A 1-D convolution that reads no later frame. With a stride, a chunk's length must be a multiple of it."""

    def __init__(self, inputs: int, outputs: int, taps: Taps, backend: Backend, rngs: nnx.Rngs):
        super().__init__(taps.kernel * inputs, outputs, backend, rngs, gain=1.0)
        self.taps = nnx.static(taps._replace(valid=True))

    def __call__(self, x: States, history: History, before_start: Array | float = 0) -> States:  # type: ignore[override]
        reach = (self.taps.kernel - 1) * self.taps.dilation + 1 - self.taps.stride
        return self._finish(self.backend.convolve(history.extend(x, reach, before_start), self.weight[...], self.taps))
