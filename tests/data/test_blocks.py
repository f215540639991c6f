import itertools
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import FIXTURES, read_json, write_channels
from unitjax import UserError
from unitjax.data.batching.blocks import Blocks
from unitjax.data.corpus import Corpus, open_split
from unitjax.data.dialogue import DataConfig, DialogueExamples
from unitjax.data.formats.dictionary import PAD, Dictionary

BLOCKS = FIXTURES / "blocks"
CASES = {case["name"]: case for case in read_json(BLOCKS / "blocks.json")["cases"]}
DIGITS = Dictionary((str(unit), 1) for unit in range(10))


def reference_blocks(settings, folder="text", context=0):
    dictionaries = {channel: Dictionary.load(BLOCKS / folder / f"dict.{channel}.txt") for channel in ("unitA", "unitB")}
    config = DataConfig(
        **{
            name: settings[name]
            for name in ("sample_break_mode", "tokens_per_sample", "add_bos_token", "shorten_method")
        },
        shorten_data_split_list=tuple(filter(None, settings["shorten_data_split_list"].split(","))),
        output_dictionary_size=None if settings["output_dictionary_size"] < 0 else settings["output_dictionary_size"],
    )
    corpus = Corpus(open_split(BLOCKS / folder, "train", list(dictionaries)), dictionaries, "")
    return config.blocks(corpus, "train", settings["seed"], context)


def corpus_of(folder, lines):
    write_channels(folder, unitA=[" ".join(map(str, line)) for line in lines])
    return Corpus(open_split(folder, "train", ["unitA"]), {"unitA": DIGITS}, "")


def unpadded(blocks, channel=0, epoch=0):
    rows = blocks.read(np.arange(len(blocks.lengths)), blocks.lengths.max() + 2, epoch)
    assert all((array[i, :, n:] == PAD).all() for array in rows for i, n in enumerate(blocks.lengths))
    return [[array[i, channel, :n].tolist() for i, n in enumerate(blocks.lengths)] for array in rows]


@pytest.mark.parametrize("folder", ["text", "bin"])
@pytest.mark.parametrize("name", [name for name in CASES if "random_crop" not in name])
def test_blocks_match_fairseq(name, folder):
    case = CASES[name]
    blocks = reference_blocks(case["settings"], folder)
    assert np.stack([blocks.starts, blocks.ends], 1).tolist() == case["slices"]
    assert (blocks.lengths - case["settings"]["add_bos_token"]).tolist() == case["sizes"]
    for index, expected in enumerate(case["channels"].values()):
        assert unpadded(blocks, index) == [expected["source"], expected["target"]]


@pytest.mark.parametrize("case", read_json(BLOCKS / "context_window.json")["cases"])
def test_context_windows_match_fairseq_on_every_pass(case):
    window = case["settings"]["context_window"]
    blocks = reference_blocks(case["settings"], context=window)
    expected = [
        (source[:length], target[:length], start)
        for batch in case["batches"]
        for source, target, length, start in zip(
            batch["net_input"]["src_tokens"],
            batch["target"],
            batch["net_input"]["src_lengths"],
            batch["start_indices"],
            strict=True,
        )
    ]
    assert unpadded(blocks) == unpadded(blocks)
    for source, target, (their_source, their_target, start) in zip(*unpadded(blocks), expected, strict=True):
        # With a BOS, fairseq's window is a frame short.
        missed = len(source) - len(their_source)
        assert missed == (window - start if case["settings"]["add_bos_token"] and start else 0)
        assert (source[missed:], target[missed:]) == (their_source, their_target)


def test_a_run_that_began_in_the_context_is_no_edge(tmp_path):
    blocks = Blocks(corpus_of(tmp_path, [[1, 1, 1, 1, 2, 2, 3]]), 3, context=2)
    batch = DialogueExamples(blocks, False, None).read(np.array([1, 2]), 5, 0)
    assert batch["duration"][:, 0].tolist() == [[0, 0, 0, 2, 0], [0, 0, 1, 1, 0]]
    assert (batch["edge"] == (batch["duration"] > 0)).all()


def test_random_crops_have_fairseqs_sizes_and_stay_aligned():
    case = CASES["eos+random_crop"]
    blocks = reference_blocks(case["settings"])
    assert blocks.lengths.tolist() == case["sizes"]
    assert [row[-1] == 2 for row in unpadded(blocks, 0)[1]] == [row[-1] == 2 for row in unpadded(blocks, 1)[1]]


def test_random_crops_reach_every_offset_over_the_epochs(tmp_path):
    blocks = Blocks(corpus_of(tmp_path, [range(5)]), 4, "eos", shorten="random_crop")
    crops = {DIGITS.decode(np.array(unpadded(blocks, epoch=epoch)[1][0])) for epoch in range(30)}
    assert crops == {"0 1 2 3", "1 2 3 4", "2 3 4 </s>"}


def test_a_line_of_70000_frames_keeps_its_size(tmp_path):
    assert Blocks(corpus_of(tmp_path, [[1] * 70_000]), 8, "eos").lengths.tolist() == [70_001]


def test_offsets_stay_right_past_two_to_the_31_tokens(tmp_path):
    sizes = np.array([2**30, 2**30, 2**30, 3])
    (tmp_path / "dict.unitA.txt").write_text(DIGITS.text())
    header = struct.pack("<9sQBQ", b"MMIDIDX\0\0", 1, 1, len(sizes))
    (tmp_path / "train.unitA.idx").write_bytes(
        header + sizes.astype("<i4").tobytes() + (sizes.cumsum() - sizes).tobytes()
    )
    with (tmp_path / "train.unitA.bin").open("wb") as sparse:
        sparse.seek(3 * 2**30)
        sparse.write(bytes([11, 12, 2]))
    blocks = Blocks(Corpus(open_split(tmp_path, "train", ["unitA"]), {"unitA": DIGITS}, ""), 2**14)
    rows = blocks.read(np.array([len(blocks.lengths) - 1]), 3)
    assert [DIGITS.decode(array[0, 0]) for array in rows] == ["</s> 7 8", "7 8 </s>"]


def test_a_corpus_of_empty_lines_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no units"):
        DataConfig(sample_break_mode="complete_doc").blocks(corpus_of(tmp_path, [[], []]), "train", 1)


runs = st.lists(st.tuples(st.integers(0, 2), st.sampled_from([1, 2, 5, 90])), min_size=1, max_size=5)


@given(st.lists(runs, min_size=1, max_size=3), st.integers(1, 9), st.sampled_from([None, 3, 100]), st.booleans())
def test_a_duration_counts_its_run_to_the_end_across_any_number_of_blocks(tmp_path_factory, lines, size, cap, delayed):
    lines = [[unit for unit, length in line for _ in range(length)] for line in lines]
    stream = [unit for line in lines for unit in [*line, "</s>"]]
    blocks = Blocks(corpus_of(tmp_path_factory.mktemp("runs"), lines), size)
    batch = DialogueExamples(blocks, delayed, cap).read(np.append(np.arange(len(blocks.lengths)), -1), size, 0)

    edges, durations = np.zeros(batch["edge"].size, bool), np.zeros(batch["edge"].size, int)
    for time, unit in enumerate(stream):
        edges[time] = time % size == 0 or unit != stream[time - 1]
        place = time + delayed
        if edges[time] and place // size == time // size and place < len(stream):
            durations[place] = min(len(list(next(itertools.groupby(stream[time:]))[1])), cap or len(stream))
    np.testing.assert_array_equal(batch["edge"].ravel(), edges)
    np.testing.assert_array_equal(batch["duration"].ravel(), durations)
