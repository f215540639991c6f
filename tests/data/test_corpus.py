import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import DIALOGUE, FIXTURES, read_json, write_channels
from unitjax import UserError
from unitjax.data.corpus import Corpus, count_symbols, file_channels, open_split, refuse_shard_gap
from unitjax.data.dialogue import DataConfig, new_dictionary
from unitjax.data.formats.dictionary import Dictionary
from unitjax.data.formats.text import cached_text
from unitjax.data.preparation.binaries import prepare

FORMATS = FIXTURES / "formats"
EXPECTED = read_json(FORMATS / "expected.json")


def read_all(folder, dictionary=None):
    """Each channel's whole stream, as text, through the dictionary that training would use."""
    channels = DataConfig().find_channels(folder)
    split = open_split(folder, "train", channels)
    dictionary, origin = (dictionary, "the given one") if dictionary else new_dictionary(folder, channels, [split], {})
    corpus = Corpus(split, dict.fromkeys(channels, dictionary), origin)
    return [dictionary.decode(ids) for ids in corpus.take(np.arange(corpus.sizes.sum())[None])[0]]


def test_text_gives_the_ids_that_fairseq_gives(tmp_path):
    shutil.copy(FORMATS / "corpus.txt", tmp_path / "train.x")
    dictionary = Dictionary.load(FORMATS / "dict.txt")
    assert read_all(tmp_path, dictionary) == [dictionary.decode(np.concatenate(EXPECTED["ids"]))]


@pytest.mark.parametrize("second", ["train1.x", "train.x1"])
def test_numbered_shards_follow_one_another(tmp_path, second):
    for suffix in (".bin", ".idx"):
        shutil.copy(FORMATS / f"sharded/train{suffix}", tmp_path / f"train.x{suffix}")
        shutil.copy(FORMATS / f"sharded/train1{suffix}", tmp_path / f"{second}{suffix}")
    shutil.copy(FORMATS / "dict.txt", tmp_path / "dict.x.txt")
    expected = np.concatenate(EXPECTED["sharded"]["combine_true"])
    assert read_all(tmp_path) == [Dictionary.load(FORMATS / "dict.txt").decode(expected)]


@pytest.mark.parametrize(
    "names",
    [
        ["train2.x", "train3.x"],
        ["train.x2"],
        ["train0.x"],
        ["train01.x"],
        ["train2.x.idx"],
        ["train2.x-None.x.idx"],
        ["train1.x", "train30.x"],
    ],
)
def test_a_shard_after_a_gap_is_never_left_out(tmp_path, names):
    for name in ["train.x", *names]:
        (tmp_path / name).write_text("1 2\n")
    with pytest.raises(UserError, match=r"train\S+ would be left out, since there is no train[12]\.x"):
        read_all(tmp_path)


def test_other_splits_and_channels_are_no_shards(tmp_path):
    for name in ("train.km", "train1.km", "train.km500", "train3.other", "train_2.km", "valid2.km", "train10.km.xz"):
        (tmp_path / name).write_text("1 2\n")
    assert len(open_split(tmp_path, "train", ["km"])["km"]) == 2


def test_a_gap_in_a_language_pair_is_refused(tmp_path):
    for name in ("train.de-en.de.idx", "train2.fr-de.de.idx", "train2.fr"):
        (tmp_path / name).touch()
    refuse_shard_gap(tmp_path, "train", ["de", "en"], 1)
    (tmp_path / "train2.de-en.en.idx").touch()
    with pytest.raises(UserError, match=r"train2\.de-en\.en\.idx would be left out"):
        refuse_shard_gap(tmp_path, "train", ["de", "en"], 1)


def test_channels_are_found_among_side_files_and_shards(tmp_path):
    for name in ("unitB", "unitA", "unitA1", "ids", "unitA.xz", "tsv"):
        (tmp_path / f"train.{name}").touch()
    assert file_channels(tmp_path, "train") == ["unitA", "unitB"]


def test_a_channel_without_a_dictionary_is_not_silently_left_out(tmp_path):
    (write_channels(tmp_path, unitA=["1"], unitB=["1"]) / "dict.unitA.txt").write_text("1 1")
    with pytest.raises(UserError, match="but not for unitB"):
        read_all(tmp_path)


