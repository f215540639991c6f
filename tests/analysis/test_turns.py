import itertools
import lzma

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import unitjax
from tests.support import DIALOGUE, read_json, reference_model, write_calls
from unitjax import UserError
from unitjax.analysis.turn_prediction import find_cases, score_tests
from unitjax.tasks.dialogue.turn_report import describe_turns


def dialogue(*lanes):
    """A character is five frames."""
    return {f"unit{name}": np.repeat([int(x != ".") for x in lane], 5) for name, lane in zip("AB", lanes, strict=True)}


def counted(turns):
    return {name: (events.count, events.frames) for name, events in turns.events.items()}


def test_events_follow_the_rules():
    turns = unitjax.turn_taking([dialogue(".x..x...xx.......x..", "...........xx...xxx.")], silent_units=[0])
    assert counted(turns) == {"ipu": (5, 60), "pause": (2, 30), "gap": (1, 5), "overlap": (1, 5)}
    assert (turns.gap.per_minute, turns.ipu.seconds_per_minute, turns.gap.per_minute_interval) == (30, 36, None)


@given(st.lists(st.tuples(st.booleans(), st.booleans(), st.integers(1, 14)), min_size=1, max_size=20))
def test_events_and_the_silent_ends_account_for_every_frame(stretches):
    active = np.repeat([stretch[:2] for stretch in stretches], [stretch[2] for stretch in stretches], 0).T
    turns, spoken = unitjax.turn_taking([active]), np.flatnonzero(active.any(0))
    span = np.ptp(spoken) + 1 if len(spoken) else 0
    assert turns.ipu.frames - turns.overlap.frames + turns.pause.frames + turns.gap.frames == span
    assert counted(unitjax.turn_taking([active[::-1, ::-1]])) == counted(turns)


def test_intervals_come_from_resampling_dialogues():
    shares = np.random.default_rng(0).integers(1, 100, 200)
    turns = unitjax.turn_taking([np.arange(100)[None] < share for share in shares])
    mean, error = 0.6 * shares.mean(), 0.6 * shares.std() / np.sqrt(200)
    assert turns.ipu.seconds_per_minute_interval == pytest.approx((mean - 1.96 * error, mean + 1.96 * error), abs=0.3)


def test_excerpts_of_one_call_are_resampled_together():
    calls = [np.arange(100)[None] < share for share in (10, 30, 50, 90)]
    whole, cut = unitjax.turn_taking(calls), unitjax.turn_taking(calls * 9, calls=[0, 1, 2, 3] * 9)
    assert cut.ipu.seconds_per_minute_interval == pytest.approx(whole.ipu.seconds_per_minute_interval)


def test_backchannels_and_contained_speech_do_not_take_the_floor():
    first = "x" * 25 + "." * 20 + "x" * 30
    second = "." * 12 + "xx" + "." * 14 + "x" * 20 + "." * 5 + "x" * 12 + "." * 10
    turns = unitjax.turn_taking([dialogue(first, second)], silent_units=[0])
    assert turns.floor_transfer.durations.tolist() == [0.3, -0.3]
    assert (turns.backchannel.durations.tolist(), turns.interruption.durations.tolist()) == ([0.2], [0.3])
    later = unitjax.turn_taking([dialogue(first, second.replace("xx.", "xxx", 1))], silent_units=[0])
    assert later.distances(turns)["backchannel"] == pytest.approx(0.1) and later.distances(turns)["pause"] is None


def test_the_cases_of_the_prediction_tests():
    first = "x" * 40 + "." * 4 + "x" * 16 + "." * 50
    second = "." * 64 + "x" * 46
    first = first[:75] + "xx" + first[77:]
    cases = find_cases(np.array(list(dialogue(first, second).values()), bool), 50)
    assert {case for case in cases if case.answer or case.test != "backchannel_prediction"} == {
        ("shift_or_hold", 1, 202, 212, False),
        ("shift_prediction", 1, 175, 200, False),
        ("shift_or_hold", 1, 302, 312, True),
        ("shift_prediction", 1, 275, 300, True),
        ("short_or_long", 1, 320, 330, True),
        ("short_or_long", 0, 375, 385, False),
        ("backchannel_prediction", 0, 350, 375, True),
    }
    unanswered = [case[1:4] for case in cases if (case.test, case.answer) == ("backchannel_prediction", False)]
    assert unanswered == [(1, 150, 175), (1, 175, 200)]


