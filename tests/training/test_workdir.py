"""Which folders a run may use, and which checkpoint a path means. The run is one that the first release stored."""

import json
import shutil

import pytest

import unitjax
from tests.support import DIALOGUE, FIXTURES, tiny_config
from unitjax import UserError
from unitjax.tasks.loading import export, read_checkpoint
from unitjax.training.run import Run


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURES / "format1", tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize(
    ("losses", "best"),
    [
        ({4: 3.0, 20: 2.0, 100: 2.5}, 20),
        ({4: 3.0, 20: 2.0, 100: None}, 20),
        ({4: 2.0, 20: 2.0, 100: 2.5}, 20),
        ({4: None, 20: None, 100: None}, 100),
    ],
)
def test_a_workdir_means_its_best_step_and_resumes_from_its_latest(stored, losses, best):
    for step, loss in losses.items():
        folder = shutil.copytree(FIXTURES / "format1/checkpoints/4", stored / f"checkpoints/{step}", dirs_exist_ok=True)
        (folder / "metrics/metrics").write_text(json.dumps({"loss": loss}))
        if loss is None:
            shutil.rmtree(folder / "metrics")
    for name in ("backup_999", "0999", "999.old"):
        shutil.copytree(FIXTURES / "format1/checkpoints/4", stored / "checkpoints" / name)
    for path, step in [("", best), ("checkpoints", best), ("latest", 100), ("checkpoints/latest", 100)]:
        assert read_checkpoint(stored / path).origin == str(stored / f"checkpoints/{step}")
    with Run(stored) as run:
        assert run.step == 100


def test_a_folder_that_is_really_named_latest_is_read_as_itself(stored):
    assert read_checkpoint(stored.rename(stored.with_name("latest"))).origin.endswith("latest/checkpoints/4")
    with pytest.raises(UserError, match="does not exist"):
        read_checkpoint(stored / "latest")


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("converted", "is a checkpoint|already exists"),
        ("run/checkpoints", "keeps its steps|already exists"),
        ("run/checkpoints/4/more", "is a checkpoint"),
        ("run/checkpoints/9", "keeps its steps"),
        ("run/latest", "the latest step"),
        ("run/expected.json", "is a file|already exists"),
    ],
)
def test_nothing_is_trained_or_converted_into_the_place_of_other_weights(stored, tmp_path, place, message):
    export(stored, tmp_path / "converted")
    before = contents(tmp_path)
    with pytest.raises(UserError, match=message):
        unitjax.fit(tiny_config(), tmp_path / place)
    with pytest.raises(UserError, match=message):
        export(stored, tmp_path / place)
    assert contents(tmp_path) == before


def test_a_run_does_not_go_on_from_a_converted_checkpoint(tmp_path):
    export(DIALOGUE / "dlm5.pt", tmp_path / "checkpoints/5", data=DIALOGUE / "bin")
    with pytest.raises(UserError, match="holds only weights"):
        unitjax.fit(tiny_config(), tmp_path)


def test_another_programs_log_is_refused_and_left_as_it_is(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 10, "accuracy": 0.9}\n')
    before = contents(tmp_path)
    with pytest.raises(UserError, match=r"metrics\.jsonl has lines that unitjax did not write"):
        unitjax.fit(tiny_config(), tmp_path)
    assert contents(tmp_path) == before
