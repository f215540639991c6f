from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import FIXTURES, read_json
from unitjax import UserError
from unitjax.data.formats.dictionary import UNK, Dictionary

FORMATS = FIXTURES / "formats"
EXPECTED = read_json(FORMATS / "dictionaries.json")


@pytest.mark.parametrize("name", EXPECTED["loaded"])
def test_loads_with_the_ids_that_fairseq_gives(name):
    expected, dictionary = EXPECTED["loaded"][name], Dictionary.load(FORMATS / name)
    assert dictionary.symbols == expected["symbols"]
    assert dictionary.ids == expected["index"]
    assert [count for _, count in dictionary.rows] == expected["counts"][4:]
    for case in expected["encode"]:
        assert dictionary.encode(case["text"].split()).tolist() == case["ids"][:-1]


@pytest.mark.parametrize("name", EXPECTED["loaded"])
def test_saves_the_file_that_it_read_with_its_overwrite_flags(name):
    assert Dictionary.load(FORMATS / name).text() == (FORMATS / name).read_text(encoding="utf-8")


@pytest.mark.parametrize("name", EXPECTED["rejected"])
def test_a_bad_row_is_refused_with_its_file_and_line(name):
    with pytest.raises(UserError, match=rf"{name}, line \d"):
        Dictionary.load(FORMATS / name)


@pytest.mark.parametrize("case", EXPECTED["built_from_corpus"])
def test_builds_the_dictionary_that_fairseq_builds(case):
    counts = Counter((FORMATS / "corpus.txt").read_text(encoding="utf-8").split())
    settings = {name: value for name, value in case["settings"].items() if value > 0}
    dictionary = Dictionary.from_counts(counts, **settings)
    assert dictionary.symbols == case["symbols"]
    assert [count for _, count in dictionary.rows] == case["counts"][4:]


@pytest.mark.parametrize("text", ["\ufeff7 3\r\n0 2\r\n", "7\t3\n\n0\t2", " 7  3 \n0 2\n\n\n", "7 3\r0 2\r"])
def test_files_as_people_save_them_give_the_same_ids(tmp_path, text):
    (tmp_path / "dict.txt").write_bytes(text.encode())
    assert Dictionary.load(tmp_path / "dict.txt").rows == [("7", 3), ("0", 2)]


def test_an_empty_dictionary_is_refused(tmp_path):
    (tmp_path / "dict.txt").write_text("\n")
    with pytest.raises(UserError, match=r"dict\.txt: the dictionary is empty"):
        Dictionary.load(tmp_path / "dict.txt")


@given(*[st.lists(st.integers(0, 12).map(str), min_size=1, unique=True)] * 2)
def test_ids_are_matched_by_symbol_and_a_union_loses_none(first, second):
    ours, theirs = (Dictionary((symbol, 1) for symbol in symbols) for symbols in (first, second))
    union = Dictionary.union([ours, theirs])
    assert union.decode(ours.ids_in(union)[ours.encode(first)]).split() == first
    assert union.decode(theirs.ids_in(union)[theirs.encode(second)]).split() == second
    np.testing.assert_array_equal(ours.ids_in(theirs)[4:] == UNK, [symbol not in second for symbol in first])


def test_a_symbol_that_starts_with_a_byte_order_mark_keeps_its_own_row(tmp_path):
    (tmp_path / "dict.txt").write_text("\ufeffthe 9\n\ufeffthe 1\n\ufeff 1\n", encoding="utf-8")
    assert Dictionary.load(tmp_path / "dict.txt").rows == [("the", 9), ("\ufeffthe", 1), ("\ufeff", 1)]
