"""The shipped configs learn their generated corpora, and the models then serve the commands and the chain."""

import functools
import itertools
import json
import shlex
import shutil

import numpy as np
import pytest

import unitjax
from tests.support import DIALOGUE, FIXTURES, losses, read_json, read_jsonl, run, tiny_config
from unitjax import UserError
from unitjax.cli.configs import shipped_configs
from unitjax.data import generated
from unitjax.tasks.registry import BUILT_IN

SHORT = {"data.num_batch_buckets": 1, "train.max_update": 250, "optimizer.warmup_updates": 30}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def train(name):
        changes = SHORT | {"model.encoder_layers": 1, "data.valid_subset": None}
        return unitjax.fit(unitjax.load_config(name, changes), tmp_path_factory.mktemp(name)).workdir

    return train


def test_every_preset_loads():
    assert {unitjax.load_config(name).task for name in shipped_configs()} == set(BUILT_IN)


@pytest.mark.slow
def test_speech_to_text_learns_and_prints_a_command_that_generates(tmp_path):
    flags = [f"--config.{name}={value}" for name, value in (SHORT | {"model.decoder_layers": 1}).items()]
    out, _ = run("train", "--config=speech_to_text", *flags, cwd=tmp_path)
    _, _, module, *flags = shlex.split(out.splitlines()[-1])
    run(module.removeprefix("unitjax."), *flags, cwd=tmp_path)
    assert [line["id"] for line in read_jsonl(tmp_path / "texts.jsonl")] == [f"valid{n}" for n in range(8)]
    assert json.loads(run("evaluate", "--checkpoint=runs/speech_to_text", cwd=tmp_path)[0])["wer"] < 30


@pytest.mark.slow
def test_g2p_and_text_to_units_learn_and_chain(trained, tmp_path):
    g2p, speaker = unitjax.load(trained("g2p")), unitjax.load(trained("text_to_unit"))
    assert g2p.evaluate(split="test")["wer"] < 3 and speaker.evaluate()["accuracy"] > 0.95
    (ranked,) = g2p.beam_search(["Sasa  bodu"], beam=3)
    assert ranked[0].phonemes == "S A Z A B O D U" and ranked[0].score > ranked[1].score > ranked[2].score

    (tmp_path / "lexicon").write_text("BODU  K I1\nBODU(1)  B O0\n")
    (tmp_path / "in").write_text("Bodu, sasa!\n\nbodu-bodu\n")
    phones = ["<SIL> K I <SIL> S A Z A <SIL>", "<SIL> K I <SIL> K I <SIL>"]
    first, second = (spoken.unit for spoken in speaker.generate(phones))
    flags = [
        f"--checkpoint={trained('text_to_unit')}",
        f"--g2p={trained('g2p')}",
        "--lexicon=lexicon",
        "--strip-stress",
    ]
    run("unitize", *flags, "--input=in", "--output=train.unitA", "--surround", "--sil-prob=1", cwd=tmp_path)
    assert (tmp_path / "train.unitA").read_text().splitlines() == [first, "", second] and first.startswith("0 1 ")

    chain = functools.partial(unitjax.text_to_units, model=speaker, lexicon=tmp_path / "lexicon", g2p=g2p)
    assert next(chain(itertools.repeat("bodu"), strip_stress=True))  # an endless input streams
    with pytest.raises(UserError, match="lacks: I1"):
        chain(["bodu"])
    with pytest.raises(UserError, match="Sentence 2: there is no pronunciation for '1984'"):
        list(chain(["bodu", "bodu 1984"], strip_stress=True))
    with pytest.raises(UserError, match="no pronunciation for 'x\u0304&o'"):
        list(chain(["(x\u0304&o)"], strip_stress=True))
    assert list(chain(["1984"], strip_stress=True, skip_unknown=True)) == [""]

    (tmp_path / "test.txt").write_text((generated.lexicon() / "test.txt").read_text() + "x\t" + "A B " * 9)
    scores = g2p.evaluate(tmp_path, "test")
    assert scores["words"] == g2p.evaluate(split="test")["words"] + 1 and sum(scores["left_out_of_loss"].values()) == 1
    (tmp_path / "test.txt").write_text("a\t" + "A B " * 9)
    assert g2p.evaluate(tmp_path, "test").items() >= {("wer", 100), ("loss", None)}


def test_a_speech_run_resumes_exactly_refuses_other_settings_and_outlives_its_data(tmp_path):
    folder = shutil.copytree(FIXTURES / "speech2text", tmp_path / "data")
    data = {"path": folder, "train_subset": "test", "valid_subset": None, "config_yaml": "config_lang_tag.yaml"}
    changes = {"data": data | {"num_batch_buckets": 1}, "model": {"encoder_layers": 1, "decoder_layers": 1}}

    def train(name, steps):
        settings = {"max_update": steps, "log_interval": 1, "precision": "float32"}
        return unitjax.fit(unitjax.load_config("speech_to_text", changes | {"train": settings}), tmp_path / name)

    train("whole", 4), train("parts", 2), train("parts", 4)
    assert losses(tmp_path / "parts") == losses(tmp_path / "whole")
    np.savez(folder / "gcmvn.npz", **{name: 2 * x for name, x in np.load(folder / "gcmvn.npz").items()})
    with pytest.raises(UserError, match="settings differ in statistics"):
        train("parts", 5)
    shutil.rmtree(folder)
    features = FIXTURES / "speech2text/features/utt0.npy"
    assert len(unitjax.load(tmp_path / "parts").sample([features], target_lang="en", max_len_a=0, max_len_b=3)) == 1


def test_a_run_in_format_1_evaluates_and_resumes_as_it_did_when_released(tmp_path):
    workdir, expected = (
        shutil.copytree(FIXTURES / "format1", tmp_path / "run"),
        read_json(FIXTURES / "format1/expected.json"),
    )
    scores = unitjax.load(workdir, precision="float32").evaluate(DIALOGUE / "text")
    assert scores["edge_nll"] == pytest.approx(expected["edge_nll"], rel=1e-5)
    unitjax.fit(tiny_config({"train.max_update": 6}), workdir)
    np.testing.assert_allclose([loss for _, loss in losses(workdir)], expected["later_losses"], rtol=1e-5)