def test_units_keep_their_numbers_through_a_sorted_dictionary(tmp_path):
    write_channels(tmp_path, unitA=["499 499 499 3 3 0", "", "1"], unitB=["2 2 2 2 1 0", "", "3"])
    assert read_all(tmp_path) == ["499 499 499 3 3 0 </s> </s> 1 </s>", "2 2 2 2 1 0 </s> </s> 3 </s>"]


def test_channels_with_different_dictionaries_share_no_id_between_two_units(tmp_path):
    write_channels(tmp_path / "text", unitA=["5 5 6"], unitB=["7 7 5"])
    for channel in ("unitA", "unitB"):
        prepare(tmp_path / "text", tmp_path / "bin", channels=[channel])
    assert read_all(tmp_path / "bin") == ["5 5 6 </s>", "7 7 5 </s>"]


@pytest.mark.parametrize("text", ["\ufeff1 2\r\n\r\n3\r\n", "1\t2 \n \n  3", "1\u00a02\r\r3\r"])
def test_files_as_people_save_them_give_the_same_units(tmp_path, text):
    (tmp_path / "train.unitA").write_bytes(text.encode())
    assert read_all(tmp_path) == ["1 2 </s> </s> 3 </s>"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"units\n1 2 3 4 5 6\n", "line 1: 'units' does not look like a unit"),
        (b"1 2 3\ncall_2|4 5 6\n", r"line 2: 'call_2\|4' does not look like a unit"),
        (b"1,2,3\n1,2,3\n", "line 1: '1,2,3' does not look like a unit"),
        (b"1 2\n\xe9\n", "line 2: not UTF-8"),
        ("1 2\n".encode("utf-16"), "line 1: not UTF-8"),
    ],
)
def test_what_is_not_units_is_refused_with_its_line(tmp_path, content, message):
    (tmp_path / "train.unitA").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_all(tmp_path)


@pytest.mark.parametrize("with_dictionary", [False, True])
@pytest.mark.parametrize(
    "line",
    [
        "call\t26,26,3",
        "26\t26 26 3",
        "26 26 3\t26",
        "call|26 26 3",
        "3|26 26 3",
        "call | 26 26 3",
        "call 26 26 3",
        "call: 26 26 3",
        "[26, 26, 3]",
        "[ 26 26 3 ]",
        "26;26;3",
        "26:2 3:1",
        "26.0 26.0 3.0",
        "26 26 3 -1",
        "26 26 ... 3",
        "26 26\ufeff3",
        '{"unitA": "26 26 3"}',
        "call\tAA AA B",
        "call|AA AA B",
        "call AA,AA,B",
    ],
)
def test_lines_with_more_than_units_are_refused_also_from_the_cache(tmp_path, line, with_dictionary):
    (tmp_path / "train.unitA").write_text(f"\n{line}\n{line}\n", encoding="utf-8")
    if with_dictionary:
        (tmp_path / "dict.unitA.txt").write_text("26 1\n3 1\nAA 1\nB 1\n")
    for _ in range(2):
        with pytest.raises(UserError, match=r"train\.unitA, line 2: .* only units"):
            read_all(tmp_path)


@pytest.mark.parametrize("line", ["AA1 AA1 B sil", "h i | y o u ' d", "7 <sil> 7 3", "p12 p12 p3"])
def test_units_may_have_names(tmp_path, line):
    assert read_all(write_channels(tmp_path, unitA=[line])) == [f"{line} </s>"]


def test_a_dictionary_makes_a_word_among_numbers_a_unit(tmp_path):
    (write_channels(tmp_path, unitA=["sil 7 7"]) / "dict.unitA.txt").write_text("7 1\nsil 1\n")
    assert read_all(tmp_path) == ["sil 7 7 </s>"]


def test_sentences_may_hold_numbers_commas_and_tabs(tmp_path):
    (tmp_path / "train.en").write_text("yes\t1 , 2 or 3,5 a|b\n")
    assert count_symbols([cached_text(tmp_path / "train.en")])["3,5"] == 1


