import dataclasses
import functools
import itertools
import shutil
from collections import Counter

import numpy as np
import pytest

import unitjax
from tests.support import FIXTURES, read_json, read_jsonl, run
from tests.tasks.sequence_support import assert_same_hypotheses, batch_of, close, forward
from unitjax import UserError
from unitjax.models.losses import cross_entropy

PAIRS = FIXTURES / "pairs"
SOURCES, TARGETS = ((PAIRS / f"raw/test.{language}").read_text().splitlines() for language in ("de", "en"))


@functools.cache
def model(norm="postnorm", precision="float32"):
    return unitjax.load(PAIRS / f"transformer_{norm}.pt", PAIRS / "bin", precision=precision)


@pytest.mark.parametrize("norm", ["postnorm", "prenorm"])
def test_states_logits_and_losses_are_fairseqs(norm):
    expected = np.load(PAIRS / f"transformer_{norm}.npz")
    batch = batch_of(model(norm), PAIRS / "bin", "test", expected["id"])
    encoded, logits, _ = forward(model(norm), batch)
    for row, length in enumerate(expected["net_input.src_lengths"]):
        close(encoded.output[row, 0, :length], expected["encoder_out"][row, -length:])
    real = expected["target"] != 1
    close(logits[:, 0][real], expected["logits"][real])
    for case in read_json(PAIRS / f"transformer_{norm}.json")["losses"]:
        sums = [x[real].sum() for x in cross_entropy(logits[:, 0], batch["target"][:, 0], case["label_smoothing"])]
        close(sums, [case["loss"], case["nll_loss"], case["n_correct"]])


@pytest.mark.parametrize(
    ("norm", "cases"), [("postnorm", [0, 1, 2, 3, 4, 5, 6, 7, 9]), ("prenorm", [0, 2, 4, 5, 6, 9])]
)
def test_a_batch_gives_the_hypotheses_that_fairseq_gives_each_sentence_alone(norm, cases):
    for case in np.array(read_json(PAIRS / f"transformer_{norm}.json")["beam"])[list(cases)]:
        settings = case["settings"]
        prefixes = [line.split()[0] for line in TARGETS] if settings.pop("prefix_size", 0) else None
        found = model(norm).beam_search(SOURCES, prefixes=prefixes, **settings)
        assert_same_hypotheses(model(norm), found, case["hypotheses"])


def test_no_bigram_is_repeated_and_outputs_without_any_stay():
    """The recorded case repeats bigrams: fairseq's blocker compares against its buffer's padding."""

    def repeats(text):
        return max(Counter(itertools.pairwise(text.split())).values(), default=1) > 1

    free, blocked = (model().beam_search(SOURCES, 4, no_repeat_ngram_size=size) for size in (0, 2))
    assert any(repeats(best.text) for best, *_ in free) and not any(repeats(x.text) for row in blocked for x in row)
    assert all(a[0].text == b[0].text for a, b in zip(free, blocked, strict=True) if not repeats(a[0].text))


def test_outputs_longer_than_the_first_attempt_allows_come_back_whole():
    short, long = (model().generate(SOURCES[:2], beam=4, min_len=n, max_len_a=0, max_len_b=n) for n in (20, 50))
    assert [len(text.split()) for text in short + long] == [20, 20, 50, 50]
    matched = model().generate([*SOURCES[:7], ""], beam=4, match_source_len=True)
    assert [len(text.split()) for text in matched] == [len(text.split()) for text in [*SOURCES[:7], ""]]


def test_samples_follow_the_model_and_repeat_with_the_seed():
    options = {"temperature": 2.0, "max_len_a": 0, "max_len_b": 30}
    (drawn,), (best,) = (
        model().sample(SOURCES[:1], samples=1600, **options),
        model().beam_search(SOURCES[:1], 4, **options),
    )
    assert Counter(drawn)[best[0].text] / 1600 == pytest.approx(np.exp(sum(best[0].token_scores)), abs=0.04)
    assert model().sample(SOURCES[:1], samples=1600, **options) == [drawn]
    assert model().sample(SOURCES[:1], samples=1600, seed=1, **options) != [drawn]


