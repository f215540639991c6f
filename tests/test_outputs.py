"""What a command may replace, and that its outputs appear whole or not at all."""

import shutil
from pathlib import Path

import pytest

from tests.support import FIXTURES
from unitjax import UserError
from unitjax.core.outputs import LEDGER, writing_folder, writing_lines


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.name != LEDGER}


def write(folder, files, command="test", **options):
    with writing_folder(folder, command, **options) as staged:
        for name, text in files.items():
            (staged / name).write_text(text)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").write_text("input")
    return tmp_path / "in"


def test_a_file_is_replaced_unless_it_was_read_under_any_name(tmp_path, source):
    (tmp_path / "out").write_text("old")
    (tmp_path / "link").symlink_to("out")
    with pytest.raises(UserError, match="would replace an input"), writing_lines(tmp_path / "out", source) as lines:
        lines([(tmp_path / "link").read_text() + "er"])
    assert contents(tmp_path) == {"in": "input", "out": "old", "link": "old"}
    with writing_lines(tmp_path / "out", source) as lines:
        lines(["new"])
    assert contents(tmp_path) == {"in": "input", "out": "new\n", "link": "new\n"}


@pytest.mark.parametrize("name", ["metrics.jsonl", "checkpoints/4/params/_METADATA", "checkpoints/5", "tensorboard/x"])
def test_the_files_of_a_run_are_no_outputs_but_its_folder_takes_others(tmp_path, source, name):
    run = shutil.copytree(FIXTURES / "format1", tmp_path / "run")
    with pytest.raises(UserError, match="Write somewhere else"), writing_lines(run / name, source):
        pytest.fail("The work began.")
    for _ in range(2):
        with writing_lines(run / "results", source) as lines:
            lines(["new"])


def test_a_folder_holds_the_latest_outputs_and_everyone_elses_files(tmp_path):
    write(tmp_path, {"a": "1", "b": "1", "edited": "1"})
    write(tmp_path, {"other": "1"}, command="another")
    (tmp_path / "mine").write_text("mine")
    (tmp_path / "edited").write_text("2")
    write(tmp_path, {"a": "2", "c": "2", "mine": "mine"})
    assert contents(tmp_path) == {"a": "2", "c": "2", "edited": "2", "mine": "mine", "other": "1"}
    write(tmp_path, {"d": "3"}, keep_earlier=True)
    assert contents(tmp_path).keys() == {"a", "c", "d", "edited", "mine", "other"}
    write(tmp_path, {"edited": "4"}, own=["edited"])
    assert contents(tmp_path) == {"edited": "4", "mine": "mine", "other": "1"}


@pytest.mark.parametrize("name", ["mine", "edited"])
def test_a_file_that_the_command_did_not_write_stops_the_whole_folder(tmp_path, name):
    write(tmp_path, {"a": "1", "edited": "1"})
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(UserError, match=f"{name} is in the way"):
        write(tmp_path, {"a": "2", name: "2"})
    with pytest.raises(UserError, match=f"{name} is in the way"), writing_folder(tmp_path, "test", expected=[name]):
        pytest.fail("The work began.")
    assert contents(tmp_path) == before


def test_an_earlier_output_that_is_now_an_input_is_not_deleted(tmp_path):
    write(tmp_path, {"a": "1"})
    with pytest.raises(UserError, match="would replace an input"), writing_folder(tmp_path, "test") as staged:
        (staged / "b").write_text((tmp_path / "a").read_text())
    assert contents(tmp_path) == {"a": "1"}


def test_a_failure_leaves_no_new_folder(tmp_path):
    with pytest.raises(KeyboardInterrupt), writing_folder(tmp_path / "a/b", "test") as staged:
        (staged / "a").write_text("1")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("failing", range(6))
def test_a_failure_while_the_files_move_puts_the_old_ones_back(tmp_path, monkeypatch, failing):
    write(tmp_path, {"a": "1", "b": "1"})
    moves, replace = iter(range(100)), Path.replace

    def move(start, end):
        if next(moves) == failing:
            raise OSError
        return replace(start, end)

    monkeypatch.setattr(Path, "replace", move)
    with pytest.raises(OSError):
        write(tmp_path, {"a": "2", "c": "2"})
    assert contents(tmp_path) == {"a": "1", "b": "1"}
    write(tmp_path, {"a": "2", "c": "2"})
    assert contents(tmp_path) == {"a": "2", "c": "2"}
