import json
import shutil

import jax
import numpy as np
import pytest

import unitjax
from tests.support import read_json
from tests.tasks.sequence_support import close
from unitjax import UserError
from unitjax.backend.plain import Backend
from unitjax.data import generated
from unitjax.data.formats.manifest import Manifest
from unitjax.models.fastspeech import regulate
from unitjax.tasks.text_to_unit.flags import Prosody
from unitjax.tasks.text_to_unit.model import UnitModel
from unitjax.tasks.text_to_unit.task import TextToUnit
from unitjax.training.checkpoints import Checkpoint

ROWS = "id\ttgt_text\tduration\tunit\tpitch\na\tA B\t1 2\t1 1 3\ta.npy\nb\tA B D E A\t2 0 1 3 1\t0 0 1 2 2 2 5\tb.npy\n"


def task_for(folder, changes=None):
    config = unitjax.load_config("text_to_unit", {"data.path": folder} | (changes or {}))
    return TextToUnit(config, TextToUnit.gather_assets(config, None), Backend())


def whole_batch(task, split, **changes):
    source = task.source(type(task.config.data)(**changes) if changes else task.config.data, split, training=False)
    count = len(source.examples.selection.kept)
    return source.examples.read(np.arange(count), source.examples.selection.longest, 0)


@pytest.fixture
def folder(tmp_path):
    for name in ("dict.phn.txt", "dict.km.txt"):
        shutil.copy(generated.aligned_units() / name, tmp_path)
    (tmp_path / "vectors").mkdir()
    for name, size in (("a", 2), ("b", 5)):
        np.save(tmp_path / f"{name}.npy", np.arange(size) / 2)
        np.save(tmp_path / f"vectors/{name}.npy", np.full(3, size))
    (tmp_path / "train.tsv").write_text(ROWS)
    (tmp_path / "config.yaml").write_text(
        "audio_root: /gone\nvocab_filename: dict.km.txt\nspeaker_embedding_type: vectors\n"
        "features: {pitch_min: -2, pitch_max: 2}\n"
    )
    return tmp_path


def test_padding_changes_nothing_and_the_controls_act(folder):
    task = task_for(folder, {"model.use_pitch": True, "model.var_pred_kernel_size": 5})
    params = jax.jit(task.abstract_model.initialize)(jax.random.key(0))
    batch = whole_batch(task, "train")
    cut = {"source": 3, "duration": 3, "pitch": 3, "target": 3}
    alone = {name: x[:1, : cut[name]] if name in cut else x[:1] for name, x in batch.items()}
    together, single = (jax.jit(task.sums)(params, each, None) for each in (batch, alone))
    jax.tree.map(lambda x, y: close(x[0], y[0]), together, single)

    model = UnitModel([task], [Checkpoint("", {}, params)])
    row = {"tgt_text": "A B D", "speaker_embed": [1, 2, 3], "duration": "4 40 2"}
    (plain,), (fast,), (high,) = (model.generate([row], **options) for options in ({}, {"speed": 2}, {"pitch": -3}))
    assert (plain.duration, fast.duration) == ("4 40 2 0", "2 20 1 0") and len(plain.unit.split()) == 46
    assert high.unit != plain.unit and model.generate([row | {"duration": "0 0 0"}])[0].unit == ""
    with pytest.raises(UserError, match="Input 1: the output would have"):
        model.generate([row | {"duration": "1 1 99999"}])
    with pytest.raises(UserError, match="energy has no effect"):
        model.generate([row], energy=2)


def test_the_regulator_repeats_each_phone():
    states = np.arange(4.0).reshape(1, 1, 4, 1)
    assert regulate(states, np.array([[2, 0, 3, 1]]), 6).ravel().tolist() == [0, 0, 2, 2, 2, 3]