def test_joined_files_with_byte_order_marks_give_their_units(tmp_path):
    (tmp_path / "train.unitA").write_text("\ufeff1 2\n\ufeff1 3\n", encoding="utf-8")
    assert read_all(tmp_path) == ["1 2 </s> 1 3 </s>"]


def test_a_damaged_cache_entry_is_rebuilt(tmp_path):
    cached_text(write_channels(tmp_path, unitA=["1 2"]) / "train.unitA").file.prefix.with_suffix(".bin").unlink()
    assert read_all(tmp_path) == ["1 2 </s>"]


@pytest.mark.parametrize(("second", "message"), [(["1", "2"], "line 2"), (["1", "2 2", ""], "Line 3")])
def test_misaligned_channels_are_refused_with_both_files_and_the_line(tmp_path, second, message):
    write_channels(tmp_path, unitA=["1", "2 2"], unitB=second)
    with pytest.raises(UserError, match=rf"{message}.*train\.unitA.*train\.unitB"):
        read_all(tmp_path)


def test_a_dictionary_that_misses_most_tokens_is_refused_with_examples(tmp_path):
    write_channels(tmp_path, unitA=["1 8 8 9"])
    (tmp_path / "dict.unitA.txt").write_text("1 1\n")
    with pytest.raises(UserError, match=r"75% .*train\.unitA.*dict\.unitA\.txt, such as '8', '9'"):
        read_all(tmp_path)


def test_binaries_with_too_short_a_dictionary_are_refused(tmp_path):
    shutil.copytree(DIALOGUE / "bin", tmp_path, dirs_exist_ok=True)
    (tmp_path / "dict.unitB.txt").write_text("0 1\n")
    with pytest.raises(UserError, match=r"train\.unitB\.idx .* binarised with another"):
        read_all(tmp_path)


@pytest.mark.parametrize(("form", "message"), [("fasta", "fasta"), ("huffman", "huffman"), ("lazy", "not in the lazy")])
def test_a_format_that_cannot_be_read_is_refused_by_name(form, message):
    with pytest.raises(UserError, match=message):
        open_split(DIALOGUE / "bin", "train", ["unitA"], form)


def test_the_cache_is_reused_until_the_file_changes_and_stays_out_of_the_data_folder(tmp_path):
    path = write_channels(tmp_path, unitA=["1 2"]) / "train.unitA"
    with ThreadPoolExecutor(4) as pool:
        (prefix,) = {shard.file.prefix for shard in pool.map(cached_text, [path] * 4)}
    written = prefix.with_suffix(".bin").stat().st_mtime_ns
    assert read_all(tmp_path) == ["1 2 </s>"]
    assert prefix.with_suffix(".bin").stat().st_mtime_ns == written

    before = path.stat()
    path.write_text("3 4\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read_all(tmp_path) == ["3 4 </s>"]
    assert list(tmp_path.iterdir()) == [path]


def test_preprocess_with_a_given_dictionary_writes_the_bytes_that_fairseq_writes(tmp_path):
    prepare(DIALOGUE / "text", tmp_path, srcdict=DIALOGUE / "bin/dict.unitA.txt")
    assert {path.name: path.read_bytes() for path in tmp_path.glob("[!.]*")} == {
        path.name: path.read_bytes() for path in (DIALOGUE / "bin").iterdir()
    }


def test_preprocess_makes_fairseqs_dictionary_and_binaries_from_awkward_text(tmp_path):
    shutil.copy(FORMATS / "corpus.txt", tmp_path / "train.x")
    prepare(tmp_path, tmp_path / "out", threshold=2)
    for ours, theirs in {
        "dict.x.txt": "dict.txt",
        "train.x.bin": "mmap_uint16.bin",
        "train.x.idx": "mmap_uint16.idx",
    }.items():
        assert (tmp_path / "out" / ours).read_bytes() == (FORMATS / theirs).read_bytes()


def test_preprocess_never_replaces_another_dictionary(tmp_path):
    shutil.copytree(DIALOGUE / "bin", tmp_path / "out")
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    with pytest.raises(UserError, match="another dictionary"):
        prepare(write_channels(tmp_path / "text", unitA=["1 2"], unitB=["2 1"]), tmp_path / "out")
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before
