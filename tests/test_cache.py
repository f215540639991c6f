"""The cache repairs itself, stays within its limit, and spares what is in use or is not its own."""

import errno
import os
import subprocess
import sys

import pytest

from unitjax import UserError
from unitjax.core.cache import cached_folder, compiled_folder, derived_folder

# Caches 10 kB for each file that it is given, and then runs until its input ends.
USER = """
import pathlib, sys
from unitjax.core.cache import derived_folder
for name in sys.argv[1:]:
    derived_folder(pathlib.Path(name), 1, lambda folder: (folder / name).write_bytes(bytes(10_000)))
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("UNITJAX_CACHE", str(tmp_path / "cache"))
    for name in "abcde":
        (tmp_path / name).write_text(name)
    return tmp_path / "cache"


def start_user(cache, names):
    words = [sys.executable, "-c", USER, *names]
    process = subprocess.Popen(words, cwd=cache.parent, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline()
    return process


def cached(cache):
    return "".join(sorted(path.name for path in cache.glob("text/*/[a-e]")))


def fill(folder):
    (folder / "inner").mkdir()
    (folder / "inner/data").write_text("whole")


@pytest.mark.parametrize("name", ["inner/data", ".complete"])
@pytest.mark.parametrize("content", [None, "", "\0\0\0\0\0"])
def test_a_deleted_or_damaged_file_is_made_again(tmp_path, name, content):
    for make in (lambda how: cached_folder("corpus", how), lambda how: derived_folder(tmp_path / "a", 1, how)):
        path = make(fill) / name
        assert make(pytest.fail) / name == path
        path.unlink()
        if content is not None:
            path.write_text(content)
            os.utime(path, (1, 1))
        assert (make(fill) / "inner/data").read_text() == "whole"


def test_the_least_recently_used_go_first_but_never_one_in_use(cache, monkeypatch):
    monkeypatch.setenv("UNITJAX_CACHE_GB", "4e-5")  # 32 kB for text: three entries
    (cache / "text/mine").mkdir(parents=True)
    (cache / "text/mine/notes").write_bytes(bytes(50_000))
    with start_user(cache, "a") as running:
        start_user(cache, "bcb").communicate()
        start_user(cache, "d").communicate()
        assert cached(cache) == "abd"
        running.kill()
    start_user(cache, "e").communicate()
    assert cached(cache) == "bde" and (cache / "text/mine/notes").exists()


def test_a_changed_source_gets_a_new_entry_and_the_old_one_goes_once_unused(cache):
    with start_user(cache, "a"):
        (cache.parent / "a").write_text("second")
        start_user(cache, "a").communicate()
        assert cached(cache) == "aa"
    (cache.parent / "a").write_text("third")
    start_user(cache, "a").communicate()
    assert cached(cache) == "a"


def test_the_oldest_compiled_programs_go_first(monkeypatch):
    folder = compiled_folder()
    for time, name in enumerate(["notes", "c-cache", "a-cache", "b-cache"]):
        (folder / name).write_bytes(bytes(1000))
        os.utime(folder / name, (time, time))
    monkeypatch.setenv("UNITJAX_CACHE_GB", "1.1e-5")  # 2.2 kB for programs
    assert {path.name for path in compiled_folder().iterdir()} == {"notes", "a-cache", "b-cache"}


def test_a_cache_that_cannot_be_written_names_its_variable(cache, tmp_path, monkeypatch, caplog):
    def full(folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(UserError, match=r"No space left on device\. Set UNITJAX_CACHE"):
        derived_folder(tmp_path / "a", 1, full)
    with pytest.raises(IsADirectoryError):  # the source's fault
        derived_folder(tmp_path, 1, lambda folder: tmp_path.read_text())
    monkeypatch.setenv("UNITJAX_CACHE", str(tmp_path / "a/cache"))
    with pytest.raises(UserError, match="Set UNITJAX_CACHE"):
        cached_folder("corpus", fill)
    assert compiled_folder() is None and "Set UNITJAX_CACHE" in caplog.text


@pytest.mark.parametrize("limit", ["10GB", "-1", "nan"])
def test_a_limit_that_is_no_size_is_refused(monkeypatch, limit):
    monkeypatch.setenv("UNITJAX_CACHE_GB", limit)
    with pytest.raises(UserError, match="UNITJAX_CACHE_GB must be"):
        compiled_folder()
