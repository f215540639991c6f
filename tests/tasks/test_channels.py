"""Side channels, the identity that generated records carry, and options that a new dialogue run refuses."""

import json

import numpy as np
import pytest

import unitjax
from tests.support import AUDIO, DIALOGUE, read_jsonl, tiny_config, write_calls, write_channels
from unitjax import UserError
from unitjax.backend.plain import Backend
from unitjax.data.formats.units import Units
from unitjax.data.preparation.binaries import prepare
from unitjax.tasks.base import manifest
from unitjax.tasks.dialogue.flags import DialogueGeneration
from unitjax.tasks.dialogue.model import DialogueModel
from unitjax.tasks.dialogue.task import Dialogue
from unitjax.tasks.dialogue.turn_report import describe_turns
from unitjax.training.checkpoints import Checkpoint
from unitjax.training.run import Run

# At 25 Hz a line lasts 2.4 s. The speakers overlap for 5 frames, which makes 5 seconds a minute.
LINE = {"unitA": "1 " * 30 + "0 " * 30, "unitB": "0 " * 25 + "2 " * 35, "pitchA": "1 7 8 " * 20}
ABOUT = {"frame_rate": 25, "silent_units": [0], "centroids_digest": "abc"}


def write_folder(folder, line=LINE, **about):
    for split in ("train", "valid"):
        write_channels(folder, split, **{name: [text] * 3 for name, text in line.items()})
    Units(**ABOUT, **about).write(folder)
    return folder


def untrained(tmp_path, changes, saved=None, parent=None):
    with Run(tmp_path / "run") as run:
        run.saved = saved
        return Dialogue.for_training(tiny_config(changes), Backend(), run, parent).task


def loaded(task):
    zeros = {name: np.zeros(x.shape, x.dtype) for name, x in task.abstract_model.shapes.items()}
    checkpoint = Checkpoint("", manifest(task.config, task.assets), zeros)
    return DialogueModel([Dialogue.restore(checkpoint, Backend())], [checkpoint])


