import pytest
from hypothesis import given
from hypothesis import strategies as st

from unitjax import UserError
from unitjax.data.formats.lexicon import read_entries

PHONES = st.lists(st.sampled_from(["AH0", "K", "tʃ", "e", "nan"]), min_size=2, max_size=4).map(" ".join)
NUMBERS = st.lists(st.sampled_from(["1", "0", "1.0", "0.52", ".5", "4.1e-05", "1E-7", "0,5", "-2.3"]), max_size=4)


def read(folder, text):
    (folder / "lexicon").write_text(text, encoding="utf-8")
    return [entry[1:] for entry in read_entries(folder / "lexicon")]


@given(
    st.lists(st.tuples(st.sampled_from(["a", "it's", "1984", "new york"]), NUMBERS, PHONES), min_size=1, max_size=5),
    st.sampled_from(["\t", "  ", "    "]),
    st.sampled_from(["\t", " "]),
)
def test_words_and_phones_come_back_whatever_probabilities_stand_between_them(tmp_path_factory, rows, gap, space):
    space = space if gap == "\t" else " "
    text = "".join(f"{word}{gap}{space.join([*numbers, phones])}\n" for word, numbers, phones in rows)
    assert read(tmp_path_factory.getbasetemp(), text) == [(word, phones) for word, _, phones in rows]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a 1 EY\nb 4.1e-05 B IY\nc S IY", [("a", "EY"), ("b", "B IY"), ("c", "S IY")]),
        ("a 1.0\tEY\nb 1\tB IY", [("a", "EY"), ("b", "B IY")]),
        ("route 66\tR UW T\na\tEY", [("route 66", "R UW T"), ("a", "EY")]),
        ("NEW YORK  N UW\nA  EY\nB B IY", [("NEW YORK", "N UW"), ("A", "EY"), ("B", "B IY")]),
        ("either\t/iðɚ/, /ajðɚ/\n,\t/k/,/c/", [("either", "iðɚ"), ("either", "ajðɚ"), (",", "k"), (",", "c")]),
        ("read R IY D, R EH D", [("read", "R IY D"), ("read", "R EH D")]),
        ("oh no, no\tOW N OW, N OW", [("oh no, no", "OW N OW, N OW")]),
        ("oeuf 9 f\nma m a", [("oeuf", "9 f"), ("ma", "m a")]),
        ("ma 1 m a 1\nma 0.5 m a 3", [("ma", "m a 1"), ("ma", "m a 3")]),
        ("a 1 7\nb 12 0 7", [("a", "1 7"), ("b", "12 0 7")]),
        ("a\tEY\nbe\tB\tIY", [("a", "EY"), ("be", "B IY")]),
    ],
    ids=range(11),
)
def test_each_tools_layout_is_read_as_that_tool_reads_it(tmp_path, text, expected):
    assert read(tmp_path, text) == expected


def test_a_first_entry_for_silence_is_no_title(tmp_path):
    assert read(tmp_path, "sil SIL\n" + "ab A B\n" * 200)[0] == ("sil", "SIL")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a EY\nb B IY\nnew york  N UW", "line 3: two spaces follow 'new york'"),
        ("a 1 EY\nb 1", "line 2: expected a word"),
        ("a EY\nb B IY 0.5", "line 2: 0.5 is no phone"),
        ("a\t/e/\nb\t/bi/ letter", "line 2: expected /phones/"),
        ("be\tB, IY\nsee\tS, IY", "line 1: put spaces between phones"),
        ("be\t1\tB IY\tverb", "line 1: after the phones comes 'verb'"),
        ("Word list\na\t/e/\nb\t/bi/", "line 1: expected /phones/"),
        ("/e/\ta\n/bi/\tb", "line 1: the phones seem to come first"),
    ],
    ids=range(8),
)
def test_a_line_that_could_be_misread_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, text)
