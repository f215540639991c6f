import itertools
import shutil

import numpy as np
import pytest

import unitjax
from tests.support import DIALOGUE, read_json, reference_model, write_channels
from unitjax import UserError
from unitjax.data.preparation.binaries import prepare

CALLS = {channel: (DIALOGUE / f"text/train.{channel}").read_text().split() for channel in ("unitA", "unitB")}


def prompt(frames, start=0):
    return {channel: " ".join(units[start : start + frames]) for channel, units in CALLS.items()}


def assert_continues(result, prompt, frames):
    assert result.keys() == prompt.keys()
    for channel, text in prompt.items():
        given, units = text.split(), result[channel].split()
        assert len(units) == len(given) + frames and all(unit.isdigit() for unit in units)
        assert all(wanted in (unit, "<unk>") for wanted, unit in zip(given, units, strict=False))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_prompts_of_any_length_come_back_whole_and_do_not_depend_on_their_batch(precision):
    model, prompts = reference_model("dlm5", precision), [prompt(1), prompt(50, 7), prompt(0), prompt(120, 30)]
    prompts += [prompt(9), prompt(33, 2)]  # enough for two batches with the short chunk
    together = model.sample(prompts, frames=100, seed=3, temperature=2)
    for each, result in zip(prompts, together, strict=True):
        assert_continues(result, each, 100)
        assert model.sample([each], frames=100, seed=3, temperature=2) == [result]


def test_samples_differ_and_the_seed_repeats_them():
    model = reference_model("dlm5")
    (five,) = model.sample([prompt(40)], frames=30, samples=5)
    assert len({str(sample) for sample in five}) == 5
    assert model.sample([prompt(40)] * 5, frames=30) == five
    assert model.sample([prompt(40)], frames=30, samples=5, seed=1) != [five]


def test_a_temperature_for_each_channel():
    model = reference_model("dlm1")
    (samples,) = model.sample([prompt(20)], frames=1, samples=40, temperature={"unitB": 50, "unitA": 0.001})
    assert len({sample["unitA"] for sample in samples}) == 1 and len({sample["unitB"] for sample in samples}) > 5


def test_generation_slides_past_the_context():
    model, long = reference_model("options"), prompt(400)
    one_sided = long | {"unitB": " ".join(["<unk>"] * 400)}
    for each, result in zip([long, one_sided], model.sample([long, one_sided], frames=300), strict=True):
        assert_continues(result, each, 300)
    (hypotheses,) = model.beam_search([long], frames=200, beam=2)
    assert len(hypotheses) == 2 and hypotheses[0].score >= hypotheses[1].score
    assert_continues(hypotheses[1].units, long, 200)


def test_past_the_context_a_frame_does_not_depend_on_what_follows_it():
    model = reference_model("options")
    short, long = (
        each["frame_log_probabilities"]["unitA"] for each in model.score([prompt(model.context), prompt(400)])
    )
    np.testing.assert_allclose(short, long[: model.context], atol=1e-5)
    few, many = (model.sample([prompt(20)], frames=frames)[0]["unitA"].split() for frames in (model.context, 400))
    assert few == many[: len(few)]


def test_a_stream_gives_the_offline_units_through_changes_of_window():
    model = reference_model("options")
    user = CALLS["unitA"][: 3 * model.context]
    (offline,) = model.sample([{"unitA": user, "unitB": ["<unk>"] * len(user)}], frames=0, seed=2)
    assert model.stream(seed=2).step({"unitA": user})["unitB"] == offline["unitB"]


def test_a_search_that_ends_just_past_the_context_keeps_all_its_beams():
    model = reference_model("options")
    (hypotheses,) = model.beam_search([prompt(model.context - 30)], frames=30, beam=2)
    assert len({str(each.units) for each in hypotheses}) == 2 and hypotheses[0].score >= hypotheses[1].score


def test_a_temperature_or_top_p_at_or_near_zero_is_greedy():
    model, prompts = reference_model("dlm5"), [prompt(9)]
    greedy = model.sample(prompts, frames=60, top_k=1)
    for options in ({"temperature": 0}, {"temperature": 1e-9}, {"temperature": (1e-60, 1e-5)}, {"top_p": 1e-60}):
        assert model.sample(prompts, frames=60, **options) == greedy != model.sample(prompts, frames=60)
    assert [each.units for each in model.beam_search(prompts, frames=60, beam=4, temperature=0)[0]] == greedy


@pytest.mark.parametrize(
    ("options", "message"),
    [({"seed": 1}, "seed applies only to sampling"), ({"lenpen": 1000}, "lenpen cannot be 1000")],
)
def test_beam_search_refuses_what_it_cannot_use(options, message):
    with pytest.raises(UserError, match=message):
        reference_model("dlm5").beam_search([prompt(3)], **options)


def test_blocked_ngrams_of_runs_never_return():
    def repeats(**options):
        (result,) = reference_model("dlm5").sample([prompt(0)], frames=200, top_k=1, **options)
        pairs = list(itertools.pairwise(unit for unit, _ in itertools.groupby(result["unitB"].split())))
        return len(pairs) - len(set(pairs))

    assert repeats() > 0 and repeats(no_repeat_ngram_size=2) == 0


def test_the_length_penalty_divides_the_total():
    model = reference_model("dlm5")
    total, squared = (
        model.beam_search([prompt(9)], frames=10, beam=4, **options)[0][0]
        for options in ({"unnormalized": True}, {"lenpen": 2})
    )
    assert total.score == pytest.approx(np.sum(list(total.frame_scores.values())))
    assert squared.score == pytest.approx(total.score / 20**2)


