"""Researchers' own models and tasks, from files outside the package."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import optax
import pytest

import unitjax
from tests.commands import call
from tests.support import TINY, assert_same_weights, read_jsonl, run, tiny_config, weights
from unitjax import UserError
from unitjax.core.options import options
from unitjax.tasks import dialogue, registry
from unitjax.tasks.dialogue.model import DialogueModel
from unitjax.tasks.dialogue.task import Dialogue

EXAMPLES = Path(__file__).parents[2] / "experiments"


@pytest.fixture(autouse=True)
def no_tasks_of_other_tests(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


def test_the_example_model_trains_resumes_evaluates_and_generates_but_is_refused_without_its_code(tmp_path):
    shutil.copy(EXAMPLES / "own_model.py", tmp_path)
    assert len((tmp_path / "own_model.py").read_text().splitlines()) < 80
    changes = TINY | {"loss.partner_weight": 0.5, "train.save_interval_updates": 8}
    flags = ["--config=own_model.py", *(f"--config.{name}={value}" for name, value in changes.items())]
    call("train", *flags, "--config.train.max_update=4", cwd=tmp_path)
    out, _ = run("train", *flags, cwd=tmp_path)
    workdir = tmp_path / "runs/own_model"
    config = unitjax.load_config(tmp_path / "own_model.py", changes)
    assert_same_weights(workdir / "latest", unitjax.fit(config, tmp_path / "unbroken").workdir)

    logged = read_jsonl(workdir / "metrics.jsonl")[-1]
    scores = unitjax.load(workdir / "latest", precision="float32").evaluate()
    assert scores["loss"] == pytest.approx(logged["valid_loss"], rel=1e-5)
    assert scores["loss"] == pytest.approx(scores["next_nll"] + scores["partner_nll"] / 2, 1e-4)
    run("generate", *shlex.split(out.splitlines()[-1])[3:], "--frames=5", cwd=tmp_path)
    assert len(read_jsonl(tmp_path / "continuations.jsonl")) == len(read_jsonl(workdir / "prompts.jsonl"))

    call("convert", f"--checkpoint={workdir}", "--output=shared", "--config=own_model.py", cwd=tmp_path)
    registry._registered.clear()
    for path in (workdir, tmp_path / "shared"):
        with pytest.raises(UserError, match=r"needs PartnerDialogue in own_model\.py.*--config"):
            unitjax.load(path)


def test_the_example_task_learns(tmp_path, capsys):
    random = np.random.default_rng(0)
    for split in ("train", "valid"):
        lines = (f"{n % 2}\t{' '.join(map(str, random.integers(0, 9, 12) + 5 * (n % 2)))}\n" for n in range(64))
        (tmp_path / f"{split}.tsv").write_text("".join(lines))
    config = f"--config={EXAMPLES / 'own_task.py'}"
    call("train", config, "--config.data.path=.", "--config.train.max_update=30", cwd=tmp_path)
    call("evaluate", config, "--checkpoint=runs/own_task", cwd=tmp_path)
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["accuracy"] > 0.9


@pytest.mark.parametrize("optimizer", [optax.sgd(0.1), optax.contrib.muon(0.01)], ids=["stateless", "nested"])
def test_any_optax_optimizer_resumes_exactly(tmp_path, optimizer):
    @options
    class OwnConfig(dialogue.Config):
        task = "other_optimizer"

    class Own(Dialogue):
        Config = OwnConfig

        def optimizer(self, schedule):
            return optimizer

    def fit(name, updates):
        config = tiny_config({"train.max_update": updates, "data.valid_subset": None})
        return unitjax.fit(OwnConfig(**vars(config)), tmp_path / name).workdir

    unitjax.register(Own, DialogueModel)
    early = weights(fit("resumed", 2))["embedding"]
    assert_same_weights(fit("resumed", 4), fit("unbroken", 4))
    assert (weights(tmp_path / "resumed")["embedding"] != early).any()


def test_a_subclass_cannot_pass_for_the_stock_model(tmp_path):
    class Nameless(Dialogue):
        pass

    @options
    class MoreOptions(dialogue.ModelConfig):
        extra: int = 0

    with pytest.raises(UserError, match="needs a name of its own"):
        unitjax.register(Nameless, DialogueModel)
    with pytest.raises(UserError, match="needs its own task"):
        unitjax.fit(dialogue.Config(model=MoreOptions()), tmp_path)


def test_an_installed_package_announces_its_task_by_an_entry_point(tmp_path, monkeypatch):
    shutil.copy(EXAMPLES / "own_task.py", tmp_path / "installed_task.py")
    (record := tmp_path / "installed_task-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: installed_task\n")
    (record / "entry_points.txt").write_text("[unitjax.tasks]\nunit_classifier = installed_task\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert registry.find("unit_classifier").task.__name__ == "Classification"


def test_a_mistyped_flag_is_refused_before_the_checkpoint_is_looked_at(tmp_path):
    with pytest.raises(UserError, match=r"no flag --topk\. Did you mean --top-k"):
        call("generate", "--checkpoint=nowhere", "--input=a", "--output=b", "--topk=3", cwd=tmp_path)
