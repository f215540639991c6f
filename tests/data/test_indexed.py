import shutil
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import FIXTURES, read_json
from unitjax import UserError
from unitjax.data.formats.indexed import open_indexed, write_indexed

FORMATS = FIXTURES / "formats"
EXPECTED = read_json(FORMATS / "expected.json")


def lines_of(file):
    return [line.tolist() for line in np.split(file.ids(slice(None)), np.cumsum(file.sizes))[:-1]]


@pytest.mark.parametrize("name", ["mmap_uint16", "mmap_int32", "mmap_uint32", "mmap_int64", "legacy"])
def test_every_format_gives_the_same_lines(name):
    assert lines_of(open_indexed(FORMATS / name)) == EXPECTED["ids"]


@pytest.mark.parametrize("name", ["wide_uint16", "wide_int32"])
def test_large_ids_keep_their_value(name):
    assert lines_of(open_indexed(FORMATS / name)) == EXPECTED[name]


@given(st.lists(st.lists(st.integers(0, 70_000), max_size=5), max_size=6))
def test_what_is_written_reads_back_also_when_empty_or_wide(tmp_path_factory, lines):
    prefix = tmp_path_factory.mktemp("indexed") / "train"
    pieces = [np.array(line, int) for line in lines]
    vocabulary = max((max(line) for line in lines if line), default=0) + 1
    write_indexed(prefix, pieces, np.array([len(line) for line in lines], int), vocabulary)
    assert lines_of(open_indexed(prefix)) == lines


def test_an_id_that_does_not_fit_is_refused_and_nothing_is_left(tmp_path):
    with pytest.raises(UserError, match="outside the dictionary"):
        write_indexed(tmp_path / "train", [np.array([70_000])], np.array([1]), vocabulary=100)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".bin", lambda data: data[:-2], "cut short"),
        (".bin", lambda data: data + b"00", "not a pair"),
        (".idx", lambda data: data[:-3], "cut short"),
        (".idx", lambda data: data[:18] + struct.pack("<Q", 2**60) + data[26:], "cut short"),
        (".idx", lambda data: data[:26] + b"\xff" * 4 + data[30:], "damaged"),
        (".idx", lambda data: b"HUFFIDX\0\0" + data[9:], "huffman"),
        (".idx", lambda data: b"version https://git-lfs", "LFS pointer"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, suffix, damage, message):
    for each in (".bin", ".idx"):
        shutil.copy(FORMATS / f"mmap_uint16{each}", tmp_path / f"train{each}")
    path = tmp_path / f"train{suffix}"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=message):
        open_indexed(tmp_path / "train")
