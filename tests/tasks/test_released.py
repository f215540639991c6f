"""Runs that an earlier release wrote. The dialogue one is in test_recipes.py."""

import shutil

import pytest

import unitjax
from tests.support import FIXTURES, losses, read_json

RUNS = FIXTURES / "format1_tasks"
EXPECTED = read_json(RUNS / "expected.json")


@pytest.mark.parametrize("name", EXPECTED)
def test_a_run_in_format_1_validates_and_resumes_as_it_did_when_released(tmp_path, name):
    expected = EXPECTED[name]
    workdir, changes = shutil.copytree(RUNS / name, tmp_path / name), expected["changes"]
    assert unitjax.load(workdir).config.task == name
    outcome = unitjax.fit(unitjax.load_config(name, changes), workdir)
    assert outcome.validation["loss"] == pytest.approx(expected["valid_loss"], rel=1e-5)
    unitjax.fit(unitjax.load_config(name, changes | {"train.max_update": 4}), workdir)
    assert [loss for _, loss in losses(workdir)] == pytest.approx(expected["later_losses"], rel=1e-4)
