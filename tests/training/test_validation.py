"""The best checkpoint, patience, several splits, and what a run records of itself."""

import json
import shutil

import numpy as np
import pytest

import unitjax
from tests.commands import call
from tests.support import DIALOGUE, read_json, read_jsonl, run, tiny_config, tiny_flags
from unitjax import UserError
from unitjax.training.config import OptimizerConfig
from unitjax.training.optimizer import learning_rate

# With more loss counted as better, the first validation stays the best.
WORST = {"train.maximize_best_checkpoint_metric": True, "train.best_checkpoint_metric": "edge_nll"}
WORST |= {"train.save_interval_updates": 2, "train.patience": 2, "optimizer.lr": 0.003, "optimizer.warmup_updates": 0}


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    """A run that is stopped and resumed while its patience runs out, and the lines that a callback got."""
    folder, lines = tmp_path_factory.mktemp("patience"), []
    data = shutil.copytree(DIALOGUE / "text", folder / "data")
    for channel in ("unitA", "unitB"):
        (data / f"first.{channel}").write_text((data / f"valid.{channel}").read_text().partition("\n")[0])
    changes = WORST | {"data.path": data, "data.valid_subset": "valid,first"}
    for last in (4, 100, 100):
        config = tiny_config(changes | {"train.max_update": last})
        outcome = unitjax.fit(config, folder / "run", [lambda step, values: lines.append({"step": step} | values)])
    return outcome, lines


def test_the_chosen_metric_keeps_the_best_and_patience_outlasts_a_restart(impatient):
    outcome, _ = impatient
    assert (outcome.step, outcome.best.name, outcome.stopped_by) == (6, "2", None)


def test_each_split_gets_the_score_that_evaluate_gives_it(impatient, capsys):
    outcome, _ = impatient
    call("evaluate", "--checkpoint=latest", "--split=valid,first", "--precision=float32", cwd=outcome.workdir)
    scores = json.loads(capsys.readouterr().out)
    assert scores["valid"]["loss"] == pytest.approx(outcome.validation["loss"], rel=1e-5)
    assert scores["first"]["loss"] == pytest.approx(outcome.validation["splits"]["first"]["loss"], rel=1e-5)
    assert scores["first"]["frames"] < scores["valid"]["frames"]


def test_a_callback_gets_every_line_of_the_log(impatient):
    outcome, lines = impatient
    assert lines == read_jsonl(outcome.workdir / "metrics.jsonl")


def test_a_workdir_says_what_it_ran_and_runs_compare_by_what_differs(impatient, tmp_path):
    first = impatient[0].workdir
    described = read_json(first / "run.json")
    assert [start["step"] for start in described["starts"]] == [0, 4, 6]
    assert (
        described["starts"][0]["devices"] == {"cpu": 1}
        and described["starts"][0]["versions"]["numpy"] == np.__version__
    )
    second = shutil.copytree(first, tmp_path / "second")
    described["config"]["optimizer"]["adam_betas"] = [0.5, 0.5]
    (second / "run.json").write_text(json.dumps(described))
    rows = unitjax.compare_runs([first, second])
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5, 6] * 2 and {"loss", "valid_loss"} <= rows[1].keys()
    assert [name for name in rows[0] if "." in name] == ["optimizer.adam_betas"]
    assert rows[-1]["optimizer.adam_betas"] == (0.5, 0.5) and rows[-1]["run"] == str(second)


def test_another_programs_run_json_is_kept(tmp_path):
    (tmp_path / "run.json").write_text("{}")
    with pytest.raises(UserError, match="not as unitjax wrote it"):
        unitjax.fit(tiny_config(), tmp_path)
    assert (tmp_path / "run.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.best_checkpoint_metric": "edge_acuracy"}, "Did you mean edge_accuracy"),
        ({"train.evaluate_options": ["beam=1"]}, "needs decoding"),
        ({"train.patience": 1, "data.valid_subset": None}, "without a split"),
        ({"train.encoder_freezing_updates": 1}, "has no encoder"),
    ],
)
def test_options_that_cannot_work_are_refused_before_training(changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        unitjax.fit(tiny_config(changes), tmp_path / "run")
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_tri_stage_rises_holds_falls_and_stays():
    stages = {"warmup_updates": 10, "hold_steps": 10, "decay_steps": 20, "final_lr_scale": 0.04}
    config = OptimizerConfig(lr_scheduler="tri_stage", lr=1, warmup_init_lr=0, **stages)
    rates = learning_rate(config, np.array([5, 10, 20, 30, 40, 99]), 100)
    np.testing.assert_allclose(rates, [0.5, 1, 1, 0.2, 0.04, 0.04], rtol=1e-5)


def test_max_sentences_limits_the_rows_of_a_dialogue_batch(impatient):
    task = unitjax.load(impatient[0].workdir).task
    rows = [
        max(batch.rows for batch in task.source(tiny_config(changes).data, "train", training=True).plan)
        for changes in ({}, {"data.max_sentences": 2})
    ]
    assert rows == [6, 2]


@pytest.mark.slow
def test_weights_and_biases_gets_the_config_and_the_metrics_offline(tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    offline |= {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CACHE", "CONFIG", "DATA")}
    run("train", *tiny_flags(tmp_path / "run", {"train.wandb_project": "trial"}), env=offline)
    (record,) = (tmp_path / "run/wandb").glob("offline-run-*/*.wandb")
    last = read_jsonl(tmp_path / "run/metrics.jsonl")[-1]["valid_loss"]
    assert all(text.encode() in record.read_bytes() for text in ("valid_loss", repr(last), "decoder_layers"))
