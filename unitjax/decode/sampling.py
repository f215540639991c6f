"""Sampling, as one compiled loop. Axes are those of `state`.

Units mostly repeat, so each pass guesses that they will and scores several positions at once. It keeps
them up to the first wrong guess. A frame's random draw depends on its time, not on the pass that reaches
it, so the result is that of going a frame at a time.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from unitjax.decode.rules import Rules
from unitjax.decode.state import Hypotheses, Model, Prompts, advance, frames_at, read_chunk, read_prompts, write_frames

CHUNK = 3


def sample(
    model: Model,
    prompts: Prompts,
    rules: Rules,
    key: Array,
    salts: Array,
    *,
    prefill: int,
    top_k: int | None = None,
    top_p: Array | float | None = None,
    chunk: int = CHUNK,
) -> Array:
    """Frames [B, K, C, T]. `salts` [B, K, T] are folded into the key to give each frame's draw."""
    state, _, cache = read_prompts(model, prompts, rules, salts.shape[1], prefill)

    def extend(carry: tuple[Hypotheses, Any]) -> tuple[Hypotheses, Any]:
        state, cache = carry
        times = state.length[..., None] + jnp.arange(chunk)
        guess = _guess(state, frames_at(prompts.given[:, None], times, rules.start), rules.start)
        state = state._replace(frames=write_frames(state.frames, guess, state.length))
        answer, cache = read_chunk(model, prompts, rules, state, cache, chunk)

        scores = keep_likeliest(answer.scores, top_k, top_p)
        channels, vocabulary = rules.allowed.shape
        draw = jnp.vectorize(
            lambda salt: jax.random.gumbel(jax.random.fold_in(key, salt), (channels, vocabulary)), signature="()->(c,v)"
        )
        chosen = (scores + draw(jnp.take_along_axis(salts, times, -1, mode="clip")).swapaxes(2, 3)).argmax(-1)
        right = (chosen == guess).all(2).at[..., -1].set(False)
        count = jnp.minimum(right.argmin(-1) + 1, prompts.total[:, None] - state.length)
        return advance(state, answer, chosen, count, prompts.total), cache

    return lax.while_loop(lambda carry: (carry[0].length < prompts.total[:, None]).any(), extend, (state, cache))[
        0
    ].frames


def _guess(state: Hypotheses, given: Array, start: int) -> Array:
    guesses = [frames_at(state.frames, state.length[..., None] - 1, start)]
    for frame in jnp.split(given, given.shape[-1], -1):
        guesses.append(jnp.where(frame >= 0, frame, guesses[-1]))
    return jnp.concatenate(guesses[1:], -1)


def keep_likeliest(scores: Array, top_k: int | None, top_p: Array | float | None) -> Array:
    """Keeps the `top_k` best units, and of those the fewest that hold `top_p` of their probability."""
    if top_k is None and top_p is None:
        return scores
    best = lax.top_k(scores, min(top_k or scores.shape[-1], scores.shape[-1]))[0]
    if top_p is not None:
        shares = jax.nn.softmax(best)
        best = jnp.where(shares.cumsum(-1) - shares < top_p, best, jnp.inf)
    return jnp.where(scores >= best.min(-1, keepdims=True), scores, -jnp.inf)
