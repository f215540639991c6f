import json
import pickle
import shutil

import numpy as np
import pytest
import soundfile

import unitjax
from tests.commands import call
from tests.support import AUDIO, audio_reference, read_json, read_jsonl, tiny_config, write_calls
from unitjax import UserError
from unitjax.data.preparation.binaries import prepare
from unitjax.interop.kmeans import read_centroids


def hubert(layer=2, centroids=AUDIO / "km.bin", name="hubert.pt", precision="float32"):
    return unitjax.load_encoder(AUDIO / name, layer, centroids, precision=precision)


@pytest.fixture(scope="module")
def encoded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoded")
    unitjax.encode_corpus(hubert(centroids=None), write_calls(folder / "calls"), folder / "units", clusters=8)
    return folder


@pytest.mark.parametrize(
    ("name", "layer"), [("hubert.pt", 2), ("hubert_large.pt", 3), ("wav2vec2", 2), ("hubert_stable", 2)]
)
def test_states_are_those_of_fairseq_and_transformers(name, layer):
    expected = audio_reference()[f"{name.removesuffix('.pt')}_{layer}"]
    np.testing.assert_allclose(
        hubert(layer, None, name).features(audio_reference()["wave"], 16000)[0], expected, atol=1e-4
    )


def test_bfloat16_stays_near_float32():
    states = hubert(precision="bfloat16").features(audio_reference()["wave"], 16000)[0]
    assert 0 < np.abs(states - audio_reference()["hubert_2"]).mean() < 0.03


def test_units_are_those_of_the_joblib_model():
    np.testing.assert_array_equal(read_centroids(AUDIO / "km.bin"), audio_reference()["centroids"])
    units = np.array(hubert().encode(audio_reference()["wave"], 16000)["unitA"].split(), int)
    centroids = audio_reference()["centroids"]  # some stand twice
    np.testing.assert_allclose(centroids[units], centroids[audio_reference()["units"]], atol=1e-5)


