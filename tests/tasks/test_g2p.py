import json

import numpy as np
import pytest

import unitjax
from tests.support import FIXTURES, read_json
from unitjax import UserError
from unitjax.analysis import scoring
from unitjax.backend.plain import Backend
from unitjax.data.formats.lexicon import read_entries
from unitjax.data.g2p import CtcExamples, DataConfig, Graphemes, Phonemes, find_alphabets
from unitjax.tasks.g2p.task import GraphemeToPhoneme

FOLDER = FIXTURES / "g2p"
EXPECTED = read_json(FOLDER / "expected.json")
TOKENIZERS = {
    "char": {"grapheme_vocab": "graphemes.txt"},
    "char_no_unk": {"grapheme_vocab": "graphemes.txt", "unk_token": None},
    "byt5": {"grapheme_tokenizer": "byt5"},
}


def alphabets_for(case):
    settings = {name: value for name, value in case["settings"].items() if name != "with_labels"}
    split = case["manifest"].replace("_unlabelled", "")
    data = DataConfig(
        path=FOLDER,
        train_subset=split,
        phoneme_vocab="phonemes.txt",
        **settings,
        **TOKENIZERS[case["grapheme_tokenizer"]],
    )
    alphabets = find_alphabets(data)
    return data, Graphemes(data, alphabets["graphemes"]), Phonemes(alphabets)


@pytest.mark.parametrize("case", [case for case in EXPECTED["cases"] if case["settings"]["with_labels"]])
def test_rows_are_kept_and_collated_as_in_nemo_but_none_is_unalignable(case):
    data, graphemes, phonemes = alphabets_for(case)
    examples = CtcExamples.of(data.entries(data.train_subset), graphemes, phonemes, 1, data.max_source_len)
    kept = [line for line in case["kept_lines"] if line not in case["kept_but_unalignable"]]
    empty = np.flatnonzero(examples.spellings.sizes <= graphemes.closing)  # nothing can be learned from these
    assert np.flatnonzero(examples.selection.kept).tolist() == [line for line in kept if line not in empty]
    assert phonemes.labels == EXPECTED["labels"]
    assert sum(examples.selection.dropped.values()) == (~examples.selection.kept).sum()
    for batch in case["batches"]:
        rows = np.array(case["kept_lines"])[batch["indices"]]
        assert examples.spellings.take(rows, len(batch["input_ids"][0]), fill=0).tolist() == batch["input_ids"]
        assert (examples.spellings.lengths(rows) - graphemes.closing).tolist() == batch["input_len"]
        assert (
            examples.pronunciations.take(rows, len(batch["targets"][0]), fill=phonemes.blank).tolist()
            == batch["targets"]
        )


@pytest.mark.parametrize("case", [case for case in EXPECTED["cases"] if not case["settings"]["with_labels"]])
def test_unlabelled_rows_get_nemos_ids_and_long_ones_are_split_between_words(case):
    data, graphemes, _ = alphabets_for(case)
    texts = [
        json.loads(x)["text_graphemes"] for x in (FOLDER / case["manifest"]).read_text(encoding="utf-8").splitlines()
    ]
    for batch in case["batches"]:
        for index, theirs, length in zip(batch["indices"], batch["input_ids"], batch["input_len"], strict=True):
            assert graphemes.encode(texts[index])[:length].tolist() == theirs[:length]
    pieces = list(graphemes.pieces("abc de " * 9, "here", single_words=False))
    assert max(map(len, pieces)) <= data.max_source_len
    assert sum(len(piece) - graphemes.closing + 1 for piece in pieces) == len("abc de " * 9)
    with pytest.raises(UserError, match="here: the word"):
        list(graphemes.pieces("a" * 600, "here", single_words=False))


def test_symbols_map_as_in_nemo():
    phonemes = Phonemes({"phoneme_tokenizer": "symbols", "phonemes": EXPECTED["labels"]})
    for case in (case for case in EXPECTED["map"] if "ids" in case):
        assert phonemes.encode(case["text"]).tolist() == case["ids"]


@pytest.mark.parametrize(
    "text",
    [
        ";;; comment\r\nREAD  R IY D\r\n\r\nREAD(1)  R EH D\r\n",
        "\ufeffREAD R IY D # verb\nREAD(2) R EH D",
        '"word"\t"phones"\n"READ"\t"R IY D"\n"READ"\t"R EH D"',
        "word\tphones\nREAD\tR IY D\nREAD\t0.5\tR  EH D \n",
        '\n{"text_graphemes": "READ", "text": "R IY D"}\n\n{"text_graphemes": "READ", "text": "R EH D"}',
    ],
)
def test_every_form_of_lexicon_gives_the_same_entries(tmp_path, text):
    (tmp_path / "lexicon").write_bytes(text.encode())
    assert [entry[1:] for entry in read_entries(tmp_path / "lexicon")] == [("READ", "R IY D"), ("READ", "R EH D")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a A\nb,B\n", "line 2: expected a word"),
        ("My lexicon\n" + "ab A B\n" * 2, "line 1: .* title"),
        ("Table 1\n" + "ab A B\n" * 200, "line 1: .* title"),
        ('{"a": "b"}', "line 1"),
        ('// exported\n{"text_graphemes": "a", "text": "A"}', "line 2: expected a word"),
        ("cat,K AE T\ndog,D AO G", "not a comma"),
        ("K AE T\tcat\nD AO G\tdog", "phones seem to come first"),
        ("cat\tK AE T\t1532", "Remove that column"),
    ],
    ids=range(8),
)
def test_a_bad_lexicon_is_named_by_line(tmp_path, text, message):
    (tmp_path / "lexicon").write_text(text)
    with pytest.raises(UserError, match=message):
        read_entries(tmp_path / "lexicon")


