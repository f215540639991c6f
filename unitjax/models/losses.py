"""Label-smoothed cross-entropy and CTC."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from unitjax.models.linear import within

Stats = dict[str, Any]  # sums or counts, by name


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def cross_entropy(logits: Array, target: Array, smoothing: float) -> tuple[Array, Array, Array]:
    """For each position the loss, the NLL, and 1 if the target scores highest. Only the loss has a gradient.

    The target gets 1 - smoothing, and the other entries share the rest.
    """
    return _forward(logits, target, smoothing)[0]


def _forward(logits: Array, target: Array, smoothing: float) -> tuple[tuple[Array, Array, Array], tuple[Array, ...]]:
    size, peak = logits.shape[-1], logits.max(-1)
    normalizer = peak + jnp.log(jnp.exp(logits - peak[..., None]).sum(-1))
    own = jnp.take_along_axis(logits, target[..., None], -1, mode="clip")[..., 0]
    nll, share = normalizer - own, smoothing / (size - 1)
    loss = (1 - smoothing - share) * nll + share * (size * normalizer - logits.sum(-1)) if smoothing else nll
    return (loss, nll, jnp.float32(own >= peak)), (logits, target, normalizer)


def _backward(smoothing: float, saved: tuple[Array, ...], gradients: tuple[Array, ...]) -> tuple[Array, None]:
    """One pass over the logits, where JAX's own derivative takes several."""
    logits, target, normalizer = saved
    size = logits.shape[-1]
    wanted = jnp.where(jnp.arange(size) == target[..., None], 1 - smoothing, smoothing / (size - 1))
    return (jnp.exp(logits - normalizer[..., None]) - wanted) * gradients[0][..., None], None


cross_entropy.defvjp(_forward, _backward)


def ctc(logits: Array, frames: Array, labels: Array, lengths: Array, blank: int) -> tuple[Array, Array]:
    """Each row's loss, and whether its labels fit its frames. Where they do not, the loss is 0."""
    present = within(lengths, labels.shape[1])
    fits = lengths + ((labels[:, 1:] == labels[:, :-1]) & present[:, 1:]).sum(1) <= frames
    absent_frames = ~within(frames, logits.shape[1])
    with jax.default_matmul_precision("highest"):  # Optax picks the labels' scores by a product
        loss = optax.ctc_loss(logits, jnp.float32(absent_frames), labels, jnp.float32(~present), blank_id=blank)
    return jnp.where(fits, loss, 0), fits


def emissions(best: Array, frames: Array, blank: int) -> Array:
    """Which frames of a CTC path [row, time] give a label."""
    before = jnp.pad(best[:, :-1], ((0, 0), (1, 0)), constant_values=blank)
    return (best != blank) & (best != before) & within(frames, best.shape[1])


def ctc_errors(logits: Array, frames: Array, labels: Array, lengths: Array, blank: int) -> Array:
    """The edit distance between each row's best path and its labels."""
    best, places = logits.argmax(-1), jnp.arange(labels.shape[1] + 1)

    def read(distances: Array, frame: tuple[Array, Array]) -> tuple[Array, None]:
        label, emitted = frame
        longer = (distances + 1).at[:, 1:].min(distances[:, :-1] + (labels != label[:, None]))
        return jnp.where(emitted[:, None], lax.cummin(longer - places, axis=1) + places, distances), None

    distances, _ = lax.scan(read, jnp.tile(places, (len(best), 1)), (best.T, emissions(best, frames, blank).T))
    return distances[jnp.arange(len(best)), lengths]
