import itertools
from collections import Counter

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from rapidfuzz.distance import Levenshtein

from unitjax.decode.ctc import prefix_search
from unitjax.models.losses import ctc, ctc_errors

BLANK, FRAMES = 2, 5
search = jax.jit(prefix_search, static_argnums=2)
judge = jax.jit(lambda *inputs: (*ctc(*inputs, BLANK), ctc_errors(*inputs, BLANK)))


def collapse(path):
    return tuple(int(label) for label, _ in itertools.groupby(path) if label != BLANK)


def every_output(log_probs):
    chances = Counter()
    for path in itertools.product(range(3), repeat=len(log_probs)):
        chances[collapse(path)] += np.exp(log_probs[np.arange(len(path)), list(path)].sum())
    return chances


def random_log_probs(seed):
    return np.log(np.random.default_rng(seed).dirichlet(np.ones(3), FRAMES), dtype=np.float32)


@hypothesis.given(st.integers(0, 999), st.integers(1, FRAMES))
def test_a_wide_beam_finds_every_output_with_the_chance_of_all_its_paths(seed, frames):
    log_probs = random_log_probs(seed)
    (labels,), (scores,) = jax.device_get(search(log_probs[None], np.array([frames]), 40))
    found = [
        (tuple(row[row >= 0]), np.exp(score)) for row, score in zip(labels, scores, strict=True) if score > -np.inf
    ]
    expected = every_output(log_probs[:frames])
    assert len(found) == len(expected) and dict(found) == pytest.approx(expected, rel=1e-4)
    assert sorted(scores, reverse=True) == list(scores)


@hypothesis.given(st.integers(0, 999), st.integers(1, FRAMES), st.lists(st.integers(0, 1), max_size=4))
def test_the_loss_and_the_errors_agree_with_enumeration(seed, frames, labels):
    log_probs, padded = random_log_probs(seed), np.array([labels + [BLANK] * (4 - len(labels))])
    (loss,), (fits,), (errors,) = judge(log_probs[None], np.array([frames]), padded, np.array([len(labels)]))
    chance = every_output(log_probs[:frames])[tuple(labels)]
    assert fits == (chance > 0) and loss == pytest.approx(-np.log(chance or 1), abs=1e-4)
    assert errors == Levenshtein.distance(collapse(log_probs[:frames].argmax(1)), labels)
