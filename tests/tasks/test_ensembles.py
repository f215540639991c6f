"""Ensembles of encoder-decoders, and the models that cannot make one."""

import dataclasses

import jax
import numpy as np
import pytest

import unitjax
from tests.support import FIXTURES
from tests.tasks.sequence_support import batch_of, close, forward
from unitjax import UserError
from unitjax.backend.plain import Backend
from unitjax.data.formats.dictionary import PAD
from unitjax.tasks import registry
from unitjax.tasks.loading import read_checkpoint
from unitjax.tasks.translation.model import TranslationModel
from unitjax.tasks.translation.task import Translation
from unitjax.training.checkpoints import Checkpoint
from unitjax.training.run import Run

PAIRS = FIXTURES / "pairs"
POST, PRE = PAIRS / "transformer_postnorm.pt", PAIRS / "transformer_prenorm.pt"
SOURCES = (PAIRS / "raw/test.de").read_text().splitlines()
SHORT = {"max_len_a": 0, "max_len_b": 6}


def load(*paths):
    return unitjax.load(paths, PAIRS / "bin", precision="float32")


def mean_probability_scores(members, folder, count):
    """For each row, the log of the members' mean probability of each target symbol, from their separate passes."""
    batch = batch_of(members[0], folder, "test", range(count))
    mean = np.mean([jax.nn.softmax(forward(member, batch)[1]) for member in members], 0).reshape(
        count, -1, len(members[0].dictionaries["target"])
    )
    targets = batch["target"].reshape(count, -1)
    return [np.log(row[np.arange(len(ids)), ids])[ids != PAD] for row, ids in zip(mean, targets, strict=True)]


def test_two_translation_models_average_their_probabilities(tmp_path):
    members, ensemble, sources = [load(POST), load(PRE)], load(POST, PRE), SOURCES[:3]
    best = [found[0] for found in ensemble.beam_search(sources, beam=2, **SHORT)]
    (tmp_path / "test.de").write_text("\n".join(sources))
    (tmp_path / "test.en").write_text("\n".join(each.text for each in best))
    expected = mean_probability_scores(members, tmp_path, len(sources))
    for hypothesis, scores in zip(best, expected, strict=True):
        close(hypothesis.token_scores, scores)
    close(ensemble.evaluate(tmp_path, "test", beam=2, **SHORT)["nll"], -np.concatenate(expected).mean())


def test_an_ensemble_of_a_model_with_itself_is_that_model():
    alone, twice = (model.evaluate(PAIRS / "bin", "test", beam=2, **SHORT) for model in (load(POST), load(POST, POST)))
    assert twice == pytest.approx(alone, abs=1e-4)


@pytest.mark.parametrize("name", ["speech2text/s2t_transformer.pt", "speech2unit/s2ut_transformer.pt"])
def test_a_speech_model_with_itself_generates_as_it_does_alone(name):
    path = FIXTURES / name
    alone, twice = (unitjax.load([path] * count, precision="float32") for count in (1, 2))
    inputs = [path.parent / "features/utt0.npy"]
    assert twice.generate(inputs, beam=1, **SHORT) == alone.generate(inputs, beam=1, **SHORT)


def test_members_that_differ_are_refused_by_name():
    first = read_checkpoint(POST, PAIRS / "bin")
    other = dataclasses.replace(read_checkpoint(POST, PAIRS / "bin"), origin="other")
    texts = other.manifest["assets"]["dictionaries"]
    texts["target"] = "new" + texts["target"]
    with pytest.raises(UserError, match="other cannot join the ensemble: it differs in dictionaries"):
        TranslationModel([Translation.restore(each, Backend()) for each in (first, other)], [first, other])
    with pytest.raises(UserError, match="cannot mix the tasks speech_to_text and speech_to_unit"):
        unitjax.load([FIXTURES / "speech2text/s2t_transformer.pt", FIXTURES / "speech2unit/s2ut_transformer.pt"])


@pytest.mark.parametrize("name", ["g2p", "text_to_unit"])
def test_tasks_without_ensembles_are_refused_by_name(tmp_path, name):
    kind, model = registry.find(name)
    with Run(tmp_path) as run:
        task = kind.for_training(unitjax.load_config(name), Backend(), run, None).task
    with pytest.raises(UserError, match=f"{name} models make no ensemble"):
        model([task] * 2, [Checkpoint("", task.manifest(), {})] * 2)
