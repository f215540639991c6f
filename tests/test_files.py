import pytest
from hypothesis import given
from hypothesis import strategies as st

from unitjax import UserError
from unitjax.core import files
from unitjax.core.files import read_lines

# Python's splitlines would break at all of these but the first four.
LINES = st.lists(st.text("a é\t\v\f\x1c\x85\u2028", max_size=5), max_size=5)


@given(LINES, st.sampled_from(["\n", "\r\n", "\r", "\r\r\n"]), st.sampled_from(["", "\ufeff"]), st.booleans())
def test_any_one_kind_of_ending_gives_the_lines_that_were_written(tmp_path_factory, lines, ending, mark, ended):
    path, lines = tmp_path_factory.getbasetemp() / "lines", [*lines, "last"]
    path.write_bytes((ending.join(mark + line for line in lines) + ending * ended).encode())
    assert [line.removesuffix("\n") for line in read_lines(path)] == lines


def test_a_file_with_carriage_returns_may_be_longer_than_a_line_may_be(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE_CHARACTERS", 8)
    (tmp_path / "in").write_bytes(b"abcd\r" * 7)
    assert list(read_lines(tmp_path / "in")) == ["abcd\n"] * 7


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\rb\nc\n", r"line 1: there is a carriage return .* after 'a'"),
        (b"a\r\nb\rc\r\n", "line 2: there is a carriage return"),
        (b"a\nb\rc", "line 2: there is a carriage return"),
        (b"a\nb\0\0\n", "line 2: there is a NUL"),
        ("a\n".encode("utf-16-le"), "line 1: .* UTF-16"),
        ("a\n".encode("utf-16"), "line 1: not UTF-8"),
    ],
)
def test_a_line_that_cannot_be_read_is_named_with_the_cause(tmp_path, content, message):
    (tmp_path / "in").write_bytes(content)
    with pytest.raises(UserError, match=message):
        list(read_lines(tmp_path / "in"))
