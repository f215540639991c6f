"""Sampling, as one compiled loop. Axes are those of `state`.

Each pass scores several positions at once, on a guess of the frames to come, and keeps them up to the first
wrong guess. A channel is guessed to do what the pass before found for it, and then to stay on its unit. A
frame's random draw depends on its time, not on the pass that reaches it, so those guesses are mostly right,
and the result is that of going a frame at a time.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from unitjax.decode.rules import Rules
from unitjax.decode.state import Cache, Hypotheses, Model, Prompts, Start, advance, frames_at, read_chunk, repeat_passes

CHUNK = 5


class FrameSeeds:
    """A random seed for each draw and frame. It depends on nothing but what is given up to that frame."""

    def __init__(self, draws: np.ndarray):
        self._random = np.random.RandomState(0)
        self._latest = draws.astype(np.uint32)[:, None] * np.uint32(0x9E3779B9)

    def __call__(self, given: np.ndarray) -> np.ndarray:
        """The next frames [C, T], negative where they are free, to frame_seeds [draw, T]."""
        factors = self._random.randint(2**32, size=given.T.shape, dtype=np.uint32) | 1
        terms = (factors * (given.T + 2).astype(np.uint32)).sum(1, dtype=np.uint32)
        frame_seeds = self._latest + terms.cumsum(dtype=np.uint32)
        self._latest = frame_seeds[:, -1:] if given.size else self._latest
        return frame_seeds


def sample(
    model: Model,
    prompts: Prompts,
    rules: Rules,
    start: Start,
    key: Array,
    frame_seeds: Array,
    *,
    top_k: int | None = None,
    top_p: Array | float | None = None,
    chunk: int = CHUNK,
    passes_per_check: int | None = None,
) -> tuple[Hypotheses, Cache]:
    """The finished samples, and the cache. `frame_seeds` [B, K, T] are folded into the key to give each frame's draw.

    Where a sample may end, its end symbol is repeated after it.
    """
    channels, vocabulary = rules.allowed.shape
    draw = jnp.vectorize(
        lambda frame_seed: jax.random.gumbel(jax.random.fold_in(key, frame_seed), (channels, vocabulary)),
        signature="()->(c,v)",
    )

    def extend(carry: tuple[Hypotheses, Cache]) -> tuple[Hypotheses, Cache]:
        state, cache = carry
        state = state._replace(frames=jnp.where(prompts.given[:, None] >= 0, prompts.given[:, None], state.frames))
        answer, cache = read_chunk(model, prompts, rules, state, cache, chunk)
        times = state.length[..., None] + jnp.arange(chunk)
        noise = draw(jnp.take_along_axis(frame_seeds, times, -1, mode="clip")).swapaxes(2, 3)
        if rules.stops:
            present = frames_at(state.frames, times - 1, rules.start)
            chosen = _stay_or_change(answer.scores, noise, present, top_k, top_p)
        else:
            chosen = (keep_likeliest(answer.scores, top_k, top_p) + noise).argmax(-1)

        right = (chosen == frames_at(state.frames, times, rules.start)).at[..., -1].set(False)
        first_wrong = right.argmin(-1, keepdims=True)
        chosen = jnp.take_along_axis(chosen, jnp.minimum(jnp.arange(chunk), first_wrong), -1)
        count, left = first_wrong.min((2, 3)) + 1, prompts.total[:, None] - state.length
        if rules.may_end:
            ended = (chosen[:, :, 0] == rules.end).cumsum(-1) > 0
            chosen = jnp.where(ended[:, :, None], rules.end, chosen)
            count = jnp.where((ended & (jnp.arange(chunk) < count[..., None])).any(-1), left, count)
        count = jnp.minimum(count, left)
        return advance(state, answer, chosen, count, prompts.total), cache

    def unfinished(carry: tuple[Hypotheses, Cache]) -> Array:
        return (carry[0].length < prompts.total[:, None]).any()

    return repeat_passes(unfinished, extend, (start.state, start.cache), passes_per_check)


def _stay_or_change(
    scores: Array, noise: Array, present: Array, top_k: int | None, top_p: Array | float | None
) -> Array:
    """Draws whether the `present` unit's run goes on and, apart from that, the unit that would follow it."""
    is_present = present[..., None] == jnp.arange(scores.shape[-1])
    others, staying = jnp.where(is_present, -jnp.inf, scores), jnp.where(is_present, scores, -jnp.inf).max(-1)
    log_uniform = -jnp.exp(-jnp.where(is_present, noise, 0).sum(-1))  # from the Gumbel noise that no other unit uses
    stays = (log_uniform < staying) | jnp.isneginf(others).all(-1)
    return jnp.where(stays, present, (keep_likeliest(others, top_k, top_p) + noise).argmax(-1))


def keep_likeliest(scores: Array, top_k: int | None, top_p: Array | float | None) -> Array:
    """Keeps the `top_k` best units, and of those the fewest that hold `top_p` of their probability."""
    if top_k is None and top_p is None:
        return scores
    best = lax.top_k(scores, min(top_k or scores.shape[-1], scores.shape[-1]))[0]
    if top_p is not None:
        shares = jax.nn.softmax(best)
        best = jnp.where((shares.cumsum(-1) - shares < top_p).at[..., 0].set(True), best, jnp.inf)
    return jnp.where(scores >= best.min(-1, keepdims=True), scores, -jnp.inf)
