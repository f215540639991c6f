import pytest

from unitjax import UserError
from unitjax.data.dictionary import Dictionary
from unitjax.data.records import FREE, Codec, read_records

CODEC = Codec(dict.fromkeys(["unitA", "unitB"], Dictionary([("499", 3), ("0", 2), ("madeupword0000", 0)])))


def test_json_and_python_lines_read_alike_however_they_were_saved(tmp_path):
    path = tmp_path / "prompts"
    path.write_bytes("\ufeff{\"a\": \"é\", \"b\": null}\r\n\r\n  {'a': 'é', 'b': None}".encode())
    assert list(read_records(path)) == [(f"{path}, line {number}", {"a": "é", "b": None}) for number in (1, 3)]


@pytest.mark.parametrize(
    "line", ["7 7 7", "[1]", "{'a': {1}}", "{'a': open('x', 'w')}", "[" * 100_000, "-" * 9999 + "1"]
)
def test_a_line_that_is_no_record_is_refused_with_its_number(tmp_path, line):
    (tmp_path / "prompts").write_text("{}\n" + line)
    with pytest.raises(UserError, match="prompts, line 2: expected one record"):
        list(read_records(tmp_path / "prompts"))


def test_only_a_literal_unk_is_free():
    ids = CODEC.encode({"unitA": " 0\t<unk>", "unitB": [499, 0]}, "here", allow_free=True)
    assert ids.tolist() == [[5, FREE], [4, 5]]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"unitA": "0 49", "unitB": "0 0"}, "'49', frame 2 of unitA"),
        ({"unitA": "0", "unitB": "</s>"}, "'</s>', frame 1 of unitB"),
        ({"unitA": "madeupword0000", "unitB": "0"}, "not a unit"),
        ({"unitA": "0 0", "unitB": "0"}, "unitA has 2 units, unitB has 1"),
        ({"unitA": "0", "unitb": "0"}, "no unitB. Its keys are unitA, unitb"),
        ({"unitA": None, "unitB": ""}, "must be a string"),
    ],
)
def test_a_mistaken_prompt_is_refused(record, message):
    with pytest.raises(UserError, match=message):
        CODEC.encode(record, "here", allow_free=True)
