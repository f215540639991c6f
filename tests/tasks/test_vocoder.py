import json

import numpy as np
import pytest
import soundfile

import unitjax
from tests.support import VOCODER, audio_reference, read_json, read_jsonl, run
from unitjax import UserError
from unitjax.data.records import read_unit_lines
from unitjax.data.units import Units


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
    run("vocode", "--input=in", "--output=out", f"--vocoder={VOCODER}", cwd=tmp_path)
    names = [line["wav"] for line in read_jsonl(tmp_path / "out/units.jsonl")]
    assert names == ["0001__up.wav", "0002__up.wav"]
    samples, rate = soundfile.read(tmp_path / "out" / names[1])
    np.testing.assert_allclose(samples, unitjax.load_vocoder(VOCODER).vocode(records[1]), atol=1e-4)
    assert rate == 16000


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
