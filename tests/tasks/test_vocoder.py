import json
import shutil

import numpy as np
import pytest
import soundfile

import unitjax
from tests.commands import call, snapshot
from tests.support import DIALOGUE, VOCODER, audio_reference, read_json, read_jsonl, run
from unitjax import UserError
from unitjax.audio.vocoder import Vocoder
from unitjax.data.formats.units import Units
from unitjax.data.records import read_unit_lines


def vocode(folder, *records, source="in", output="out", vocoder=VOCODER):
    if records:
        (folder / source).write_text("".join(json.dumps(record) + "\n" for record in records))
    call("vocode", f"--input={source}", f"--output={output}", f"--vocoder={vocoder}", cwd=folder)


def test_stereo_in_windows_is_fairseqs_whole_pass():
    first, second = audio_reference()["code"]
    samples = unitjax.load_vocoder(VOCODER).vocode({"audio": "call", "unitA": first, "unitB": second})
    assert samples.shape == (300 * 320, 2)
    np.testing.assert_allclose(samples[::7], audio_reference()["stereo_every_7th"], atol=1e-5)


def test_predicted_durations_are_fairseqs_and_a_shorter_channel_ends_in_silence():
    units, expected = audio_reference()["code"][0], audio_reference()["with_durations"]
    vocoder = unitjax.load_vocoder(VOCODER, speakers=[2, 2], dur_prediction=True)
    samples = vocoder.vocode({"unitA": units[:12], "unitB": units})
    assert len(samples) > len(expected) > 12 * 320
    np.testing.assert_allclose(samples[:, 0], np.pad(expected, (0, len(samples) - len(expected))), atol=1e-5)


def test_the_command_writes_a_file_for_each_record_whatever_its_name(tmp_path):
    records = [{"audio": "../../up", "unitA": "1 2 3", "unitB": "0 0 19"}] * 2
    (tmp_path / "in").write_text("".join(f"{record}\n" for record in records))
    vocode(tmp_path)
    names = [line["wav"] for line in read_jsonl(tmp_path / "out/units.jsonl")]
    assert names == ["0001__up.wav", "0002__up.wav"]
    samples, rate = soundfile.read(tmp_path / "out" / names[1])
    np.testing.assert_allclose(samples, unitjax.load_vocoder(VOCODER).vocode(records[1]), atol=1e-4)
    assert rate == 16000


def test_records_that_share_batches_on_several_devices_are_each_fairseqs(tmp_path):
    first, second = audio_reference()["code"].tolist()
    stereo = {"unitA": " ".join(map(str, first)), "unitB": " ".join(map(str, second))}
    long = {"unitA": " ".join(map(str, first + second + first))}
    (tmp_path / "in").write_text("".join(json.dumps(record) + "\n" for record in (stereo, long, {"unit": ""}, stereo)))
    run("vocode", "--input=in", "--output=out", f"--vocoder={VOCODER}", devices=3, cwd=tmp_path)
    before, longer, empty, after = (soundfile.read(path)[0] for path in sorted(tmp_path.glob("out/*.wav")))
    for samples in (before, after):
        np.testing.assert_allclose(samples[::7], audio_reference()["stereo_every_7th"], atol=1e-4)
    assert (len(longer), len(empty)) == (900 * 320, 0)
    np.testing.assert_allclose(longer[-200 * 320 :], before[-200 * 320 :, 0], atol=1e-4)


def test_what_the_vocoder_cannot_speak_is_refused(tmp_path):
    vocoder = unitjax.load_vocoder(VOCODER)
    with pytest.raises(UserError, match="'20' in unitA is not among"):
        vocoder.vocode("1 20")
    with pytest.raises(UserError, match="has 500 units"):
        vocoder.check(Units(clusters=500), "model")
    with pytest.raises(UserError, match="frame rate"):
        vocoder.check(Units(frame_rate=25), "model")
    with pytest.raises(UserError, match="speakers 0 to 5"):
        unitjax.load_vocoder(VOCODER, speakers=[6])
    for change, message in (({"f0": True}, "pitch"), ({"resblock_kernel_sizes": [3, 5]}, "does not fit")):
        (tmp_path / "config.json").write_text(json.dumps(read_json(VOCODER.with_name("config.json")) | change))
        with pytest.raises(UserError, match=message):
            unitjax.load_vocoder(VOCODER, tmp_path / "config.json")