def test_error_rates_take_each_words_closest_reference():
    assert scoring.error_rates(["abc", "xy", ""], [["abd", "abc"], ["xyz", "q"], ["ab"]]) == pytest.approx(
        (300 / 8, 200 / 3)
    )


@pytest.mark.parametrize(("vocab", "message"), [("grapheme_vocab", "'a', 'b'"), ("phoneme_vocab", "'A', 'B'")])
def test_an_alphabet_of_other_symbols_is_refused_by_name(tmp_path, vocab, message):
    (tmp_path / "train.txt").write_text("ab A B\nba B A\n")
    (tmp_path / "other").write_text('"x"\n')
    with pytest.raises(UserError, match=f"other lacks {message}"):
        unitjax.fit(unitjax.load_config("g2p", {"data.path": tmp_path, f"data.{vocab}": "other"}), tmp_path / "run")


def test_one_file_is_not_its_own_validation_split(tmp_path):
    (tmp_path / "all.txt").write_text("ab A B\n")
    config = unitjax.load_config("g2p", {"data.path": tmp_path / "all.txt", "data.valid_subset": "dev"})
    with pytest.raises(UserError, match="no dev split"):
        unitjax.fit(config, tmp_path / "run")


def test_a_spelling_is_the_same_with_spaces_around_it_or_its_accents_apart():
    graphemes = Graphemes(DataConfig(), "?f\u00e9")
    assert graphemes.encode(" Fe\u0301 ").tolist() == graphemes.encode("f\u00e9").tolist() == [1, 2]
    assert Graphemes(DataConfig(), "?fe\u0301").encode("f\u00e9").tolist() == [1, 2, 3]


HAN, HAN_AS_JAMO = "\ud55c", "\u1112\u1161\u11ab"  # from the Unicode standard's arithmetic for Hangul


def task_for(folder, spelling, forget=(), **settings):
    (folder / "train.txt").write_text(f"{spelling}\th a n\n", encoding="utf-8")
    config = unitjax.load_config("g2p", {"data": {"path": folder, "unk_token": None, **settings}})
    assets = {name: value for name, value in find_alphabets(config.data).items() if name not in forget}
    return GraphemeToPhoneme(config, assets, Backend())


@pytest.mark.parametrize("spelling", [HAN, HAN_AS_JAMO])
def test_korean_is_learned_as_jamo_however_it_is_stored(tmp_path, spelling):
    task = task_for(tmp_path, spelling)
    assert task.assets["graphemes"] == list(HAN_AS_JAMO)
    assert task.graphemes.encode(HAN).tolist() == task.graphemes.encode(HAN_AS_JAMO).tolist() == [0, 1, 2]
    as_bytes = task_for(tmp_path, spelling, grapheme_tokenizer="byt5", unk_token=DataConfig.unk_token).graphemes
    assert as_bytes.letters(HAN) == HAN_AS_JAMO


@pytest.mark.parametrize("alphabet", [HAN, HAN_AS_JAMO])
def test_a_given_alphabet_decides_the_form(tmp_path, alphabet):
    (tmp_path / "letters").write_text("".join(f'"{letter}"\n' for letter in alphabet), encoding="utf-8")
    graphemes = task_for(tmp_path, HAN, grapheme_vocab="letters").graphemes
    assert graphemes.letters(HAN) == graphemes.letters(HAN_AS_JAMO) == alphabet


@pytest.mark.parametrize("settings", [{}, {"grapheme_tokenizer": "byt5", "unk_token": DataConfig.unk_token}])
def test_a_checkpoint_that_records_no_form_reads_composed_text(tmp_path, settings):
    graphemes = task_for(tmp_path, "cafe", forget=["normal_form"], **settings).graphemes
    assert graphemes.letters(f"cafe\u0301{HAN_AS_JAMO}") == f"caf\u00e9{HAN}"


@pytest.mark.parametrize(("kind", "labels"), [("symbols", ["\u00e3"]), ("symbols", ["a\u0303"]), ("char", "a\u0303")])
def test_a_phoneme_is_the_same_with_its_accent_apart(kind, labels):
    phonemes = Phonemes({"phoneme_tokenizer": kind, "phonemes": labels})
    assert phonemes.encode("\u00e3").tolist() == phonemes.encode("a\u0303").tolist() == list(range(len(labels)))
