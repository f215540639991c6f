"""The default dialogue model: durations as a distribution, a ring cache, turn predictions and Muon."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import unitjax
from tests.commands import call
from tests.support import DIALOGUE, assert_same_weights, read_json, read_jsonl, reference_model, tiny_config, weights
from unitjax import UserError
from unitjax.data.batching.targets import TurnTargets
from unitjax.data.formats.dictionary import EOS
from unitjax.models.layers.runs import LOOK_BACK, latest_runs
from unitjax.training import checkpoints, sharing

SILENCE = {"data.silent_units": (0,)}
SIMULATED = {"data.path": None, "data.valid_subset": None, "optimizer.lr": 0.02, "optimizer.lr_scheduler": "fixed"}
PROMPT = {"unitA": "1 1 2 2 2", "unitB": "0 0 0 3 3"}


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    return unitjax.fit(tiny_config(SIMULATED, "dgslm"), tmp_path_factory.mktemp("run")).workdir


@pytest.fixture(scope="module")
def model(workdir):
    return unitjax.load(workdir, precision="float32")


def chances(model, prompt):
    """The probability of each unit as the next one of unitA, by scoring."""
    units = [model.dictionaries["unitA"].symbols[index] for index in np.flatnonzero(model.task.own_symbols()[0])]
    longer = [{"unitA": f"{prompt['unitA']} {unit}", "unitB": f"{prompt['unitB']} 0"} for unit in units]
    return dict(
        zip(units, np.exp([x["frame_log_probabilities"]["unitA"][-1] for x in model.score(longer)]), strict=True)
    )


def test_the_loss_is_the_likelihood_and_beams_have_its_scores(model):
    scores = model.evaluate()
    assert scores["loss"] == pytest.approx(scores["next_nll"] + model.config.loss.turn_loss_weight * scores["turn_nll"])
    assert 0.8 < sum(chances(model, PROMPT).values()) <= 1  # the special symbols have the rest
    for hypothesis in model.beam_search([PROMPT], frames=6, beam=2)[0]:
        exact = model.score([hypothesis.units])[0]["frame_log_probabilities"]
        np.testing.assert_allclose(hypothesis.frame_scores["unitB"][:-1], exact["unitB"], atol=1e-4)


@pytest.mark.parametrize(
    ("options", "rate", "choices"),
    [
        ({"temperature": 3}, 1, None),
        ({"top_k": 2}, 1, 2),
        ({"temperature": 0}, 1, 1),
        ({"duration_temperature": 2}, 2, None),
    ],
)
def test_only_the_duration_temperature_changes_the_timing(model, options, rate, choices):
    expected = chances(model, PROMPT)
    samples = model.sample([PROMPT], frames=1, samples=512, **options)[0]
    drawn = [sample["unitA"].split()[-1] for sample in samples]
    assert drawn.count("2") / 512 == pytest.approx(expected.pop("2") ** rate, abs=0.06)
    assert not choices or set(drawn) - {"2"} == set(sorted(expected, key=expected.get)[-choices:])


def test_an_ensemble_has_the_mean_probability(workdir, model):
    first = checkpoints.read(workdir)
    other = dataclasses.replace(first, params=first.params | {"stop_heads.bias": np.float32([3])})
    sharing.write_model(checkpoints.locate(path := workdir.parent / "hasty"), other)
    alone, both = (chances(unitjax.load(x, precision="float32"), PROMPT) for x in (path, [workdir, path]))
    assert both == pytest.approx({unit: (p + alone[unit]) / 2 for unit, p in chances(model, PROMPT).items()}, rel=1e-3)
    with pytest.raises(UserError, match="cannot join the ensemble"):
        unitjax.load([workdir, DIALOGUE / "dlm5.pt"], DIALOGUE / "bin")


def test_the_ring_gives_each_frame_its_latest_context_however_it_is_cut(model):
    units, context = np.random.default_rng(0).integers(4, size=200).repeat(3).astype(str), 9

    def converse(size):
        stream, own, turns = model.stream(context=context, seed=1), [], []
        for start in range(0, len(units), size):
            own += stream.step(units[start : start + size])["unitB"].split()
            turns += stream.turns["unitB"]["now"].tolist()
        return own, turns

    (own, turns), (at_once, _) = converse(7), converse(600)
    assert own == at_once and len(set(own)) > 2

    # The runs, self-attention and cross-attention each reach back that far, so a fresh stream on those frames agrees.
    for end in (240, 250, 600):
        fresh = model.stream(context=context)
        fresh.step({"unitA": units[end - 3 * context : end], "unitB": own[end - 3 * context : end]})
        assert fresh.turns["unitB"]["now"][-1] == pytest.approx(turns[end - 1], abs=1e-5)


def test_a_stream_samples_and_predicts_as_a_batch_does_and_from_the_past_alone(model):
    units, stream = np.arange(30) // 4 % 4, model.stream(seed=3)
    answered = stream.step(units)
    assert answered == model.sample([{"unitA": units, "unitB": ["<unk>"] * 30}], frames=0, seed=3)[0]
    changed = {name: answered[name].split()[:20] + ["1"] * 30 for name in model.channels}
    same, other = model.predict_turns([answered, changed])
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), stream.turns, same)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x[:21], y[:21], atol=1e-5), same, other)
    assert not np.allclose(same["unitA"]["now"][21:], other["unitA"]["now"][21:30], atol=1e-4)


def test_the_commands_write_and_score_turn_predictions(workdir, model, tmp_path):
    flags = [f"--input={workdir}/prompts.jsonl", "--output=out.jsonl", "--frames=0", "--predict-turns"]
    call("generate", f"--checkpoint={workdir}", "--precision=float32", *flags, cwd=tmp_path)
    line = read_jsonl(tmp_path / "out.jsonl")[0]
    np.testing.assert_allclose(line["turns"]["unitB"]["now"], model.predict_turns([line])[0]["unitB"]["now"], atol=1e-3)
    assert len(unitjax.timeline(line, turns=line["turns"]).axes) == 3
    call("turns", f"--checkpoint={workdir}", "--predictions", "--seed=4", "--output=report", cwd=tmp_path)
    assert read_json(tmp_path / "report/turns.json")["settings"]["seed"] == 4
    with pytest.raises(UserError, match="predicts no turns"):
        reference_model("dlm5").predict_turns([PROMPT])


@given(st.lists(st.sampled_from([EOS, 4, 4, 5, 5, 5, 6]), min_size=1, max_size=40))
def test_turn_targets_are_the_share_of_speech_ahead(ids):
    frames = np.array([[ids + [EOS] * 10] * 2])
    targets = TurnTargets((4,), np.array([True, False]), frame_rate=5)(frames)
    for time, (span, start, end) in itertools.product(range(len(ids)), [("now", 0, 3), ("future", 3, 10)]):
        ahead = frames[0, 0, time : time + end]
        expected = -1 if EOS in ahead else np.mean(ahead[start:] != 4)
        assert targets[span][0, :, time] == pytest.approx([expected, -1])


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 70)), min_size=1, max_size=6), st.randoms())
def test_the_latest_runs_are_found_among_tokens_in_any_order(stretches, random):
    past = [unit for unit, length in stretches for _ in range(length)]
    expected = [(unit, len(list(run))) for unit, run in itertools.groupby(past[:LOOK_BACK])] + [(0, 0)] * 3
    slots = random.sample([*enumerate(past), *[(LOOK_BACK, 2)] * (420 - len(past))], 420)
    ages, tokens = np.transpose(slots)
    assert list(zip(*np.array(latest_runs(tokens, ages, 3)), strict=True)) == expected[:3]


def test_a_blocks_turn_targets_look_past_its_end(model):
    data = dataclasses.replace(model.config.data, path=None)
    split = model.task.source(data, "valid", training=False)
    rows = split.examples.read(np.arange(8), 32, 0)
    speech = np.concatenate(rows["target"], -1) != model.dictionaries["unitA"].ids["0"]
    expected = [speech[:, time + 30 : time + 100].mean(1) for time in range(32, 64)]
    np.testing.assert_allclose(rows["future"][1].T, expected, atol=1e-6)


def test_muon_resumes_exactly_and_a_run_keeps_its_algorithm(workdir, tmp_path):
    changes = SIMULATED
    unitjax.fit(tiny_config(changes | {"train.max_update": 4}, "dgslm"), tmp_path)
    with pytest.raises(UserError, match="algorithm from muon to adam"):
        unitjax.fit(tiny_config(changes | {"optimizer.algorithm": "adam"}, "dgslm"), tmp_path)
    assert_same_weights(unitjax.fit(tiny_config(changes, "dgslm"), tmp_path).workdir, workdir)


def test_a_model_with_the_published_durations_is_fine_tuned_to_the_new_heads(tmp_path):
    parent = unitjax.fit(tiny_config({"train.max_update": 1}), tmp_path / "parent").workdir
    heads = {"loss.duration_distribution": True, "loss.turn_loss_weight": 1, "train.finetune_from_model": str(parent)}
    child = unitjax.fit(tiny_config(SILENCE | heads | {"train.max_update": 1}), tmp_path / "child").workdir
    before, after = weights(parent), weights(child)
    assert {name.partition(".")[0] for name in before.keys() ^ after} == {"duration_heads", "stop_heads", "turn_head"}
    np.testing.assert_allclose(after["embedding"], before["embedding"], atol=1e-5)
