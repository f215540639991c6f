import dataclasses
import logging
import shutil

import jax
import numpy as np
import pytest

import unitjax
from tests.support import DIALOGUE, assert_same_weights, losses, read_jsonl, tiny_config, weights, write_channels
from unitjax import UserError
from unitjax.data.batching import pipeline
from unitjax.tasks.loading import export, read_checkpoint
from unitjax.training import loop
from unitjax.training.config import OptimizerConfig
from unitjax.training.optimizer import learning_rate
from unitjax.training.run import Run
from unitjax.training.validation import HeldOut


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    unitjax.fit(tiny_config({"train.keep_interval_updates": 2}), workdir)
    return workdir


@pytest.fixture
def halfway(unbroken, tmp_path):
    """A run that was killed after logging step 8 and before saving it."""
    shutil.copytree(unbroken, tmp_path / "run")
    (tmp_path / "run/checkpoints/8").rename(tmp_path / "run/checkpoints/8.orbax-checkpoint-tmp")
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    return tmp_path / "run"


def test_a_run_learns_and_logs(unbroken):
    lines = read_jsonl(unbroken / "metrics.jsonl")
    assert [step for step, _ in losses(unbroken)] == list(range(1, 9))
    (first, before), (second, after) = [(line["step"], line["valid_loss"]) for line in lines if "loss" not in line]
    assert (first, second) == (4, 8) and after < before
    assert sorted(line["seconds"] for line in lines) == [line["seconds"] for line in lines]
    assert any(b"valid_edge_nll" in path.read_bytes() for path in (unbroken / "tensorboard").iterdir())


def test_a_resumed_run_equals_an_unbroken_one(unbroken, halfway):
    unitjax.fit(tiny_config(), halfway)
    assert losses(halfway) == losses(unbroken)
    assert_same_weights(halfway, unbroken)


def test_accumulation_changes_nothing_and_is_announced_on_resuming(unbroken, halfway, caplog):
    unitjax.fit(tiny_config({"data.max_tokens": 48, "train.update_freq": 4}), halfway)
    np.testing.assert_allclose(losses(halfway), losses(unbroken), rtol=1e-5)
    assert "train.update_freq from 1 to 4" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data.max_tokens": 96}, "frames in an update"),
        ({"model.decoder_attention_heads": 4}, "model.decoder_attention_heads from 2 to 4"),
        ({"train.seed": 2}, "train.seed"),
    ],
)
def test_resuming_with_other_batches_or_another_model_is_refused(halfway, change, message):
    before = (halfway / "metrics.jsonl").read_bytes()
    with pytest.raises(UserError, match=message):
        unitjax.fit(tiny_config(change), halfway)
    assert (halfway / "metrics.jsonl").read_bytes() == before


def test_resuming_on_other_units_is_refused(halfway, tmp_path):
    data = shutil.copytree(DIALOGUE / "text", tmp_path / "data")
    shutil.copy(data / "train.unitA", data / "train.unitB")
    with pytest.raises(UserError, match="the training data"):
        unitjax.fit(tiny_config({"data.path": data}), halfway)


def test_a_second_trainer_is_refused(halfway):
    with Run(halfway), pytest.raises(UserError, match="Another trainer"):
        unitjax.fit(tiny_config(), halfway)


def test_a_non_finite_loss_stops_the_run_and_leaves_the_last_good_checkpoint(unbroken, halfway):
    with pytest.raises(UserError, match="not finite at step 6"):
        unitjax.fit(tiny_config({"optimizer.lr": 1e30}), halfway)
    assert_same_weights(halfway, unbroken / "checkpoints/4")


def test_the_best_checkpoint_is_kept_across_a_restart_and_is_what_the_workdir_means(halfway, tmp_path, caplog):
    outcome = unitjax.fit(tiny_config({"optimizer.lr": 3, "train.max_update": 12}), halfway)
    assert sorted(path.name for path in (halfway / "checkpoints").iterdir()) == ["12", "4"]
    logged = {x["step"]: x["valid_loss"] for x in read_jsonl(halfway / "metrics.jsonl") if "valid_loss" in x}
    assert outcome.best.name == "4" and min(logged, key=logged.get) == 4
    with caplog.at_level(logging.INFO, "unitjax"):
        for path, step in [(halfway, 4), (halfway / "latest", 12), (halfway / "checkpoints/12", 12)]:
            caplog.clear()
            assert unitjax.load(path, precision="float32").evaluate()["loss"] == pytest.approx(logged[step], rel=1e-5)
            assert f"Read step {step} of {halfway}" in caplog.text
    export(halfway, tmp_path / "shared")
    assert_same_weights(tmp_path / "shared", halfway / "checkpoints/4")


