from collections import Counter

import jax
import numpy as np
import pytest

from tests.decode.toy import FREE, Toy, batch, random_prompt
from unitjax.decode.sampling import keep_likeliest, sample
from unitjax.decode.state import read_prompts


def draw(toy, prompts, samples, slots=512, **options):
    frame_seeds = np.arange(len(prompts) * samples * slots, dtype=np.uint32).reshape(len(prompts), samples, slots)

    @jax.jit
    def function(rows, rules, key, frame_seeds):
        return sample(toy, rows, rules, read_prompts(toy, rows, rules, samples, 8), key, frame_seeds, **options)[
            0
        ].frames

    return np.asarray(function(batch(*prompts, slots=slots), toy.rules, jax.random.key(0), frame_seeds))


def test_samples_follow_the_models_distribution():
    toy, prompt = Toy(2), np.array([[0, 1, FREE, FREE, FREE], [2, 2, FREE, 1, FREE]])
    chances = {path.astype(np.int32).tobytes(): chance for path, _, chance in toy.every_path(prompt)}
    counts = Counter(frames.tobytes() for frames in draw(toy, [prompt] * 4000, 2, slots=32)[..., :5].reshape(-1, 2, 5))
    assert len(chances) > 8 and counts.keys() <= chances.keys()
    chi_square = sum((counts[path] - 8000 * chance) ** 2 / (8000 * chance) for path, chance in chances.items())
    assert chi_square < len(chances) + 5 * (2 * len(chances)) ** 0.5


@pytest.mark.parametrize(("channels", "delayed", "ngram"), [(1, True, 0), (2, False, 2), (3, True, 3)])
def test_guessing_ahead_gives_what_a_frame_at_a_time_gives_and_obeys_the_rules(channels, delayed, ngram):
    toy = Toy(channels, delayed=delayed, ngram=ngram)
    prompts = [random_prompt(seed, channels, known=seed, total=10 + 4 * seed) for seed in range(8)]
    ahead, stepwise = draw(toy, prompts, 3), draw(toy, prompts, 3, chunk=1)
    for prompt, samples, expected in zip(prompts, ahead, stepwise, strict=True):
        total = prompt.shape[1]
        np.testing.assert_array_equal(samples[..., :total], expected[..., :total])
        for frames in samples:
            for time in range(total):
                choices = toy.choices(frames[:, :time], prompt[:, time])
                assert all(unit in choice for unit, choice in zip(frames[:, time], choices, strict=True))


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"),
    [
        (2, None, [1, 3]),
        (9, None, [0, 1, 2, 3]),
        (None, 0.3, [1]),
        (None, 0.7, [1, 3]),
        (None, 0.85, [0, 1, 3]),
        (2, 0.6, [1]),
    ],
)
def test_top_k_and_top_p_keep_the_likeliest(top_k, top_p, kept):
    scores = np.append(np.log([0.15, 0.5, 0.05, 0.3]), -np.inf)
    assert np.flatnonzero(np.isfinite(keep_likeliest(scores, top_k, top_p))).tolist() == kept