def test_random_speakers_follow_the_seed_and_the_epoch(folder):
    (folder / "config.yaml").write_text((folder / "config.yaml").read_text() + "random_speaker: true")
    rows = task_for(folder).reader()(Manifest.read(folder / "train.tsv"), 1)
    first, again = ([rows.read(np.arange(2), 6, epoch)["speaker"][0, 0] for epoch in range(12)] for _ in range(2))
    assert first == again and set(first) == {2, 5}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("A B\t1 2", "A B\t3", "line 2: 1 values of duration for 2 phones"),
        ("A B\t1 2", "A B\t1 1", "line 2: the durations add up to 2, for 3 units"),
        ("A B\t1 2", "A X\t1 2", "line 2: .* lacks: X"),
        ("1 1 3", "1 1 300", "line 2: unit 300 is beyond"),
        ("1 1 3", "1,1,3", "line 2: unit must be whole numbers"),
        ("duration", "other", "has no duration"),
    ],
)
def test_each_row_is_checked_on_loading(folder, old, new, message):
    (folder / "train.tsv").write_text(ROWS.replace(old, new))
    with pytest.raises(UserError, match=message):
        whole_batch(task_for(folder), "train")


def test_codes_count_the_rows_of_the_dictionary_beside_them(folder):
    task, lines = task_for(folder), (folder / "dict.phn.txt").read_text().splitlines()
    (folder / "dict.phn.txt").write_text("\n".join(reversed(lines)))
    (folder / "codes.tsv").write_text("id\ttgt_text\na\t0 1\n")
    ids = task.reader()(Manifest.read(folder / "codes.tsv"), 0).phones[0][:2]
    assert task.dictionaries["phones"].decode(ids).split() == [lines[-1].split()[0], lines[-2].split()[0]]


def test_rows_over_the_position_limits_are_refused(folder):
    with pytest.raises(UserError, match="line 3: the units are over max_target_positions, 5"):
        whole_batch(task_for(folder, {"model.max_target_positions": 5}), "train")


def test_the_published_files_are_read_as_they_are(real_data):
    folder = real_data / "speechlm/phone2unit"
    task = task_for(folder, {"data.train_subset": "train_exmples", "data.config_yaml": "config_generate.yaml"})
    assert task.dictionaries["phones"].decode(whole_batch(task, "train_exmples")["source"][0, :5]) == "<SIL> CH AE P T"
    assert task.reader()(Manifest.read(folder / "genset_examples.tsv"), 0).phones[0][:2].tolist() == [5, 9]


@pytest.mark.parametrize("variant", ["plain", "prosody", "speaker_id"])
def test_a_batch_gives_what_the_original_gives_each_row_alone(real_data, variant):
    folder = real_data.parent / "reference/text2unit"
    model, recorded = unitjax.load(folder / f"{variant}.pt", precision="float32"), read_json(folder / f"{variant}.json")
    task, expected = model.task, np.load(folder / f"{variant}_forward.npz")
    batch = whole_batch(task, recorded["manifest"], path=folder)
    theirs = np.load(folder / f"{variant}_batch.npz")
    for ours, name in (("source", "net_input.src_tokens"), ("target", "target"), ("duration", "durations")):
        assert np.array_equal(batch[ours][theirs["id"]], theirs[name])
    compute = jax.jit(lambda params: (task.outputs(params, batch, None), task.sums(params, batch, None)))
    (logits, predicted), sums = jax.device_get(compute(model.params))
    for row, alone in enumerate(recorded["losses"][0]["alone"]):
        close(logits[row, : alone["ntokens"], ::21], expected[f"alone.{row}.logits_every_21st"])
        for name, values in predicted.items():
            theirs = expected[f"alone.{row}.{name.replace('duration', 'log_durations')}"]
            close(values[row, : len(theirs)], theirs)
        close(task.loss(*jax.tree.map(lambda x, row=row: x[row], (sums, task.counts(batch)))), alone["loss"])

    case = recorded["generate"]
    expected = [(" ".join(map(str, x["unit"])), " ".join(map(str, x["duration"]))) for x in case["alone"]]
    inputs = [(case["manifest"], None)] + [("gen_names.tsv", folder / "dict.phone_names.txt")] * (variant == "plain")
    for name, names in inputs:
        lines = model.output_lines(folder / name, Prosody(phone_names=names))
        assert [(line["unit"], line["duration"]) for line in map(json.loads, lines)] == expected


def test_for_bfloat16_inference_the_duration_output_stays_float32():
    config = unitjax.load_config("text_to_unit")
    task = TextToUnit(config, TextToUnit.gather_assets(config, None), Backend(np.dtype("bfloat16")))
    params = task.abstract_model.for_inference({name: np.zeros(1, np.float32) for name in task.abstract_model.shapes})
    assert params["duration.output.weight"].dtype == np.float32 and params["output.weight"].dtype == "bfloat16"
