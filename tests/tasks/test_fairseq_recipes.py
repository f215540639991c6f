"""What fairseq's recipes need around the model: a pretrained encoder, CTC, decoded metrics, raw text and its flags."""

import re

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

import unitjax
from tests.commands import call
from tests.support import FIXTURES, read_jsonl, weights
from unitjax import UserError
from unitjax.analysis.scoring import word_error_rate
from unitjax.core.options import override
from unitjax.data.formats.dictionary import Dictionary
from unitjax.data.formats.lines import Lines
from unitjax.data.formats.speech_config import BpeTokenizer, PreTokenizer
from unitjax.data.formats.tokenizers import Tokenizer, embedded_model
from unitjax.tasks.loading import export, read_checkpoint

SPEECH, PAIRS = FIXTURES / "speech2text", FIXTURES / "pairs"
RECOGNISER = SPEECH / "s2t_transformer.pt"
DECODING = {"beam": 1, "max_len_a": 0, "max_len_b": 4, "wer_char_level": True}


@pytest.fixture(scope="module")
def config():
    data = {"data.path": SPEECH, "data.train_subset": "test", "data.valid_subset": "test", "data.num_batch_buckets": 1}
    train = {"train.max_update": 4, "train.save_interval_updates": 2, "train.keep_interval_updates": 2}
    train |= {"train.precision": "float32", "train.load_pretrained_encoder_from": RECOGNISER}
    others = {
        "optimizer.warmup_updates": 0,
        "optimizer.lr": 0.01,
        "optimizer.weight_decay": 0.1,
        "model.decoder_layers": 1,
    }
    return override(unitjax.load(RECOGNISER).config, data | train | others)


@pytest.fixture(scope="module")
def trained(config, tmp_path_factory):
    changes = {"train.encoder_freezing_updates": 2, "loss.ctc_weight": 0.3, "train.best_checkpoint_metric": "wer"}
    changes["train.evaluate_options"] = [f"{name}={value}" for name, value in DECODING.items()]
    return unitjax.fit(override(config, changes), tmp_path_factory.mktemp("recipe"))


@pytest.mark.slow
def test_a_pretrained_encoder_stays_as_it_is_until_it_thaws(trained):
    parent, frozen, thawed = (
        read_checkpoint(RECOGNISER).params,
        *(weights(trained.workdir / f"checkpoints/{x}") for x in "24"),
    )
    for name in (name for name in parent if name.startswith("encoder.")):
        np.testing.assert_array_equal(frozen[name], parent[name])
        assert (thawed[name] != parent[name]).any()
    assert np.abs(frozen["decoder.embedding"] - parent["decoder.embedding"]).mean() > 0.05


def test_an_encoder_that_differs_where_the_weights_do_not_show_it_is_refused(config, tmp_path):
    with pytest.raises(UserError, match=r"add: --config\.model\.encoder_attention_heads="):
        unitjax.fit(override(config, {"model.encoder_attention_heads": 1}), tmp_path)


@pytest.mark.slow
def test_decoding_that_cannot_work_loses_no_training(config, tmp_path):
    changes = {"train.best_checkpoint_metric": "wer", "train.evaluate_options": ["tokenizer=moses"]}
    with pytest.raises(UserError, match="only to translation"):
        unitjax.fit(override(config, changes), tmp_path)
    assert not (tmp_path / "metrics.jsonl").exists()
    with pytest.raises(UserError, match="match_source_len"):  # which only the search finds out
        unitjax.fit(override(config, changes | {"train.evaluate_options": ["match_source_len=true"]}), tmp_path)
    assert (tmp_path / "checkpoints/2").exists()


@pytest.mark.slow
def test_validation_decodes_with_the_weights_of_each_step(trained):
    logged = {x["step"]: x["valid_wer"] for x in read_jsonl(trained.workdir / "metrics.jsonl") if "valid_wer" in x}
    for step, wer in logged.items():
        model = unitjax.load(trained.workdir / f"checkpoints/{step}", precision="float32")
        assert model.evaluate(split="test", **DECODING)["wer"] == wer
    assert trained.best.name == str(min(reversed(logged), key=logged.get))


@pytest.mark.slow
def test_the_ctc_head_goes_to_fairseq_and_back_and_can_be_dropped(trained, config, tmp_path):
    export(trained.workdir / "latest", tmp_path / "ctc.pt")
    scores = unitjax.load(tmp_path / "ctc.pt", precision="float32").evaluate(SPEECH, "test", **DECODING)
    assert scores["auxiliary"]["ctc"]["loss"] == pytest.approx(trained.validation["auxiliary"]["ctc"]["loss"], rel=1e-4)
    changes = {"train.load_pretrained_encoder_from": None, "train.finetune_from_model": tmp_path / "ctc.pt"}
    unitjax.fit(override(config, changes | {"train.max_update": 1, "data.valid_subset": None}), tmp_path / "run")
    assert not any(name.startswith("auxiliary") for name in weights(tmp_path / "run"))