def test_a_run_deletes_nothing_that_it_did_not_write(unbroken, halfway, tmp_path):
    steps = halfway / "checkpoints"
    shutil.copytree(steps / "4", steps / "backup_99")
    export(unbroken, tmp_path / "converted")
    (tmp_path / "converted").rename(steps / "1")
    (steps / "2").symlink_to(shutil.copytree(steps / "4", tmp_path / "linked"))
    for name in ("3/model.pt", "4/notes.txt", "mine.orbax-checkpoint-tmp/notes.txt"):
        (steps / name).parent.mkdir(exist_ok=True)
        (steps / name).write_text("mine")
    (steps / "8.orbax-checkpoint-tmp").rename(steps / "7.orbax-checkpoint-tmp")
    before = {path for path in tmp_path.rglob("*") if "7.orbax" not in str(path)}
    unitjax.fit(tiny_config(), halfway)
    assert all(path.exists() for path in before) and not list(steps.glob("7*"))
    assert read_checkpoint(halfway).origin == str(steps / "8")
    assert_same_weights(halfway, unbroken)


@pytest.mark.parametrize("error", [UserError("row 7 is broken"), OSError("row 7 is broken")])
def test_a_batch_that_cannot_be_read_stops_the_run_only_after_a_save(unbroken, halfway, monkeypatch, error):
    position = pipeline._position

    def failing(sources, step):
        if step == 6:
            raise error
        return position(sources, step)

    with monkeypatch.context() as patch, pytest.raises(type(error), match="row 7 is broken"):
        patch.setattr(pipeline, "_position", failing)
        unitjax.fit(tiny_config(), halfway)
    assert read_checkpoint(halfway / "latest").origin.endswith("/6")
    unitjax.fit(tiny_config(), halfway)
    assert losses(halfway) == losses(unbroken)
    assert_same_weights(halfway, unbroken)


def test_validation_data_that_cannot_be_read_stops_the_run_only_after_a_save(unbroken, halfway, monkeypatch):
    class Lost:
        def __init__(self, examples):
            self.examples = examples

        def read(self, indices, width, epoch):
            if indices.max() >= 0:
                raise UserError("valid is gone")
            return self.examples.read(indices, width, epoch)

    def fit_without_valid(job, *rest, fit=loop.fit):
        examples, plan = job.held_out.sources["valid"].examples, job.held_out.sources["valid"].plan
        return fit(dataclasses.replace(job, held_out=HeldOut({"valid": pipeline.Source(Lost(examples), plan)})), *rest)

    monkeypatch.setattr(loop, "fit", fit_without_valid)
    with pytest.raises(UserError, match="valid is gone"):
        unitjax.fit(tiny_config(), halfway)
    assert_same_weights(halfway, unbroken)
    assert read_checkpoint(halfway).origin.endswith("/4")  # the best of those that were validated


def test_an_over_long_validation_line_is_refused_before_the_first_update(tmp_path):
    write_channels(tmp_path, unitA=["1 2 3"])
    write_channels(tmp_path, "valid", unitA=["1 2", "1 " * 40])
    with pytest.raises(UserError, match="1 of the 2 blocks"):
        unitjax.fit(tiny_config({"data.path": tmp_path, "data.sample_break_mode": "eos"}), tmp_path / "run")
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_three_channels_train_in_bfloat16_and_generate_after_the_run_is_moved_and_its_data_deleted(tmp_path):
    lines = {
        name: [" ".join(map(str, np.roll([0, 0, 1, 2, 2, 3, 499], shift)))] * 9 for shift, name in enumerate("abc")
    }
    changes = {"data.path": write_channels(tmp_path / "data", **lines), "train.precision": "bfloat16"}
    changes |= {"loss.main_and_cross_weights": (1, 1), "data.output_dictionary_size": 8, "data.add_bos_token": True}
    changes |= {"model.share_decoder_input_output_embed": False, "model.checkpoint_activations": True}
    unitjax.fit(tiny_config(changes), tmp_path / "run")
    shutil.rmtree(tmp_path / "data")
    model = unitjax.load((tmp_path / "run").rename(tmp_path / "moved"))
    (result,) = model.sample([{"a": "499", "b": "3", "c": "<unk>"}], frames=200, temperature=5)
    assert result["a"].startswith("499 ") and set(result["c"].split()) == {"0", "1", "2", "3"}