def test_evaluation_is_the_same_from_text_and_binaries_in_either_order():
    text, binary = (
        model().evaluate(PAIRS / "raw", "test", beam=4),
        model().evaluate(PAIRS / "bin", "test", beam=4, descending=True),
    )
    assert text == pytest.approx(binary) and text["examples"] == 8 and 50 < text["bleu"] < 100
    assert text["loss"] == pytest.approx(
        read_json(PAIRS / "transformer_postnorm.json")["losses"][1]["loss"] / 49, rel=1e-4
    )


def test_an_overlong_example_is_refused_or_counted(tmp_path):
    folder = shutil.copytree(PAIRS / "raw", tmp_path / "raw")
    (folder / "test.de").write_text("\n".join([*SOURCES[:7], "du " * 70]) + "\n")
    with pytest.raises(UserError, match=r"test\.de, line 8: the source is over max_source_positions"):
        model("prenorm").evaluate(folder, "test", beam=4)
    assert model("prenorm").evaluate(folder, "test", beam=4, skip_invalid_size_inputs_valid_test=True)["skipped"] == 1
    with pytest.raises(UserError, match="Sentence 2: the source has 71"):
        model("prenorm").generate(["du", "du " * 70])


@pytest.mark.parametrize("options", [{"top_k": 3}, {"sampling": True, "lenpen": 2}, {"frames": 3}])
def test_options_without_effect_are_refused(options):
    with pytest.raises(UserError, match=list(options)[-1]):
        model().generate(SOURCES, **options)


def test_generate_writes_a_line_for_each_line_of_text_or_of_a_binary(tmp_path):
    (tmp_path / "in").write_bytes("\ufeff".encode() + "\r\n".join(SOURCES).encode())
    flags = [f"--checkpoint={PAIRS / 'transformer_postnorm.pt'}", f"--data={PAIRS / 'bin'}", "--precision=float32"]
    run("generate", *flags, "--beam=4", "--input=in", "--output=out", cwd=tmp_path)
    expected = model().generate(SOURCES, beam=4)
    assert (tmp_path / "out").read_text().splitlines() == expected
    binary = PAIRS / "bin_source_only/test.de-en.de.idx"
    run("generate", *flags, "--beam=4", "--nbest=2", f"--input={binary}", "--output=out", cwd=tmp_path)
    assert [line["text"] for line in read_jsonl(tmp_path / "out") if line["rank"] == 0] == expected


def test_fine_tuning_starts_from_the_parent_and_stops_after_the_epochs(tmp_path):
    parent = model()
    changes = {"data.path": PAIRS / "bin", "data.valid_subset": None, "data.num_batch_buckets": 1}
    changes |= {"data.sample_without_replacement": 2, "train.max_epoch": 3, "train.log_interval": 1}
    changes |= {"train.finetune_from_model": str(PAIRS / "transformer_postnorm.pt"), "optimizer.lr": 1e-4}
    with pytest.raises(UserError, match=r"--config\.model\.decoder_embed_dim=32"):
        unitjax.fit(unitjax.load_config("translation", changes), tmp_path)
    config = unitjax.load_config("translation", changes | {"model": dataclasses.asdict(parent.config.model)})
    assert unitjax.fit(config, tmp_path).step == 6 and read_jsonl(tmp_path / "metrics.jsonl")[0]["accuracy"] > 0.8


def test_a_blank_line_stays_blank():
    assert model().generate([" ", SOURCES[0], ""], beam=4) == ["", model().generate(SOURCES, beam=4)[0], ""]


def test_unknown_words_are_reported_and_text_of_another_kind_is_refused(caplog):
    model().generate([f"{SOURCES[0]} Zebra\ufffd"])
    assert "Sentence 1: 1 of" in caplog.text
    with pytest.raises(UserError, match="Tokenise the text"):
        model().generate(["Totally other words."] * 5)


def test_a_fairseq_models_subwords_are_joined_on_request():
    (plain,), (joined,) = model().generate(SOURCES[:1]), model().generate(SOURCES[:1], post_process="sentencepiece")
    assert joined == plain.replace(" ", "") != plain


def test_a_second_test_set_is_not_a_shard_of_the_first(tmp_path):
    for name, language in itertools.product(("test", "test1"), ("de", "en")):
        shutil.copy(PAIRS / f"raw/test.{language}", tmp_path / f"{name}.{language}")
    assert model().evaluate(tmp_path, "test")["examples"] == len(SOURCES)
