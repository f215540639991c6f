"""The way back to fairseq, and shared models."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

import unitjax
from tests.commands import call, snapshot
from tests.support import DIALOGUE, FIXTURES, REFERENCE_MODELS, tiny_config
from unitjax import UserError
from unitjax.interop import fairseq_export, hub
from unitjax.interop.fairseq import FairseqCheckpoint
from unitjax.tasks.loading import export, read_checkpoint

ORIGINALS = {
    **{f"dialogue/{name}.pt": "dialogue/bin" for name in REFERENCE_MODELS},
    **{f"pairs/transformer_{name}.pt": "pairs/bin" for name in ("prenorm", "postnorm")},
    "speech2text/s2t_transformer.pt": "speech2text",
    "speech2unit/s2ut_transformer.pt": "speech2unit",
}


def write_back(original, data, path):
    params = read_checkpoint(original, data).params
    fairseq_export.write(path, (model := unitjax.load(original, data)).task.to_fairseq(params))
    return model


@pytest.mark.parametrize(("name", "data"), ORIGINALS.items())
def test_a_file_that_is_written_back_has_the_weights_that_fairseq_wrote(name, data, tmp_path):
    model = write_back(FIXTURES / name, FIXTURES / data, tmp_path / "model.pt")
    theirs, ours = (FairseqCheckpoint(path).weights for path in (FIXTURES / name, tmp_path / "model.pt"))
    assert ours.keys() == {key for key in theirs if key.startswith(("encoder.", "decoder."))}
    for key, value in ours.items():
        used = slice(2 if "embed_positions" in key else 0, None)  # the first rows are for padding
        np.testing.assert_array_equal(value[used], theirs[key][used], key)
    again = unitjax.load(tmp_path / "model.pt")
    assert (again.config.model, again.config.loss) == (model.config.model, model.config.loss)
    assert all(dictionary == model.dictionaries[side] for side, dictionary in again.dictionaries.items())


def test_convert_never_replaces_a_model_or_the_dictionaries_of_another(tmp_path):
    flags = [f"--checkpoint={DIALOGUE / 'dlm5.pt'}", f"--data={DIALOGUE / 'bin'}"]
    call("convert", *flags, "--output=model.pt", cwd=tmp_path)
    with pytest.raises(UserError, match="already exists"):
        call("convert", *flags, "--output=model.pt", cwd=tmp_path)
    (tmp_path / "dict.unitA.txt").write_text("7 1\n")
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match="is in the way"):
        call("convert", *flags, "--output=second.pt", cwd=tmp_path)
    assert snapshot(tmp_path) == before


def test_what_fairseq_cannot_express_is_refused_with_the_reason(tone_calls, tmp_path):
    for run, reason in (("dialogue", "no duration_distribution"), ("voice", "no voice task")):
        with pytest.raises(UserError, match=reason):
            export(tone_calls / run, tmp_path / "model.pt")
    with pytest.raises(UserError, match="no qk_norm"):
        fairseq_export.as_arguments(tiny_config({"model.qk_norm": True}).model)
    assert not snapshot(tmp_path)


def test_a_unit_language_model_has_its_loss_in_fairseq_and_goes_back_as_one(real_data, tmp_path):
    case = real_data.parent / "cases/unit_lm"
    write_back(case / "checkpoint_last.pt", case / "bin", tmp_path / "model.pt")
    assert FairseqCheckpoint(tmp_path / "model.pt").architectures == {"transformer_lm"}
    for path in (case / "checkpoint_last.pt", tmp_path / "model.pt"):
        model = unitjax.load(path, case / "bin", precision="float32")
        assert model.evaluate(case / "bin")["loss"] == pytest.approx(4.3379, abs=1e-4)


def test_a_folder_with_no_channel_names_is_one_channel(tmp_path):
    for name in ("train.unitA.bin", "train.unitA.idx", "dict.unitA.txt"):
        shutil.copy(DIALOGUE / "bin" / name, tmp_path / name.replace(".unitA", ""))
    data = tiny_config({"data.path": tmp_path}).data
    (shard,), (named,) = (
        data.open(tmp_path, "train", ["unit"])["unit"],
        data.open(DIALOGUE / "bin", "train", ["unitA"])["unitA"][:1],
    )
    assert data.find_channels(tmp_path) == ["unit"] and shard.dictionary == named.dictionary


@pytest.fixture(scope="module")
def shared(tone_calls, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    for name in ("dialogue", "voice"):
        export(tone_calls / name, folder / name)
    return folder


def test_a_shared_model_is_a_folder_for_the_hub_and_equals_its_run(shared, tone_calls):
    files = {"README.md", "config.json", "model.safetensors", "dict.unitA.txt", "dict.unitB.txt"}
    assert set(snapshot(shared / "dialogue")) == files
    ours, theirs = read_checkpoint(shared / "dialogue"), read_checkpoint(tone_calls / "dialogue")
    assert ours.manifest["assets"] == theirs.manifest["assets"]
    np.testing.assert_equal(ours.params, theirs.params)
    card = huggingface_hub.ModelCard.load(shared / "voice/README.md")
    assert card.data.library_name == "unitjax" and "frame_rate: 25" in card.text and "latent_mse: 0." in card.text
    assert str(tone_calls) not in (shared / "voice/config.json").read_text()


def test_a_name_on_the_hub_is_fetched_and_a_mistyped_path_is_not(shared, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, **_: asked.append(name) or shared / Path(name).name
    )
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trained/mine").mkdir(parents=True)
    for path in ("trained/mnie", "trianed/mine", "runs/mine", "mine/latest", "./lab/dialogue", Path("lab/dialogue")):
        with pytest.raises(UserError, match="does not exist"):
            unitjax.load(path)
    assert not asked
    assert unitjax.load("lab/dialogue").channels == ["unitA", "unitB"]
    assert unitjax.load_vocoder("lab/voice", FIXTURES / "audio/mimi").rate == 1200


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "dict.unitB.txt").unlink(), "lacks its dict"),
        (lambda folder: (folder / hub.WEIGHTS).write_bytes(b"cut"), "is damaged"),
        (lambda folder: (folder / hub.CONFIG).write_text(json.dumps({"model_type": "bert"})), "not a unitjax"),
    ],
)
def test_a_damaged_shared_model_is_refused(shared, tmp_path, damage, message):
    damage(folder := shutil.copytree(shared / "dialogue", tmp_path / "model"))
    with pytest.raises(UserError, match=message):
        unitjax.load(folder)
