"""Beam search over all channels jointly, as one compiled loop. Axes are those of `state`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from unitjax.decode.rules import Rules
from unitjax.decode.state import (
    Cache,
    Hypotheses,
    Model,
    Prompts,
    Start,
    advance,
    has_room,
    read_chunk,
    repeat_passes,
    write_frames,
)

_BLOCK_SIZES = range(96, 15, -1)


class Found(NamedTuple):
    """Each row's beams: best first if they run to a given length, and otherwise in the order of ending."""

    frames: Int[Array, "B K C T"]
    frame_scores: Float[Array, "B K C T"]  # log-probabilities
    exists: Bool[Array, "B K"]
    complete: Bool[Array, " B"]  # false if the search ran out of slots, or of frames before its end


class _Search(NamedTuple):
    state: Hypotheses
    totals: Float[Array, "B K"]  # minus infinity where there is no beam
    frame_scores: Array
    cache: Cache
    ended: Found


def beam_search(model: Model, prompts: Prompts, rules: Rules, start: Start) -> Found:
    (count, beam), end = start.state.length.shape, rules.end
    rows = jnp.arange(count)[:, None]

    def going(search: _Search) -> Array:
        unfinished = search.state.length[:, :1] < prompts.total[:, None]
        return unfinished & ~search.ended.complete[:, None] & has_room(search.state)

    def extend(search: _Search) -> _Search:
        state, totals, frame_scores, cache, ended = search
        moves = going(search)
        answer, cache = read_chunk(model, prompts, rules, state, cache, 1)
        scores = answer.scores[..., 0, :]
        if rules.may_end:
            end_scores = jnp.where(moves, scores[:, :, 0, end], -jnp.inf)
            scores = jnp.where(jnp.arange(scores.shape[-1]) == end, -jnp.inf, scores)
        new_totals, parents, chosen, chosen_scores = best_extensions(totals, scores)
        if rules.may_end:
            ended = _retire(search, end_scores, new_totals, end)
            ended = ended._replace(complete=jnp.where(moves[:, 0], ended.complete, search.ended.complete))
        totals, parents = jnp.where(moves, new_totals, totals), jnp.where(moves, parents, jnp.arange(beam))
        state, answer, frame_scores = jax.tree.map(lambda x: x[rows, parents], (state, answer, frame_scores))
        frame_scores = write_frames(frame_scores, chosen_scores[..., None], state.length)
        state = advance(state, answer, chosen[..., None], moves.astype(jnp.int32), prompts.total)
        return _Search(state, totals, frame_scores, cache, ended)

    # The prompt's score is common to all beams; leaving it out keeps their differences exact.
    totals = jnp.full((count, beam), -jnp.inf).at[:, 0].set(0)
    frame_scores = jnp.repeat(start.scores[:, None], beam, 1)
    nothing = Found(start.state.frames, frame_scores, jnp.zeros((count, beam), bool), jnp.zeros(count, bool))
    search = repeat_passes(
        lambda search: going(search).any(), extend, _Search(start.state, totals, frame_scores, start.cache, nothing)
    )
    if rules.may_end:
        return search.ended
    complete = search.state.length[:, 0] == prompts.total
    return Found(search.state.frames, search.frame_scores, jnp.isfinite(search.totals), complete)


def _retire(search: _Search, end_scores: Array, new_totals: Array, end: int) -> Found:
    """A beam ends if that is among the K best moves of its row. The row is complete once K have ended."""
    state, ended, (count, beam) = search.state, search.ended, end_scores.shape
    rows = jnp.arange(count)[:, None]
    best, moves = lax.top_k(jnp.concatenate([search.totals + end_scores, new_totals], 1), beam)
    ending = (moves < beam) & jnp.isfinite(best)
    places = jnp.where(ending, ended.exists.sum(1, keepdims=True) + ending.cumsum(1) - 1, -1)
    filling = places[:, None] == jnp.arange(beam)[:, None]  # [B, place, move]
    new, parents = filling.any(-1), jnp.where(filling, moves[:, None], 0).sum(-1)

    last = jnp.arange(state.frames.shape[-1]) - state.length[:, :1, None, None]
    scored = (last == 0) & (jnp.arange(state.frames.shape[2]) == 0)[:, None]
    frames = jnp.where(last < 0, state.frames[rows, parents], end)
    scores = jnp.where(scored, end_scores[rows, parents][..., None, None], 0)
    scores = jnp.where(last < 0, search.frame_scores[rows, parents], scores)
    exists = ended.exists | new
    return Found(
        jnp.where(new[..., None, None], frames, ended.frames),
        jnp.where(new[..., None, None], scores, ended.frame_scores),
        exists,
        exists.all(1) | ~jnp.isfinite(new_totals).any(1),  # slicing would make XLA sort whole rows for the top k
    )


def best_extensions(totals: Array, scores: Array) -> tuple[Array, Array, Array, Array]:
    """The K best ways to give a beam a unit on each channel: totals, parents, and units and their scores [B, K, C].

    Channels are decided in turn while the later ones count at their best. A partial choice then has the
    value of its best completion, so pruning to K loses nothing, and no V ** C table is needed.
    """
    rows, beams, channels, vocabulary = scores.shape
    row, size = jnp.arange(rows)[:, None], min(_BLOCK_SIZES, key=lambda size: -vocabulary % size)
    blocks = jnp.pad(scores, [(0, 0)] * 3 + [(0, -vocabulary % size)], constant_values=-jnp.inf)
    blocks = blocks.reshape(rows, beams, channels, -1, size)
    peaks = blocks.max(-1)
    best = peaks.max(-1)
    totals += best.sum(2)
    best = jnp.where(jnp.isfinite(best), best, 0)
    parents, units = jnp.broadcast_to(jnp.arange(beams), totals.shape), jnp.zeros((rows, beams, 0), jnp.int32)
    unit_scores = jnp.zeros((rows, beams, 0))
    for channel in range(channels):
        # The K best units lie in the K blocks of highest peak, and sorting costs far more than a maximum.
        own_best = best[row, parents, channel][..., None]
        bounds = totals[..., None] + (peaks[row, parents, channel] - own_best)
        owners, places = jnp.divmod(lax.top_k(bounds.reshape(rows, -1), beams)[1], peaks.shape[-1])
        kept = blocks[row, parents[row, owners], channel, places]
        values = totals[row, owners][..., None] + (kept - own_best[row, owners])
        totals, picks = lax.top_k(values.reshape(rows, -1), beams)
        block, offset = jnp.divmod(picks, size)
        earlier, unit = owners[row, block], jnp.minimum(places[row, block] * size + offset, vocabulary - 1)
        parents, units = parents[row, earlier], jnp.concatenate([units[row, earlier], unit[..., None]], -1)
        unit_scores = jnp.concatenate([unit_scores[row, earlier], kept[row, block, offset][..., None]], -1)
    return totals, parents, units, unit_scores
