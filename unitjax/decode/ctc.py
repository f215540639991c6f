"""Prefix beam search over CTC outputs, as one compiled loop. The blank is the last entry.

Axes: K prefixes, T frames, V labels.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

NO_LABEL = -1


class _Prefixes(NamedTuple):
    labels: Int[Array, "K T"]  # with NO_LABEL after the end
    lengths: Array
    after_blank: Array  # the log-probability of the paths to a prefix that end in a blank
    after_label: Array  # and of those that end in its last label


def prefix_search(log_probs: Array, frames: Array, beam: int) -> tuple[Array, Array]:
    """For each row the labels [K, T] and log-probabilities [K] of its likeliest outputs, best first."""

    def search(row: Array, count: Array) -> tuple[Array, Array]:
        def read(prefixes: _Prefixes, frame: tuple[Array, Array]) -> tuple[_Prefixes, None]:
            time, scores = frame
            longer = _extend(prefixes, scores)
            return jax.tree.map(lambda new, old: jnp.where(time < count, new, old), longer, prefixes), None

        impossible = jnp.full(beam, -jnp.inf)
        empty = _Prefixes(
            jnp.full((beam, len(row)), NO_LABEL), jnp.zeros(beam, int), impossible.at[0].set(0), impossible
        )
        found, _ = lax.scan(read, empty, (jnp.arange(len(row)), row))
        return found.labels, jnp.logaddexp(found.after_blank, found.after_label)

    return jax.vmap(search)(log_probs, frames)


def _extend(prefixes: _Prefixes, scores: Array) -> _Prefixes:
    labels, lengths, after_blank, after_label = prefixes
    (beam, time), vocabulary = labels.shape, len(scores) - 1
    total, at_last = jnp.logaddexp(after_blank, after_label), jnp.arange(time) == lengths[:, None] - 1
    last = jnp.where(at_last, labels, NO_LABEL).max(1)
    is_last = jnp.arange(vocabulary) == last[:, None]
    grown = jnp.where(is_last, after_blank[:, None], total[:, None]) + scores[:-1]  # a double label needs a blank

    # A prefix that grows into one which is already in the beam adds to that one.
    is_parent = (labels[:, None] == jnp.where(at_last, NO_LABEL, labels)).all(-1) & (lengths > 0) & jnp.isfinite(total)
    arriving = jax.nn.logsumexp(jnp.where(is_parent, grown[:, last], -jnp.inf), 0)
    grown = jnp.where((is_parent[..., None] & is_last).any(1), -jnp.inf, grown)
    stay_blank, stay_label = total + scores[-1], jnp.logaddexp(after_label + scores[last], arriving)

    best, picks = lax.top_k(jnp.concatenate([jnp.logaddexp(stay_blank, stay_label), grown.ravel()]), beam)
    grows = picks >= beam
    parents, label = jnp.where(grows, (picks - beam) // vocabulary, picks), (picks - beam) % vocabulary
    writing = grows[:, None] & (jnp.arange(time) == lengths[parents, None])
    return _Prefixes(
        jnp.where(writing, label[:, None], labels[parents]),
        lengths[parents] + grows,
        jnp.where(grows, -jnp.inf, stay_blank[parents]),
        jnp.where(grows, best, stay_label[parents]),
    )
