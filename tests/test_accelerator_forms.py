"""The operations and decoding loops that a GPU gets, run on this machine against its own."""

import jax
import pytest

import unitjax
from tests.support import DIALOGUE, reference_model
from unitjax.backend import runtime
from unitjax.backend.accelerators import GpuBackend


def test_a_gpus_operations_and_loops_give_the_same_scores_samples_and_beams(monkeypatch):
    units = (DIALOGUE / "text/train.unitA").read_text().split()
    prompts = [{"unitA": units[:size], "unitB": units[50 : 50 + size]} for size in (3, 10)]

    def results(model):
        beams = [each for found in model.beam_search(prompts, frames=13, beam=4) for each in found]
        texts = model.sample(prompts, frames=13, seed=1), [each.units for each in beams]
        return texts, [each.score for each in beams] + [each["log_probability"] for each in model.score(prompts)]

    texts, scores = results(reference_model("dlm5"))
    monkeypatch.setitem(runtime.BACKENDS, jax.default_backend(), GpuBackend)
    model = unitjax.load(DIALOGUE / "dlm5.pt", DIALOGUE / "bin", precision="float32")
    assert isinstance(model.task.backend, GpuBackend)
    assert results(model) == (texts, pytest.approx(scores, abs=1e-4))