def test_a_pickle_in_place_of_centroids_is_not_run(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    (tmp_path / "km.bin").write_bytes(pickle.dumps(Marker()))
    with pytest.raises(UserError, match="not a k-means model"):
        hubert(centroids=tmp_path / "km.bin")
    assert not (tmp_path / "marker").exists()


def test_long_audio_loses_no_frame_and_each_has_its_windows_state():
    samples, encoder = np.random.default_rng(0).normal(0, 0.1, (150 * 320 + 99, 2)), hubert()
    second_window = encoder.features(samples[48 * 320 : 111 * 320 + 400, 1], 16000)[0]
    states = unitjax.load_encoder(AUDIO / "hubert.pt", 2, window=64, precision="float32").features(samples, 16000)
    assert states.shape == (2, 150, 16)
    np.testing.assert_allclose(states[1, 56:104], second_window[8:56], atol=1e-4)


def test_a_folder_gets_splits_names_and_silent_units(encoded):
    folder, encoder = encoded / "units", hubert(None, encoded / "units/centroids.npy")
    names = {split: (folder / f"{split}.ids").read_text().split() for split in ("train", "valid")}
    assert len(names["valid"]) == 1 and sorted(names["train"] + names["valid"]) == ["call0", "call1", "call2"]
    heard = encoder.encode(encoded / f"calls/{names['valid'][0]}.flac")
    assert (folder / "valid.unitB").read_text() == heard["unitB"] + "\n"
    silent = np.isin(np.array(heard["unitA"].split(), int), read_json(folder / "units.json")["silent_units"])
    assert np.mean(silent == np.arange(299) // 50 % 2) > 0.9


def test_a_mono_recording_is_the_first_speaker_for_the_model_to_answer(encoded, tmp_path):
    changes = {"data.path": encoded / "units", "train.max_update": 1}
    workdir, stereo = unitjax.fit(tiny_config(changes), tmp_path / "run").workdir, encoded / "calls/call0.flac"
    samples, rate = soundfile.read(stereo)
    soundfile.write(tmp_path / "mono.flac", samples[:, 0], rate)
    flags = [f"--checkpoint={workdir}", f"--encoder={AUDIO / 'hubert.pt'}", "--precision=float32", "--frames=0"]
    call("generate", *flags, "--input=mono.flac", "--output=out.jsonl", cwd=tmp_path)
    (line,), heard = read_jsonl(tmp_path / "out.jsonl"), hubert(None, encoded / "units").encode(stereo)
    assert line["unitA"] == heard["unitA"] and len(line["unitB"].split()) == 299 and "<unk>" not in line["unitB"]


def test_a_second_run_encodes_only_what_is_new_and_names_what_it_cannot_read(encoded, tmp_path, caplog):
    shutil.copytree(encoded, tmp_path, dirs_exist_ok=True)
    calls = tmp_path / "calls"
    shutil.copy(calls / "call0.flac", calls / "copy.flac")
    (calls / "cut.flac").write_bytes((calls / "call0.flac").read_bytes()[:30_000])
    (calls / "text.WAV").write_text("not audio")
    soundfile.write(calls / "mono.wav", np.zeros(8000), 8000)
    with caplog.at_level("INFO", "unitjax"):
        result = unitjax.encode_corpus(hubert(centroids=None), calls, tmp_path / "units")
    assert "Encoding 2 of 5" in caplog.text and sum(result.recordings.values()) == 4
    assert [name in " ".join(result.skipped) for name in ("cut.flac", "text.WAV", "mono.wav")] == [True] * 3


def test_a_file_for_each_speaker_and_a_manifest_give_the_stereo_units(encoded, tmp_path):
    for path in (encoded / "calls").iterdir():
        for mark, channel in zip("AB", soundfile.read(path)[0].T, strict=True):
            soundfile.write(tmp_path / f"{path.stem}_{mark}.wav", channel, 8000)
    lines = ["/gone/audio", *(f"{path.name}\t48000" for path in sorted(tmp_path.iterdir()))]
    (tmp_path / "all.tsv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    encoder = hubert(centroids=encoded / "units")
    unitjax.encode_corpus(encoder, tmp_path / "all.tsv", tmp_path / "units", speaker_files=("_A", "_B"))
    for name in ("train.ids", "train.unitA", "valid.unitB"):
        assert (tmp_path / "units" / name).read_text() == (encoded / "units" / name).read_text()


def test_other_files_are_not_overwritten(encoded, tmp_path):
    (tmp_path / "train.unitA").write_text("1 2")
    with pytest.raises(UserError, match="is not from encode"):
        unitjax.encode_corpus(hubert(), encoded / "calls", tmp_path)
    with pytest.raises(UserError, match="would drop 2"):
        unitjax.encode_corpus(hubert(centroids=None), encoded / "calls/call0.flac", encoded / "units")


def test_earlier_recordings_are_not_dropped_for_a_majority_with_other_channels(encoded, tmp_path):
    shutil.copytree(encoded, tmp_path, dirs_exist_ok=True)
    for index in range(4):
        soundfile.write(tmp_path / f"calls/mono{index}.wav", np.zeros(8000), 8000)
    with pytest.raises(UserError, match="would drop 3"):
        unitjax.encode_corpus(hubert(centroids=None), tmp_path / "calls", tmp_path / "units")


def test_fairseqs_centroids_get_fairseqs_window():
    assert (hubert().units.window, hubert(centroids=None).units.window) == (5000, 1024)


def test_a_layer_written_beside_other_centroids_is_checked(tmp_path):
    (tmp_path / "units.json").write_text('{"layer": 3}')
    with pytest.raises(UserError, match="differ in layer"):
        hubert(2, shutil.copy(AUDIO / "km.bin", tmp_path))


def test_centroids_meet_only_their_own_encoder_and_layer(encoded):
    with pytest.raises(UserError, match=r"layer \(3 against 2\)"):
        hubert(3, encoded / "units/centroids.npy")
    with pytest.raises(UserError, match="differ in encoder"):
        hubert(2, encoded / "units", "wav2vec2")
    with pytest.raises(UserError, match="which layer"):
        hubert(None)
    with pytest.raises(UserError, match="differ in centroids"):
        unitjax.encode_corpus(hubert(), encoded / "calls", encoded / "units")


def test_the_identity_travels_into_checkpoints_and_is_checked_there(encoded, tmp_path):
    prepare(encoded / "units", tmp_path / "bin")
    short = {"data.path": tmp_path / "bin", "train.max_update": 1}
    unitjax.fit(tiny_config(short), tmp_path / "run")
    model = unitjax.load(tmp_path / "run")
    assert hubert(None, model.units).units == hubert(None, encoded / "units").units
    with pytest.raises(UserError, match="differ in centroids"):
        model.sample([hubert().encode(encoded / "calls/call0.flac")])
    (tmp_path / "bin/units.json").write_text(json.dumps({"layer": 9}))
    for meeting in (
        model.evaluate,
        lambda: unitjax.fit(tiny_config(short), tmp_path / "run"),
        lambda: unitjax.fit(tiny_config(short | {"train.finetune_from_model": str(tmp_path / "run")}), tmp_path / "b"),
        lambda: unitjax.fit(tiny_config({"data.path": f"{encoded / 'units'}:{tmp_path / 'bin'}"}), tmp_path / "c"),
    ):
        with pytest.raises(UserError, match="differ in layer"):
            meeting()
