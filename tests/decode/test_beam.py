import jax
import numpy as np
import pytest

from tests.decode.toy import FREE, Toy, batch, random_prompt
from unitjax.decode.beam import beam_search
from unitjax.decode.state import read_prompts


def search(toy, prompts, beam):
    """For each prompt, its (frames, total score), best first."""
    function = jax.jit(lambda rows, rules: beam_search(toy, rows, rules, read_prompts(toy, rows, rules, beam, 8)))
    frames, scores, exists, _ = jax.device_get(function(batch(*prompts), toy.rules))
    return [
        [(frames[row, k, :, :n].tolist(), scores[row, k, :, :n].sum()) for k in np.flatnonzero(exists[row])]
        for row, n in enumerate(prompt.shape[1] for prompt in prompts)
    ]


def assert_same(found, expected):
    np.testing.assert_allclose([score for _, score in found], [score for _, score, *_ in expected], atol=1e-4)
    assert {str(frames) for frames, _ in found} == {str(frames.tolist()) for frames, *_ in expected}


@pytest.mark.parametrize(("channels", "durations", "frames"), [(1, False, 4), (2, False, 2), (2, True, 2)])
def test_a_beam_wide_enough_finds_every_path_in_the_order_of_exhaustive_search(channels, durations, frames):
    toy = Toy(channels, durations)
    prompt = np.pad(random_prompt(0, channels, 3, 3), ((0, 0), (0, frames)), constant_values=FREE)
    expected = sorted(toy.every_path(prompt), key=lambda path: -path[1])
    assert 5 < len(expected) <= 100
    assert_same(search(toy, [prompt], beam=100)[0], expected)


@pytest.mark.parametrize(("channels", "delayed", "ngram"), [(1, True, 2), (2, False, 0), (2, True, 3), (3, True, 1)])
def test_a_narrow_beam_keeps_the_best_joint_extensions_at_every_frame(channels, delayed, ngram):
    toy = Toy(channels, delayed=delayed, ngram=ngram, seed=1)
    prompts = [random_prompt(seed, channels, known=seed, total=6 + 2 * seed) for seed in range(6)]
    for prompt, found in zip(prompts, search(toy, prompts, beam=4), strict=True):
        beams = [(np.zeros((channels, 0), int), 0)]
        for frame in prompt.T:
            longer = [(path, score + more) for past, score in beams for path, more, _ in toy.extensions(past, frame)]
            beams = sorted(longer, key=lambda beam: -beam[1])[:4]
        assert_same(found, beams)
