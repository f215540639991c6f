"""Every script in experiments/ that needs no peer still runs, at the smallest size. tpu_pod is in test_launching."""

import json
import os
import re
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import soundfile

import unitjax
from experiments import (
    ablation,
    attention_dropout,
    chaos,
    digits,
    harper_valley,
    interface_inputs,
    interfaces,
    phone2unit,
    scale,
)
from tests.support import DIALOGUE, TINY, tiny_config
from unitjax.backend.plain import Backend
from unitjax.models.layers.attention import attend
from unitjax.models.layers.context import Context

EXPERIMENTS = Path(__file__).parents[1] / "experiments"
SIZES = {name: value for name, value in TINY.items() if name.startswith("model.decoder") or "tokens" in name}


@pytest.fixture(autouse=True)
def own_cache_setting(monkeypatch):
    """Some scripts point UNITJAX_CACHE at a folder that they then delete."""
    monkeypatch.setenv("UNITJAX_CACHE", os.environ["UNITJAX_CACHE"])


@pytest.fixture
def shrunk(monkeypatch):
    """Makes the default configs as quick to compile as the scripts allow."""
    shallow = {"model.encoder_layers": 1, "model.decoder_layers": 1, "data.num_batch_buckets": 1}
    small = {"dgslm_small": SIZES, "speech_to_text": shallow, "text_to_unit": shallow}
    small["speech_to_unit"] = shallow | {"model.encoder_layers": 2}  # its CTC task reads the second

    def load_small(name, changes=None, load=unitjax.load_config):
        return load(name, small.get(name, {}) | (changes or {}))

    monkeypatch.setattr(unitjax, "load_config", load_small)


def table(capsys):
    """The cells of each printed row, by its first."""
    rows = [re.split(r"\s*\|\s*", line)[1:-1] for line in capsys.readouterr().out.splitlines() if line[:1] == "|"]
    return {row[0]: row[1:] for row in rows}


@pytest.mark.parametrize(
    ("name", "task"), [("cmudict", "g2p"), ("multi30k", "translation"), ("switchboard_small", "dialogue")]
)
def test_the_configs_load(name, task):
    assert unitjax.load_config(str(EXPERIMENTS / f"{name}.py")).task == task


def test_harper_valleys_sides_are_put_on_the_clock_of_the_call(tmp_path):
    segments = [("agent", 100, 100), ("caller", 1500, 500)]
    for side, *_ in segments:
        (tmp_path / "audio" / side).mkdir(parents=True)
        soundfile.write(tmp_path / f"audio/{side}/call.wav", np.full(8000, 0.5), 8000)
    (tmp_path / "transcript").mkdir()
    keys = ("speaker_role", "offset_ms", "start_ms")
    (tmp_path / "transcript/call.json").write_text(json.dumps([dict(zip(keys, x, strict=True)) for x in segments]))
    harper_valley.main(tmp_path, tmp_path / "calls")
    np.testing.assert_array_equal(soundfile.read(tmp_path / "calls/call.flac")[0], np.eye(2).repeat(8000, 0) / 2)


def test_ablation(shrunk, tmp_path, monkeypatch, capsys):
    arguments = ablation.Arguments(str(DIALOGUE / "text"), tmp_path, updates=1, seeds=(1,), prompts=1, frames=8)
    assert [ablation.small(x, 1, arguments).model.cross_layers for x in ablation.VARIANTS] == [0, 1, 1, 1, 1]
    monkeypatch.setattr(ablation, "VARIANTS", [5])
    ablation.main(arguments)
    assert len(table(capsys)["DLM-5"]) == 7


def test_attention_dropout(shrunk, monkeypatch, capsys):
    form = "a mask per query and key"
    monkeypatch.setattr(attention_dropout, "FORMS", {form: attention_dropout.FORMS[form]})
    try:
        attention_dropout.main(DIALOGUE / "text", updates=1, seeds=(1,))
    finally:
        jax.clear_caches()  # other tests must not get the layers that were traced with this form
    assert f"{form}: mean" in capsys.readouterr().out


