"""The checks of unit files and shards, in the commands that don't open their data as training on dialogues does."""

import pytest

import unitjax
from tests.support import write_channels
from unitjax import UserError
from unitjax.data.preparation.binaries import prepare_pair
from unitjax.data.records import read_unit_lines
from unitjax.tasks.dialogue.turn_report import describe_turns


def test_a_gap_in_a_language_pairs_shards_is_refused(tmp_path):
    for name in ("train.de", "train.en", "train2.de", "train2.en"):
        (tmp_path / name).write_text("a b\n")
    with pytest.raises(UserError, match=r"train2\.de would be left out"):
        prepare_pair(tmp_path, tmp_path / "out")
    with pytest.raises(UserError, match=r"train2\.de would be left out"):
        unitjax.fit(unitjax.load_config("translation", {"data.path": tmp_path}), tmp_path / "run")


def test_turns_does_not_count_a_name_as_speech(tmp_path):
    write_channels(tmp_path, unitA=["call|0 0 1"], unitB=["call|1 0 0"])
    with pytest.raises(UserError, match=r"line 1: 'call\|0' does not look like a unit"):
        describe_turns(tmp_path, "train", [0])


def test_a_vocoder_does_not_speak_an_id(tmp_path):
    (tmp_path / "in").write_text("12\t7 7 3\n")
    with pytest.raises(UserError, match="line 1: a tab"):
        list(read_unit_lines(tmp_path / "in"))