def test_knowing_the_future_passes_the_prediction_tests_and_the_baselines_do_not():
    random, dialogues, foresight = np.random.default_rng(0), [], []
    for _ in range(2):
        stretches = [[(x, not x)] * 260 + [(False, False)] * 20 for x in random.random(60) < 0.5]
        dialogues.append(active := np.concatenate(stretches).T)
        ahead = [{"now": np.roll(row, -25) * 1.0, "future": np.roll(row, -60) * 1.0} for row in active]
        foresight.append(dict(zip("AB", ahead, strict=True)))
    scores = score_tests(dialogues[:1], foresight[:1], dialogues[1:], 50)
    for test in ("shift_or_hold", "shift_prediction"):
        assert scores[test].cases > 20 and scores[test][1:3] == (1, 0.5) and scores[test].logistic_regression < 0.7
    assert scores["backchannel_prediction"] == (0, None, None, None)


def test_loudness_tells_who_speaks(tmp_path):
    turns = unitjax.turn_taking([write_calls(tmp_path, 1) / "call0.flac"])
    assert (turns.ipu.count, turns.pause.count, turns.gap.count) == (6, 0, 0) and 300 <= turns.ipu.frames <= 310


def test_silence_is_never_guessed():
    with pytest.raises(UserError, match="silent_units"):
        unitjax.turn_taking([dialogue("x", ".")])


def test_switchboard_has_the_published_counts(real_data, tmp_path):
    folder = real_data / "switchboard_phones"
    for path in folder.glob("valid.unit*.xz"):
        (tmp_path / path.stem).write_bytes(lzma.decompress(path.read_bytes()))
    lines = zip(*((tmp_path / f"valid.unit{name}").read_text().splitlines() for name in "AB"), strict=True)
    expected = read_json(folder / "valid.turn_taking.json")
    for turns in (
        unitjax.turn_taking([{"unitA": a, "unitB": b} for a, b in lines], silent_units=[0, 1]),
        describe_turns(tmp_path, "valid", [0, 1]).turns["real"],
    ):
        assert {"frames": turns.frames} | {
            k: {"count": n, "frames": f} for k, (n, f) in counted(turns).items()
        } == expected


def test_a_comparison_counts_the_same_frames_in_every_set(tmp_path):
    options = {"silent_units": [0], "prompt_frames": 4, "frames": 12, "prompts": 5, "temperatures": (0.5, 2)}
    report = unitjax.compare_turns(reference_model("dlm5"), DIALOGUE / "bin", **options)
    assert {name: turns.frames for name, turns in report.turns.items()} == {"real": 60, "T = 0.5": 60, "T = 2": 60}
    assert all((example[:, :4] == report.examples["real"][:, :4]).all() for example in report.examples.values())
    report.write(tmp_path)
    assert read_json(tmp_path / "turns.json")["T = 2"]["ipu"]["count"] == report.turns["T = 2"].ipu.count
    used = read_json(tmp_path / "turns.json")["T = 2"]["settings"]
    assert (used["seed"], used["temperature"], used["checkpoints"]) == (0, 2, [str(DIALOGUE / "dlm5.pt")])
    answered = unitjax.compare_turns(reference_model("dlm5"), DIALOGUE / "bin", given="unitB", **options)
    assert all((example[1] == report.examples["real"][1]).all() for example in answered.examples.values())
    assert answered.talking_over.keys() == report.turns.keys()
    assert (tmp_path / "turns.png").read_bytes().startswith(b"\x89PNG")


def test_a_sample_shows_as_a_timeline():
    (sample,) = reference_model("dlm5").sample([{"unitA": "0", "unitB": "0"}], frames=20)
    assert sample._repr_png_().startswith(b"\x89PNG")
    *_, first_lane, _ = unitjax.timeline(dialogue("x...x", ".xx.."), [0]).axes[0].collections
    assert [path.get_extents().intervalx.tolist() for path in first_lane.get_paths()] == [[0, 0.1], [0.4, 0.5]]


@pytest.mark.parametrize("name", ["dlm5", "dlm1"])
def test_pairs_are_scored_on_what_the_model_was_trained_to_predict(name):
    model, sides = reference_model(name), ["1 1 2 2 2 1", "2 1 1 1"]
    found = unitjax.score_pairs(model, [tuple(sides), {"good": sides[1], "bad": sides[0]}, (sides[0],) * 2], silence=0)
    for side, mean in zip(sides, found.means[0], strict=True):
        units = side.split()
        scores = model.score([{"unitA": units, "unitB": "0 " * len(units)}])[0]["frame_log_probabilities"]["unitA"]
        edges = [before != unit or name == "dlm1" for before, unit in itertools.pairwise([None, *units])]
        assert mean == pytest.approx(np.mean(scores, where=edges), abs=1e-5)
    assert found.accuracy == 0.5
    best = int(found.means[0].argmax())
    assert unitjax.score_pairs(model, [(sides[best], sides[1 - best])], silence=0).accuracy == 1