def test_a_run_starts_from_a_fairseq_checkpoint_once_the_architecture_agrees(tmp_path):
    changes = {"data.path": DIALOGUE / "bin", "train.finetune_from_model": str(DIALOGUE / "dlm5.pt")}
    with pytest.raises(UserError, match=r"add: .*--config\.model\.decoder_attention_heads=4"):
        unitjax.fit(tiny_config(changes), tmp_path)
    parent = read_checkpoint(DIALOGUE / "dlm5.pt", DIALOGUE / "bin")
    changes |= {"model": parent.manifest["config"]["model"], "train.max_update": 1}
    unitjax.fit(tiny_config(changes), tmp_path)
    for name, value in weights(tmp_path).items():
        np.testing.assert_allclose(value, parent.params[name], atol=1e-6)


def test_the_loop_fetches_nothing_between_logs_and_only_waits_for_the_update_before(tmp_path, monkeypatch):
    events, compile_update, fetch, wait = [], loop.compile_update, jax.device_get, jax.block_until_ready

    class Opaque:
        """Statistics that give nothing away unless they are fetched."""

        def __init__(self, stats):
            self.stats, self.step = stats, 1 + events.count("update")

    def watched(*arguments, **options):
        update = compile_update(*arguments, **options)

        def call(*inputs):
            state, stats = update(*inputs)
            hidden = Opaque(stats)
            events.append("update")
            return state, hidden

        return call

    def watched_fetch(tree):
        if isinstance(tree, list) and isinstance(tree[0], Opaque):
            events.append(f"fetch {tree[0].step}-{tree[-1].step}")
            tree = [each.stats for each in tree]
        return fetch(tree)

    def watched_wait(value):
        if isinstance(value, Opaque):
            events.append(f"wait {value.step}")
        return wait(value)

    monkeypatch.setattr(loop, "compile_update", watched)
    monkeypatch.setattr(jax, "device_get", watched_fetch)
    monkeypatch.setattr(jax, "block_until_ready", watched_wait)
    unitjax.fit(tiny_config({"train.log_interval": 2, "train.max_update": 4}), tmp_path)
    assert ", ".join(events) == "update, update, wait 1, update, wait 2, fetch 1-2, update, wait 3, wait 4, fetch 3-4"


def test_a_range_of_steps_can_be_profiled(halfway):
    unitjax.fit(tiny_config({"train.profile_steps": (6, 7)}), halfway)
    assert len(list((halfway / "tensorboard").rglob("*.xplane.pb"))) == 1


def test_an_export_holds_the_mean_of_the_last_checkpoints_and_no_path(unbroken, tmp_path):
    export(unbroken, tmp_path / "mean", average=2)
    first, second = (weights(unbroken / f"checkpoints/{step}") for step in (4, 8))
    for name, value in weights(tmp_path / "mean").items():
        np.testing.assert_allclose(value, (first[name] + second[name]) / 2, rtol=1e-6)
    assert str(DIALOGUE) not in (tmp_path / "mean/config.json").read_text()
    with pytest.raises(UserError, match="too few to average 3"):
        export(unbroken, tmp_path / "other", average=3)
    with pytest.raises(UserError, match="already exists"):
        export(unbroken, tmp_path / "mean")


@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [
        ("inverse_sqrt", [0.5, 0.378]),
        ("fixed", [1, 1]),
        ("cosine", [0.5, 0]),
        ("polynomial_decay", [0.5, 0]),
        ("tri_stage", [0.1, 0.01]),
    ],
)
def test_schedules(scheduler, expected):
    config = OptimizerConfig(lr=1, lr_scheduler=scheduler, warmup_updates=10, warmup_init_lr=0.2)
    rates = [learning_rate(config, np.int32(done), 70) for done in (0, 5, 10, 40, 70)]
    np.testing.assert_allclose(rates, [0.2, 0.6, 1, *expected], atol=1e-3)


def test_float16_follows_float32_lowers_a_scale_that_overflows_and_resumes_exactly(unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr("unitjax.training.step.INITIAL_SCALE", 2.0**24)
    half = {"train.precision": "float16"}
    unitjax.fit(tiny_config(half), tmp_path / "whole")
    unitjax.fit(tiny_config(half | {"train.max_update": 4}), tmp_path / "parts")
    unitjax.fit(tiny_config(half), tmp_path / "parts")
    assert_same_weights(tmp_path / "parts/latest", tmp_path / "whole/latest")
    assert 1 < read_checkpoint(tmp_path / "whole/latest").manifest["loss_scale"] < 2.0**24
    np.testing.assert_allclose(losses(tmp_path / "whole"), losses(unbroken), rtol=0.01)
