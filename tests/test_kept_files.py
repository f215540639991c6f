"""No command replaces a file that it reads, or one in a folder of outputs that it did not write."""

import json
import shutil

import numpy as np
import pytest
import soundfile

from tests.commands import call, snapshot
from tests.support import DIALOGUE, FIXTURES, VOCODER, write_channels
from unitjax import UserError
from unitjax.core.outputs import writing_file
from unitjax.data.recordings import find_recordings

DIALOGUES = ["--checkpoint=dlm5.pt", "--data=bin"]
SPEECH = ["--checkpoint=speech/s2ut_transformer.pt", "--input=speech/test.tsv"]


@pytest.fixture
def folder(tmp_path):
    shutil.copy(DIALOGUE / "dlm5.pt", tmp_path)
    shutil.copytree(DIALOGUE / "bin", tmp_path / "bin")
    shutil.copytree(FIXTURES / "format1", tmp_path / "run")
    shutil.copytree(FIXTURES / "speech2unit", tmp_path / "speech")
    (tmp_path / "run/metrics.jsonl").write_text('{"step": 4}\n')
    (tmp_path / "in").write_text(json.dumps({"unitA": "0 1", "unitB": "1 0", "good": "1", "bad": "2"}))
    (tmp_path / "link").symlink_to("bin/dict.unitB.txt")
    return tmp_path


def assert_refused(folder, message, command, *flags):
    before = snapshot(folder)
    with pytest.raises(UserError, match=message):
        call(command, *flags, cwd=folder)
    assert snapshot(folder) == before


@pytest.mark.parametrize(
    ("command", "flags", "output"),
    [
        *(("generate", [*DIALOGUES, "--input=in"], x) for x in ("in", "dlm5.pt", "bin/dict.unitA.txt", "link")),
        *(("generate", SPEECH, f"speech/{x}") for x in ("config.yaml", "features/utt3.npy")),
        ("generate", ["--checkpoint=run/checkpoints/4", "--input=in"], "run/metrics.jsonl"),
        ("generate", ["--checkpoint=run", "--input=in"], "run/checkpoints/4/params/_METADATA"),
        ("pairs", [*DIALOGUES, "--input=in", "--silence=0"], "bin/dict.unitA.txt"),
        ("unitize", ["--checkpoint=run", "--input=in"], "run/metrics.jsonl"),
    ],
)
def test_an_output_never_replaces_an_input(folder, command, flags, output):
    assert_refused(folder, "would replace|Write somewhere else", command, *flags, f"--output={output}")


def test_audio_never_replaces_the_recording_that_a_manifest_names(folder):
    soundfile.write(folder / "speech/said.wav", np.random.default_rng(0).normal(0, 0.1, 4000), 16000)
    (folder / "speech/test.tsv").write_text("id\tsrc_audio\na\tsaid.wav\n")
    flags = [*SPEECH, f"--vocoder={VOCODER}", "--beam=1", "--max-len-a=0", "--max-len-b=4"]
    assert_refused(folder, "would replace an input", "generate", *flags, "--output=speech/said.wav")


def test_audio_never_replaces_a_recording_that_is_a_prompt(folder):
    (folder / "calls").mkdir()
    soundfile.write(folder / "calls/a.wav", np.zeros((800, 2)), 8000)
    with pytest.raises(UserError, match="would replace an input"), writing_file(folder / "calls/a.wav", folder):
        list(find_recordings(folder / "calls")[0].blocks(16000))


def test_a_report_replaces_only_an_earlier_report(tmp_path):
    write_channels(tmp_path, "valid", unitA=["0 1 1 0"], unitB=["1 0 0 1"], pitchA=["5 5 5 5"])
    flags = ["--data=.", "--side-channels=pitchA", "--output=report"]
    for silent in "01":
        call("turns", *flags, f"--silent-units={silent}", cwd=tmp_path)
    (tmp_path / "report/turns.md").write_text("My notes")
    assert_refused(tmp_path, "turns.md is in the way", "turns", *flags, "--silent-units=0")
    assert_refused(tmp_path, "silence", "turns", *flags[:2], "--output=new/report")


def test_preprocess_replaces_its_own_binaries_but_not_fairseqs(folder):
    write_channels(folder / "text", unitA=["1 2"], unitB=["2 1"])
    flags = ["--data=text", "--srcdict=bin/dict.unitA.txt"]
    assert_refused(folder, "train.unitA.bin is in the way", "preprocess", *flags, "--destdir=bin")
    assert_refused(folder, "does not exist", "preprocess", *flags, "--destdir=mine", "--splits=train,dev")
    call("preprocess", *flags, "--destdir=mine", cwd=folder)
    write_channels(folder / "text", unitA=["1 2 2"], unitB=["2 1 1"])
    dictionary = folder / "mine/dict.unitA.txt"
    dictionary.write_bytes(edited := dictionary.read_bytes().replace(b"\n", b"\r\n"))
    call("preprocess", "--data=text", f"--srcdict={dictionary}", "--destdir=mine", cwd=folder)
    assert (folder / "mine/train.unitA.bin").stat().st_size == 2 * 4 and dictionary.read_bytes() == edited
