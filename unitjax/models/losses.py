"""Label-smoothed cross-entropy and CTC. Axes: B rows, T frames, L labels, V vocabulary."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from unitjax.models.layers.linear import within

Inputs = Mapping[str, Array]  # a batch on the devices: arrays [row, ...] by name
Stats = dict[str, Any]  # sums or counts by name, possibly in groups
Metrics = dict[str, Any]  # plain numbers by name, possibly in groups
TokenScores = tuple[Float[Array, "..."], Float[Array, "..."], Float[Array, "..."]]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def cross_entropy(logits: Float[Array, "... V"], target: Int[Array, "..."], smoothing: float) -> TokenScores:
    """For each position the label-smoothed loss, the NLL, and 1 if the target scores highest.

    The target gets 1 - smoothing, and the other entries share the rest. Only the loss has a derivative.
    """
    return _cross_entropy(logits, target, smoothing)[0]


def _cross_entropy(
    logits: Float[Array, "... V"], target: Int[Array, "..."], smoothing: float
) -> tuple[TokenScores, Array]:
    """The results of `cross_entropy`, and the logarithm of the softmax's denominator."""
    size, peak = logits.shape[-1], logits.max(-1)
    normalizer = peak + jnp.log(jnp.exp(logits - peak[..., None]).sum(-1))
    own = jnp.take_along_axis(logits, target[..., None], -1, mode="clip")[..., 0]
    nll, share = normalizer - own, smoothing / (size - 1)
    loss = (1 - smoothing - share) * nll + share * (size * normalizer - logits.sum(-1)) if smoothing else nll
    return (loss, nll, jnp.float32(own >= peak)), normalizer


@cross_entropy.defjvp
def _cross_entropy_tangent(
    smoothing: float, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[TokenScores, TokenScores]:
    """The derivative in one pass over the logits, where JAX's own takes several."""
    (logits, target), size = primals, primals[0].shape[-1]
    results, normalizer = _cross_entropy(logits, target, smoothing)
    wanted = jnp.where(jnp.arange(size) == target[..., None], 1 - smoothing, smoothing / (size - 1))
    d_loss = ((jnp.exp(logits - normalizer[..., None]) - wanted) * tangents[0]).sum(-1)
    return results, (d_loss, jnp.zeros(d_loss.shape), jnp.zeros(d_loss.shape))


def ctc(
    logits: Float[Array, "B T V"],
    frames: Int[Array, " B"],
    labels: Int[Array, "B L"],
    lengths: Int[Array, " B"],
    blank: int,
) -> tuple[Float[Array, " B"], Bool[Array, " B"]]:
    """Each row's CTC loss, and whether its labels fit its frames. Where they do not, the loss is 0."""
    present = within(lengths, labels.shape[1])
    fits = lengths + ((labels[:, 1:] == labels[:, :-1]) & present[:, 1:]).sum(1) <= frames
    absent_frames = ~within(frames, logits.shape[1])
    with jax.default_matmul_precision("highest"):  # Optax picks the labels' scores by a product
        loss = optax.ctc_loss(logits, jnp.float32(absent_frames), labels, jnp.float32(~present), blank_id=blank)
    return jnp.where(fits, loss, 0), fits


def emissions(best: Int[Array, "B T"], frames: Int[Array, " B"], blank: int) -> Bool[Array, "B T"]:
    """Which frames of a CTC path emit a label: those that are no blank, repeat or padding."""
    before = jnp.pad(best[:, :-1], ((0, 0), (1, 0)), constant_values=blank)
    return (best != blank) & (best != before) & within(frames, best.shape[1])


def ctc_errors(
    logits: Float[Array, "B T V"],
    frames: Int[Array, " B"],
    labels: Int[Array, "B L"],
    lengths: Int[Array, " B"],
    blank: int,
) -> Int[Array, " B"]:
    """The edit distance between each row's best path and its labels."""
    best, places = logits.argmax(-1), jnp.arange(labels.shape[1] + 1)

    def read(distances: Array, frame: tuple[Array, Array]) -> tuple[Array, None]:
        label, emitted = frame
        longer = (distances + 1).at[:, 1:].min(distances[:, :-1] + (labels != label[:, None]))
        return jnp.where(emitted[:, None], lax.cummin(longer - places, axis=1) + places, distances), None

    distances, _ = lax.scan(read, jnp.tile(places, (len(best), 1)), (best.T, emissions(best, frames, blank).T))
    return distances[jnp.arange(len(best)), lengths]
