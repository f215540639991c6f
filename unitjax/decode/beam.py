"""Beam search over all channels jointly, as one compiled loop. Axes are those of `state`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from unitjax.decode.rules import Rules
from unitjax.decode.state import Hypotheses, Model, Prompts, advance, read_chunk, read_prompts, write_frames

Carry = tuple[Hypotheses, Array, Array, Any]


def beam_search(model: Model, prompts: Prompts, rules: Rules, *, beam: int, prefill: int) -> tuple[Array, Array, Array]:
    """Frames and their log-probabilities, both [B, K, C, T], best first, and which of the K beams exist."""
    state, prompt_scores, cache = read_prompts(model, prompts, rules, beam, prefill)
    rows = jnp.arange(len(prompts.total))[:, None]

    def extend(carry: Carry) -> Carry:
        state, totals, frame_scores, cache = carry
        answer, cache = read_chunk(model, prompts, rules, state, cache, 1)
        new_totals, parents, chosen = best_extensions(totals, answer.scores[..., 0, :])
        going = state.length < prompts.total[:, None]
        totals, parents = jnp.where(going, new_totals, totals), jnp.where(going, parents, jnp.arange(beam))
        state, answer, frame_scores = jax.tree.map(lambda x: x[rows, parents], (state, answer, frame_scores))
        chosen_scores = jnp.take_along_axis(answer.scores[..., 0, :], chosen[..., None], -1)
        frame_scores = write_frames(frame_scores, chosen_scores, state.length)
        state = advance(state, answer, chosen[..., None], going.astype(jnp.int32), prompts.total)
        return state, totals, frame_scores, cache

    # The prompt's score is common to all beams; leaving it out keeps their differences exact.
    totals = jnp.full(state.length.shape, -jnp.inf).at[:, 0].set(0)
    state, totals, frame_scores, _ = lax.while_loop(
        lambda carry: (carry[0].length < prompts.total[:, None]).any(),
        extend,
        (state, totals, jnp.repeat(prompt_scores[:, None], beam, 1), cache),
    )
    return state.frames, frame_scores, jnp.isfinite(totals)


def best_extensions(totals: Array, scores: Array) -> tuple[Array, Array, Array]:
    """The K best ways to give a beam a unit on each channel: their totals, parents and units [B, K, C].

    Channels are decided in turn while the later ones count at their best. A partial choice then has the
    value of its best completion, so pruning to K loses nothing, and no V ** C table is needed.
    """
    rows, beams, channels, vocabulary = scores.shape
    row = jnp.arange(rows)[:, None]
    best = scores.max(-1, keepdims=True)
    regret = jnp.where(jnp.isfinite(scores), scores - best, -jnp.inf)
    totals += best.sum((2, 3))
    parents, units = jnp.broadcast_to(jnp.arange(beams), totals.shape), jnp.zeros((rows, beams, 0), jnp.int32)
    for channel in range(channels):
        totals, picks = lax.top_k((totals[..., None] + regret[row, parents, channel]).reshape(rows, -1), beams)
        earlier, unit = jnp.divmod(picks, vocabulary)
        parents, units = parents[row, earlier], jnp.concatenate([units[row, earlier], unit[..., None]], -1)
    return totals, parents, units