def test_score_agrees_with_fairseqs_frame_scores_alone_and_in_a_batch():
    expected = read_json(DIALOGUE / "dlm5.json")["generation"][0]["beam4"][0]
    report, long, empty = reference_model("dlm5").score([expected["units"], prompt(700), prompt(0)])
    frames = np.transpose(list(report["frame_log_probabilities"].values()))
    np.testing.assert_allclose(frames, expected["frame_scores"][:-1], atol=2e-4)
    assert report["log_probability"] == pytest.approx(frames.sum())
    units = np.transpose([text.split() for text in expected["units"].values()])
    assert report["edge_nll"] == pytest.approx(-frames[np.vstack([[True, True], units[1:] != units[:-1]])].mean())
    assert long["frames"] == len(long["frame_log_probabilities"]["unitA"]) == 700 and "duration_mae" in long
    assert empty["frames"] == empty["log_probability"] == 0


def test_score_reads_a_model_with_a_bos_as_training_did():
    (report,) = reference_model("options").score(
        [{c: (DIALOGUE / f"text/valid.{c}").read_text().split("\n")[0] for c in CALLS}]
    )
    blocks = np.load(DIALOGUE / "options.blocks.npz")
    logits, targets = blocks["0/logits/unitB-unitB"], blocks["0/next/unitB"]
    expected = logits[np.arange(len(targets)), targets] - np.log(np.exp(logits).sum(-1))
    np.testing.assert_allclose(report["frame_log_probabilities"]["unitB"], expected[1:-1], atol=2e-4)


def test_an_ensemble_averages_probabilities_and_decodes_with_a_duration_head():
    ensemble = unitjax.load([DIALOGUE / "dlm3.pt", DIALOGUE / "dlm5.pt"], DIALOGUE / "bin", precision="float32")

    def chances(model, dialogue):
        return np.exp(model.score([dialogue])[0]["frame_log_probabilities"]["unitA"])

    ((best, _),) = ensemble.beam_search([prompt(10)], frames=20, beam=2)
    mean = (chances(reference_model("dlm3"), best.units) + chances(reference_model("dlm5"), best.units)) / 2
    np.testing.assert_allclose(chances(ensemble, best.units), mean, rtol=1e-3)
    np.testing.assert_allclose(np.exp(best.frame_scores["unitA"][:-1]), mean, rtol=1e-3)
    with pytest.raises(UserError, match="differs in delayed_duration_target"):
        unitjax.load([DIALOGUE / "dlm4.pt", DIALOGUE / "dlm5.pt"], DIALOGUE / "bin")


def test_a_frames_features_have_read_that_frame_and_no_later_one():
    model, original = reference_model("dlm5"), {"unitA": "0 0 4 4 8", "unitB": "1 1 1 0 0"}
    dialogues = [original, original | {"unitA": "0 0 4 5 8"}, prompt(600)]
    for layer, reaches_other_channel in [(1, False), (2, True)]:
        before, after, long = model.features(dialogues, layer=layer)
        assert long["unitB"].shape == (600, 32)
        moved = {channel: (np.abs(before[channel] - after[channel]).max(1) > 1e-5).tolist() for channel in before}
        assert moved == {"unitA": [False] * 3 + [True] * 2, "unitB": [False] * 3 + [reaches_other_channel] * 2}


def test_data_with_a_dictionary_in_another_order_is_matched_by_symbol(tmp_path):
    (tmp_path / "dict.txt").write_text("".join(f"{unit} 1\n" for unit in range(20)))
    prepare(DIALOGUE / "text", tmp_path / "sorted", srcdict=tmp_path / "dict.txt")
    for name in ("dlm5.pt", "bin/dict.unitA.txt", "bin/dict.unitB.txt"):
        shutil.copy(DIALOGUE / name, tmp_path)
    model = unitjax.load(tmp_path / "dlm5.pt", tmp_path / "sorted", precision="float32")
    assert model.evaluate(tmp_path / "sorted") == reference_model("dlm5").evaluate(DIALOGUE / "bin")


def test_a_loss_that_shows_the_wrong_dictionaries_is_pointed_out(tmp_path, caplog):
    reference_model("dlm5").evaluate(DIALOGUE / "bin")
    assert "guessing" not in caplog.text
    for name in ("dict.unitA.txt", "dict.unitB.txt"):
        (tmp_path / name).write_text("\n".join(reversed((DIALOGUE / "bin" / name).read_text().splitlines())))
    unitjax.load(DIALOGUE / "dlm5.pt", tmp_path, precision="float32").evaluate(DIALOGUE / "text")
    assert "the dictionaries are not its own" in caplog.text


def test_a_context_window_scores_the_same_frames_differently():
    plain, windowed = (reference_model("dlm5").evaluate(DIALOGUE / "bin", context_window=window) for window in (0, 16))
    assert plain["frames"] == windowed["frames"] and plain["edge_nll"] != windowed["edge_nll"]


def test_blocks_over_the_position_limit_are_refused_or_skipped_and_counted(tmp_path, caplog):
    write_channels(tmp_path, "valid", **{channel: ["0 " * 300, "0 4"] for channel in CALLS})
    with pytest.raises(UserError, match="1 of the 2 blocks"):
        reference_model("options").evaluate(tmp_path)
    assert reference_model("options").evaluate(tmp_path, skip_invalid_size_inputs_valid_test=True)["frames"] == 4
    assert "1 of the 2 blocks" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"topk": 3}, "Did you mean top_k"),
        ({"lenpen": 2}, "only to beam search"),
        ({"beam": 2}, "only to beam_search"),
        ({"temperature": -1}, "temperature cannot be -1"),
        ({"frames": 10**7, "samples": 1024}, "frames times samples may be at most"),
        ({"temperature": [1, 1, 1]}, "one for each of unitA, unitB"),
    ],
)
def test_a_mistaken_option_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        reference_model("dlm5").sample([prompt(3)], **options)