def test_a_line_that_ends_in_a_bar_is_not_taken_for_an_empty_one(tmp_path):
    (tmp_path / "in").write_text("a|1 2\nb|3 4|\n")
    with pytest.raises(UserError, match="line 2"):
        list(read_unit_lines(tmp_path / "in"))


@pytest.mark.parametrize("key", ["unit", "hubert"])
def test_a_records_speaker_and_duration_are_not_spoken(tmp_path, key):
    vocode(tmp_path, {"audio": "a.wav", key: "1 2 3", "spk": 3, "duration": 0.06}, output="out.wav")
    expected = unitjax.load_vocoder(VOCODER).vocode("1 2 3")
    np.testing.assert_allclose(soundfile.read(tmp_path / "out.wav", always_2d=True)[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("identity", "message"),
    [({"frame_rate": 25}, "frame rate"), ({"clusters": 10}, "has 10 units"), ({"layer": 9}, "layer")],
)
def test_other_units_are_refused_whether_the_record_or_its_folder_says_so(tmp_path, identity, message):
    vocoder = shutil.copytree(VOCODER.parent, tmp_path / "voice") / VOCODER.name
    vocoder.with_name("units.json").write_text('{"layer": 6}')
    with pytest.raises(UserError, match=f"in, line 2.*{message}"):
        vocode(tmp_path, {"unit": "1"}, {"unit": "1", "about_units": identity}, vocoder=vocoder)
    (tmp_path / "units.json").write_text(json.dumps(identity))
    with pytest.raises(UserError, match=f"in, line 1.*{message}"):
        vocode(tmp_path, {"unit": "1"}, vocoder=vocoder)
    assert not (tmp_path / "out").exists()


def test_a_folder_of_audio_is_that_of_one_whole_run(tmp_path, monkeypatch):
    vocode(tmp_path, *[{"unit": "1 2"}] * 3)
    (tmp_path / "out/0009.wav").write_text("mine")
    before, write = snapshot(tmp_path / "out"), Vocoder._write

    def write_one(self, rows, samples, path):
        if path.name != "0001.wav":
            raise KeyboardInterrupt
        write(self, rows, samples, path)

    with pytest.raises(UserError, match="line 2: '99'"):
        vocode(tmp_path, {"unit": "3"}, {"unit": "99"})
    monkeypatch.setattr(Vocoder, "_write", write_one)
    with pytest.raises(KeyboardInterrupt):
        vocode(tmp_path, {"unit": "3"}, {"unit": "4"})
    assert snapshot(tmp_path / "out") == before
    vocode(tmp_path, {"unit": "3"})
    assert {path.name: path.stat().st_size for path in tmp_path.glob("out/*.wav")} == {
        "0001.wav": 44 + 2 * 320,
        "0009.wav": 4,
    }


def test_generate_and_vocode_refuse_the_same_vocoder_wherever_the_records_are_moved(tmp_path):
    shutil.copytree(DIALOGUE / "bin", tmp_path / "bin")
    (tmp_path / "bin/units.json").write_text('{"frame_rate": 25}')
    (tmp_path / "in").write_text('{"unitA": "0 1", "unitB": "1 0"}')
    flags = [f"--checkpoint={DIALOGUE / 'dlm5.pt'}", "--data=bin", "--input=in", "--frames=2"]
    with pytest.raises(UserError, match="frame rate"):
        call("generate", *flags, f"--vocoder={VOCODER}", "--output=out", cwd=tmp_path)
    call("generate", *flags, "--output=elsewhere/continued", cwd=tmp_path)
    with pytest.raises(UserError, match="frame rate"):
        vocode(tmp_path, source="elsewhere/continued")