def generated_symbols(task):
    symbols = np.array(task.dictionaries[task.channels[0]].symbols)
    return {name: "".join(sorted(symbols[row])) for name, row in zip(task.channels, task.own_symbols(), strict=True)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pitch")
    changes = {"data.path": write_folder(folder / "data"), "data.side_channels": ["pitchA"], "train.max_update": 1}
    unitjax.fit(tiny_config(changes), folder / "run")
    return unitjax.load(folder / "run")


def test_a_channel_generates_only_its_own_symbols_and_speakers_share_theirs(model):
    (sample,) = model.sample([dict.fromkeys(LINE, "")], frames=200, temperature=50, duration_temperature=100)
    found = {name: "".join(sorted(set(sample[name].split()))) for name in model.channels}
    assert found == {"unitA": "012", "unitB": "012", "pitchA": "178"}


@pytest.mark.parametrize(
    ("names", "side_channels", "expected"),
    [
        (("unitA", "unitB", "pitchA"), None, ("012", "012", "178")),
        (("a", "b", "c"), None, ("01", "02", "178")),
        (("a", "b", "c"), ["c"], ("012", "012", "178")),
        (("a", "b", "c"), [], ("01278",) * 3),
        (("unitA", "pitchA"), None, ("01", "02")),
        (("agent", "caller"), None, ("012", "012")),
    ],
)
def test_who_shares_symbols_also_in_binaries_with_one_dictionary(tmp_path, names, side_channels, expected):
    prepare(write_folder(tmp_path / "text", dict(zip(names, LINE.values(), strict=False))), tmp_path / "bin")
    task = untrained(tmp_path, {"data.path": tmp_path / "bin", "data.side_channels": side_channels})
    assert generated_symbols(task) == dict(zip(names, expected, strict=True))


def test_fine_tuning_keeps_a_channels_symbols_and_inherits_side_channels_only_for_the_same_channels(tmp_path):
    first = untrained(tmp_path, {"data.path": write_folder(tmp_path / "a"), "data.side_channels": ["pitchA"]})
    parent = Checkpoint("parent", manifest(first.config, first.assets), {})
    same = untrained(tmp_path, {"data.path": write_folder(tmp_path / "b", LINE | {"pitchA": "7 " * 60})}, None, parent)
    assert same.units.side_channels == ("pitchA",) and generated_symbols(same)["pitchA"] == "178"
    more = write_folder(tmp_path / "c", LINE | {"pitchB": LINE["pitchA"]})
    assert untrained(tmp_path, {"data.path": more}, None, parent).units.side_channels is None


def test_the_symbols_of_a_channel_that_is_left_out_are_not_generated(tmp_path):
    prepare(write_folder(tmp_path / "text"), tmp_path / "bin")
    task = untrained(tmp_path, {"data.path": tmp_path / "bin", "data.channels": ["unitA", "unitB"]})
    assert generated_symbols(task) == {"unitA": "012", "unitB": "012"}


def test_a_channel_with_no_symbol_left_to_predict_generates_unk(tmp_path):
    folder = write_folder(tmp_path / "data", LINE | {"pitchA": "3 4 5 6 7 8 " * 10})
    task = untrained(tmp_path, {"data.path": folder, "data.output_dictionary_size": 7})
    assert loaded(task).sample([dict.fromkeys(LINE, "")], frames=2)[0]["pitchA"] == "<unk> <unk>"


def test_turn_taking_of_a_folder_asks_until_side_channels_are_declared(tmp_path):
    with pytest.raises(UserError, match="pitchA, unitA, unitB, and it is not known which are speakers"):
        describe_turns(write_folder(tmp_path))
    with pytest.raises(UserError, match="Did you mean pitchA"):
        describe_turns(tmp_path, side_channels=["pitcha"])
    assert describe_turns(tmp_path, side_channels=[]).turns["real"].overlap.seconds_per_minute == 60
    given = describe_turns(tmp_path, side_channels=["pitchA"])
    stored = describe_turns(write_folder(tmp_path, side_channels=("pitchA",)))
    for report in (given, stored):
        assert report.channels == ["unitA", "unitB"] and report.turns["real"].overlap.seconds_per_minute == 5


def test_turn_taking_of_records_asks_too():
    record = dict(zip("abc", LINE.values(), strict=True))
    for function, dialogue in ((unitjax.turn_taking, [record]), (unitjax.timeline, record)):
        with pytest.raises(UserError, match="not known which are speakers"):
            function(dialogue, [0])
    assert unitjax.turn_taking([record], [0], side_channels=["c"]).overlap.frames == 5
    lanes = unitjax.timeline(record, [0], side_channels="c").axes[0].get_yticklabels()
    assert [lane.get_text() for lane in lanes] == ["a", "b"]


def test_a_comparison_counts_only_the_checkpoints_speakers(model):
    report = unitjax.compare_turns(model, prompt_frames=0, frames=60, temperatures=(1,))
    assert report.channels == ["unitA", "unitB"] and report.turns["real"].overlap.seconds_per_minute == 5


def test_audio_prompts_go_to_the_speakers_and_an_unreadable_one_is_left_out(tmp_path, caplog):
    task = untrained(tmp_path, {"data.path": write_channels(tmp_path / "data", **{k: [x] for k, x in LINE.items()})})
    (write_calls(tmp_path / "calls", 1, seconds=1) / "broken.wav").write_text("no audio")
    encoder = {"encoder": str(AUDIO / "hubert_stable"), "layer": 2, "centroids": AUDIO / "km.bin"}
    (line,) = loaded(task).output_lines(tmp_path / "calls", DialogueGeneration(frames=0, prompt_frames=3, **encoder))
    record = json.loads(line)
    assert record["audio"] == "call0" and set(record["pitchA"].split()) <= set("178") and "broken.wav" in caplog.text
    assert record["about_units"]["layer"] == 2 and len(record["pitchA"].split()) == 3
    assert describe_turns(tmp_path / "calls").turns["real"].dialogues == 1


def test_generated_records_keep_their_identity_wherever_they_are_copied(model, tmp_path):
    (tmp_path / "in").write_text(json.dumps(LINE))
    (line,) = model.output_lines(tmp_path / "in", DialogueGeneration(frames=0))
    (sample,) = model.sample([LINE], frames=0)
    for text in (line, json.dumps(sample), json.dumps(model.stream().step(sample))):
        assert json.loads(text)["about_units"] == ABOUT | {"side_channels": ["pitchA"]}
        (tmp_path / "out").write_text(text)
        for turns in (
            describe_turns(tmp_path / "out").turns["real"],
            unitjax.turn_taking(read_jsonl(tmp_path / "out")),
        ):
            assert turns.overlap.durations.tolist() == [0.2]
    assert unitjax.timeline(dict(sample)).axes[0].get_xlim() == (0, 2.4)


def test_records_of_other_units_are_refused_by_line(model, tmp_path):
    lines = [LINE | {"about_units": ABOUT}, LINE | {"about_units": ABOUT | {"frame_rate": 50}}]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    with pytest.raises(UserError, match=r"line 2 and the model have other units: they differ in frame rate"):
        list(model.output_lines(tmp_path / "in", DialogueGeneration()))
    with pytest.raises(UserError, match="line 2: the frame rate is 50 Hz"):
        describe_turns(tmp_path / "in")


def test_a_fairseq_model_passes_on_the_identity_of_its_prompt_and_of_its_folder(tmp_path):
    for path in (DIALOGUE / "bin").glob("dict.*"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    Units(silent_units=(0,)).write(tmp_path)
    prompt = {"unitA": "0", "unitB": "0", "about_units": {"frame_rate": 25}}
    (sample,) = unitjax.load(DIALOGUE / "dlm5.pt", tmp_path, precision="float32").sample([prompt], frames=0)
    assert sample["about_units"] == {"frame_rate": 25, "silent_units": [0]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss.general_unit_loss_weight": 2}, "general_unit_loss_weight .* next_unit_prediction is off"),
        ({"loss.edge_unit_prediction": False, "loss.edge_unit_loss_weight": 2}, "edge_unit_loss_weight has no"),
        ({"loss.duration_prediction": False, "loss.duration_loss_weight": 2}, "duration_loss_weight has no"),
        ({"loss.duration_prediction": False, "loss.max_target_durations": 9}, "max_target_durations has no"),
        ({"data.channels": ["unitA"], "loss.main_and_cross_weights": (1, 1)}, "no effect with one channel"),
        ({"data.shorten_data_split_list": ["train"]}, "without a shorten_method"),
    ],
)
def test_an_option_with_no_effect_stops_a_new_run_but_not_one_that_began_with_it(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        unitjax.fit(tiny_config(changes), tmp_path / "run")
    assets = untrained(tmp_path, {"data.channels": changes.get("data.channels")}).assets
    assert untrained(tmp_path, changes, manifest(tiny_config(changes), assets)).assets == assets


def test_the_next_unit_weight_applies_when_no_target_is_chosen(tmp_path):
    off = {"loss.edge_unit_prediction": False, "loss.duration_prediction": False}
    assert untrained(tmp_path, off | {"loss.general_unit_loss_weight": 2}).config.loss.target_weights == {"next": 2}
