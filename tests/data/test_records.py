import dataclasses
import json

import numpy as np
import pytest

from unitjax import UserError
from unitjax.data.formats.dictionary import Dictionary
from unitjax.data.formats.json_lines import read_records
from unitjax.data.formats.units import Units
from unitjax.data.records import FREE, RecordTokenizer, unit_channels, units_of, with_folder_units

CODEC = RecordTokenizer(dict.fromkeys(["unitA", "unitB"], Dictionary([("499", 3), ("0", 2), ("madeupword0000", 0)])))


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


def test_identity_survives_json_and_leaves_the_centroids_behind():
    units = Units(frame_rate=25, silent_units=(0, 3)).joined(Units.of_centroids(np.eye(400), ""), "", "")
    line = json.dumps({"unitA": "0"} | units.record_entry())
    assert len(line) < 200 and units_of(json.loads(line)) == dataclasses.replace(units, centroids=None)
    assert Units().record_entry() == {}


@pytest.mark.parametrize("about", ["25 Hz", [25], {"frame_rate": 0}, {"rate": 25}, {1: 2}])
def test_a_damaged_identity_is_refused_with_its_place(about):
    with pytest.raises(UserError, match="line 3, about_units: "):
        units_of({"about_units": about}, "line 3")


def test_a_units_file_completes_a_records_identity_and_never_overrules_it(tmp_path):
    Units(frame_rate=50, silent_units=(7,)).write(tmp_path)
    own = [Units(), Units(silent_units=(0,)), Units(frame_rate=25)]
    found = with_folder_units([("", units.record_entry()) for units in own], tmp_path / "out.jsonl")
    assert [(units_of(x).frame_rate, units_of(x).silent_units) for _, x in found] == [
        (50, (7,)),
        (50, (0,)),
        (25, None),
    ]


@pytest.mark.parametrize(
    ("record", "speakers"),
    [
        ({"audio": "a.wav", "hubert": "1 2", "spk": 3, "duration": 0.04}, ["hubert"]),
        ({"code": [1, 2], "spk": "3", "duration": "1 1", "gain": 2, "meta": {"a": 1}, "note": None}, ["code"]),
        ({"unitB": "1", "unitA": "1", "pitchA": "1", "about_units": {"frame_rate": 25}}, ["unitA", "unitB"]),
        ({"A": "1", "B": "1", "unitP": "1", "about_units": {"side_channels": ["unitP"]}}, ["A", "B"]),
    ],
)
def test_labels_and_side_channels_are_no_speakers(record, speakers):
    assert unit_channels(record, "here") == speakers