def test_the_two_forms_of_attention_dropout_agree_without_dropout():
    inputs = (
        *np.random.default_rng(0).normal(size=(3, 1, 2, 5, 2, 4)).astype(np.float32),
        Backend(),
        Context(),
        0.0,
        None,
    )
    plain, ours = attention_dropout.attention_with_a_mask_per_query, attend
    np.testing.assert_allclose(*jax.jit(lambda: (plain(*inputs)[0], ours(*inputs)[0]))(), atol=1e-5)


@pytest.mark.slow
def test_chaos(monkeypatch, capsys):
    """A kill stands in for the full disk, which so short a run could outrun."""
    monkeypatch.setattr(chaos, "STEPS", 62)
    monkeypatch.setattr(chaos, "OPTIONS", TINY | {"train.max_update": 12})
    monkeypatch.setattr(chaos, "fill_disk", lambda process, disk: (process.kill(), process.communicate()))
    monkeypatch.setattr(chaos, "os", SimpleNamespace(environ={}))  # keeps the tests' compiled programs
    chaos.main(kills=0)
    assert "identical" in capsys.readouterr().out


def test_digits(shrunk, tmp_path, monkeypatch, capsys):
    """It stops short of decoding, which is slow to compile."""
    monkeypatch.setattr(unitjax, "load", lambda run: SimpleNamespace(evaluate=lambda split: {}))
    with zipfile.ZipFile(tmp_path / "clips.zip", "w") as archive:
        for name in ("1_ann_0.wav", "1_ann_5.wav", "2_ann_6.wav"):
            soundfile.write(tmp_path / name, np.random.default_rng(0).normal(0, 0.1, 2400), 8000)
            archive.write(tmp_path / name, name)
    digits.main(digits.Arguments(tmp_path / "clips.zip", tmp_path / "run", updates=1))
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["speech_to_text", "speech_to_unit"]


def test_phone2unit(shrunk, tmp_path, capsys):
    (tmp_path / "config.yaml").write_text("vocab_filename: dict.km.txt\nsrc_vocab_filename: dict.phn.txt\n")
    for name in ("dict.km.txt", "dict.phn.txt"):
        (tmp_path / name).write_text("1 1\n2 1\n")
    rows = "".join(f"{number}\ta\t3\t1 2\t2 1\t2 2 1\n" for number in range(11))
    (tmp_path / "train_exmples.tsv").write_text("id\tspeaker\tn_frames\ttgt_text\tduration\tunit\n" + rows)
    phone2unit.main(phone2unit.Arguments(tmp_path, tmp_path / "run", updates=1))
    assert table(capsys)["Tables by phone"] == ["100.0%", "0.00"]


@pytest.mark.slow
def test_scale(monkeypatch, capsys):
    monkeypatch.setattr(scale, "CORPORA", {"tiny": (60, 30, "none")})
    monkeypatch.setattr(scale, "OPTIONS", scale.OPTIONS | {"data.tokens_per_sample": 16, "data.max_tokens": 16})
    scale.main(("tiny",))
    assert len(table(capsys)["tiny"]) == 4


def test_interfaces(tmp_path, monkeypatch, capsys):
    unitjax.fit(tiny_config({"train.max_update": 1}), tmp_path / "dialogue")
    (tmp_path / "cache/compiled").mkdir(parents=True)
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    monkeypatch.setattr(interfaces, "BUILT_IN", ["dialogue"])
    monkeypatch.setattr(interface_inputs, "CORPORA", {"dialogue": lambda: DIALOGUE / "text"})
    monkeypatch.setattr(sys, "argv", ["interfaces", "`preprocess`", "`turn_taking()`", f"--workdir={tmp_path}"])
    interfaces.main()
    assert {"`preprocess` dialogue", "`turn_taking()`"} <= table(capsys).keys()