@pytest.mark.parametrize(
    ("options", "rate"),
    [
        ({}, 100),
        ({"tokenizer": "13a"}, 75),
        ({"tokenizer": "13a", "lowercase": True}, 50),
        ({"tokenizer": "13a", "lowercase": True, "remove_punct": True}, 0),
        ({"char_level": True}, 100 * 3 / 8),
    ],
)
def test_the_word_error_rate_is_normalised_as_asked(options, rate):
    assert word_error_rate(["oh wet"], ["Oh, wet!"], **options) == pytest.approx(rate)


@hypothesis.given(
    strategies.lists(strategies.lists(strategies.integers(3, 99), max_size=6), min_size=1), strategies.integers(1, 8)
)
def test_a_truncated_line_keeps_its_start_and_its_end_symbol(rows, limit):
    lines = Lines.of([*row, 2] for row in rows).truncated(limit)
    assert [lines[index].tolist() for index in range(len(rows))] == [[*row[: limit - 1], 2] for row in rows]


@pytest.mark.parametrize(
    "codes",
    [
        "#version: 0.2\nl o\nlo w\ne r</w>\n",
        "\ufeff#version: 0.2\r\nl o\r\n\r\nlo\tw\r\ne r</w>",
        "l o 9\nlo w 8\ne r</w> 7\n",
    ],
)
def test_bpe_codes_split_raw_text_however_they_were_saved(codes, tmp_path):
    (tmp_path / "codes").write_bytes(codes.encode())
    subwords = BpeTokenizer(bpe="subword_nmt", bpe_codes="codes")
    tokenizer = Tokenizer(PreTokenizer(tokenizer="moses"), subwords, embedded_model(subwords, tmp_path))
    assert tokenizer.split("lower, lo.") == ["low@@", "er", ",", "l@@", "o", "."]
    assert tokenizer.join("low@@ er , l@@ o .") == "lower, lo."
    (tmp_path / "codes").write_text("l o\nlower\n")
    with pytest.raises(UserError, match="line 2: expected the two symbols"):
        embedded_model(subwords, tmp_path)


def test_raw_text_translates_as_its_tokens_do_and_long_sources_can_be_cut(tmp_path):
    (tmp_path / "codes").write_text("#version: 0.2\nl o\nlo w\ne r</w>\n")
    for language in ("de", "en"):
        rows = Dictionary.load(PAIRS / f"bin/dict.{language}.txt").rows
        names = ["low@@", "er", "!", *(f"w{index}@@" for index in range(len(rows) - 3))]
        (tmp_path / f"dict.{language}.txt").write_text("".join(f"{name} 1\n" for name in names))
    model, search = unitjax.load(PAIRS / "transformer_prenorm.pt", tmp_path), {"beam": 1, "max_len_b": 0}
    (tokens,) = model.generate(["low@@ er !"], **search)
    (raw,) = model.generate(["lower!"], tokenizer="moses", bpe_codes=tmp_path / "codes", **search)
    assert "@@ " in tokens and raw == re.sub(r"@@( |$)| (?=!)", "", tokens)

    model.task.config = override(model.config, {"data.truncate_source": True, "model.max_source_positions": 3})
    assert model.generate(["low@@ er ! ! !"], **search) == model.generate(["low@@ er"], **search)
    with pytest.raises(UserError, match="only to translation"):
        unitjax.load(RECOGNISER).evaluate(SPEECH, "test", tokenizer="moses")


@pytest.mark.parametrize(
    ("words", "answer"),
    [
        (
            "train data-bin --max-tokens 4096 --patience=3",
            "--max-tokens is --config.data.max_tokens, and --patience is",
        ),
        ("train --config=translation --save-dir x", "--save-dir is --workdir"),
        ("generate --path=x.pt --sampling-topk 3", "--path is --checkpoint, and --sampling-topk is --top-k"),
        ("evaluate --checkpoint=x.pt --gen-subset=test", "--gen-subset is --split"),
    ],
)
def test_a_flag_of_fairseq_is_answered_with_its_name_here(words, answer, tmp_path):
    with pytest.raises(UserError, match=re.escape(answer)):
        call(*words.split(), cwd=tmp_path)
