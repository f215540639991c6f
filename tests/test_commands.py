import json
import lzma
import shlex
import shutil
import subprocess
import sys

import pytest
import soundfile

import unitjax
from tests.support import (
    AUDIO,
    DIALOGUE,
    FIXTURES,
    VOCODER,
    read_json,
    read_jsonl,
    reference_model,
    run,
    tiny_config,
    tiny_flags,
    write_calls,
)
from unitjax import UserError

MODEL = [f"--checkpoint={DIALOGUE / 'dlm5.pt'}", f"--data={DIALOGUE / 'bin'}"]


def test_the_default_config_trains_and_prints_a_command_that_generates(tmp_path):
    out, err = run("train", "--config=dgslm", "--config.train.max-update=2", cwd=tmp_path)
    assert "simulated" in err and "edge_nll" in out
    _, _, module, *flags = shlex.split(out.splitlines()[-1])
    run(module.removeprefix("unitjax."), *flags, cwd=tmp_path)
    prompts, results = (read_jsonl(tmp_path / name) for name in ("runs/dgslm/prompts.jsonl", "continuations.jsonl"))
    assert [len(result["unitB"].split()) for result in results] == [len(p["unitB"].split()) + 250 for p in prompts]


def test_preprocess_train_and_evaluate_agree(tmp_path):
    run("preprocess", f"--data={DIALOGUE / 'text'}", "--destdir", tmp_path / "bin")
    run("train", *tiny_flags(tmp_path / "run", {"data.path": tmp_path / "bin", "loss.channel_weights": "1,2"}))
    out, _ = run("evaluate", "--checkpoint", tmp_path / "run", f"--data={DIALOGUE / 'text'}", "--precision=float32")
    assert json.loads(out)["loss"] == pytest.approx(read_jsonl(tmp_path / "run/metrics.jsonl")[-1]["valid_loss"])


def test_a_converted_checkpoint_generates_from_fairseqs_prompt_lines_under_a_c_locale(tmp_path):
    run("convert", *MODEL, f"--output={tmp_path / 'model'}")
    case = read_json(DIALOGUE / "dlm5.json")["generation"][0]
    (tmp_path / "in").write_text(f"{ {'audio': '猫', **case['prompt']} }\n", encoding="utf-8")
    flags = ["--checkpoint=model", "--input=in", "--output=out.jsonl", "--frames=24", "--precision=float32"]
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    run("generate", *flags, "--top_k=1", cwd=tmp_path, env=locale)
    assert read_jsonl(tmp_path / "out.jsonl") == [{"audio": "猫", **case["greedy"]}]
    run("generate", *flags, "--beam=4", "--nbest=2", cwd=tmp_path)
    assert [line["unitB"] for line in read_jsonl(tmp_path / "out.jsonl")] == [
        h["units"]["unitB"] for h in case["beam4"][:2]
    ]


def test_a_bad_prompt_is_named_by_line_and_leaves_the_old_output(tmp_path):
    (tmp_path / "in").write_text('{"unitA": "0", "unitB": "0"}\n\n{"unitA": "0", "unitB": "O"}\n')
    (tmp_path / "out").write_text("kept")
    assert "in, line 3: 'O'" in run("generate", *MODEL, "--input=in", "--output=out", cwd=tmp_path, status=1)[1]
    assert {path.name for path in tmp_path.iterdir()} == {"in", "out"} and (tmp_path / "out").read_text() == "kept"


def test_an_output_that_cannot_be_written_fails_before_the_model_is_opened(tmp_path):
    (tmp_path / "in").write_text("{}")
    assert (
        "Cannot write in/out"
        in run("generate", "--checkpoint=none", "--input=in", "--output=in/out", cwd=tmp_path, status=1)[1]
    )


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--config.model.dropuot=0", "--config.model.dropout"), ("--config.train.seed=x", "seed cannot be 'x'")],
)
def test_a_mistaken_flag_is_explained(flag, message):
    assert message in run("train", "--config=dgslm", flag, status=2)[1]


def test_a_mistake_in_a_config_file_is_explained_with_its_line(tmp_path):
    (tmp_path / "mine.py").write_text("from unitjax.tasks.dialogue import *\n\nModelConfig(decoder_layer=2)\n")
    with pytest.raises(UserError, match=r"mine\.py, line 3: .* Did you mean decoder_layers\?"):
        unitjax.load_config(tmp_path / "mine.py")
    with pytest.raises(UserError, match="Did you mean eos"):
        unitjax.load_config("dgslm", {"data.sample_break_mode": "EOS"})


def test_a_refused_run_leaves_no_folder(tmp_path):
    with pytest.raises(UserError, match="nowhere"):
        unitjax.fit(unitjax.load_config("dgslm", {"data.path": tmp_path / "nowhere"}), tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_run_keeps_the_users_prompts_and_is_not_taken_for_a_fine_tuned_one(tmp_path):
    (tmp_path / "prompts.jsonl").write_text("mine")
    unitjax.fit(tiny_config(), tmp_path)
    assert (tmp_path / "prompts.jsonl").read_text() == "mine"
    with pytest.raises(UserError, match="records no train"):
        unitjax.fit(tiny_config({"train.finetune_from_model": DIALOGUE / "dlm5.pt"}), tmp_path)


def test_a_tilde_in_a_flag_is_the_home_folder(tmp_path):
    run("preprocess", f"--data={DIALOGUE / 'text'}", "--destdir=~/bin", cwd=tmp_path, env={"HOME": str(tmp_path)})
    assert [path.name for path in tmp_path.iterdir()] == ["bin"]


def test_data_for_a_checkpoint_that_needs_none_is_pointed_out(caplog):
    unitjax.load(DIALOGUE / "dlm5.pt", data=DIALOGUE / "bin")
    assert "no effect" not in caplog.text
    unitjax.load(FIXTURES / "format1", data=DIALOGUE / "bin")
    assert "data has no effect" in caplog.text


def test_bfloat16_is_within_half_a_percent_of_float32():
    exact, fast = (
        reference_model("dlm5", precision).evaluate(DIALOGUE / "bin") for precision in ("float32", "bfloat16")
    )
    assert fast["loss"] != exact["loss"] and fast["loss"] == pytest.approx(exact["loss"], rel=0.005)


def test_real_folders_are_read_as_they_are(real_data, tmp_path):
    out, _ = run("preprocess", f"--data={real_data / 'harper_valley/units'}", f"--destdir={tmp_path / 'a'}")
    assert "train.ids" not in out and "train.unitB: 10 lines" in out
    for path in (real_data / "switchboard_phones").glob("valid.unit*.xz"):
        (tmp_path / path.stem).write_bytes(lzma.decompress(path.read_bytes()))
    run("preprocess", f"--data={tmp_path}", f"--destdir={tmp_path / 'b'}", "--splits=valid")
    assert (tmp_path / "b/dict.unitA.txt").read_text().startswith("0 ")


def test_recordings_become_a_model_audio_and_a_report(tmp_path):
    encoder, voice = f"--encoder={AUDIO / 'hubert.pt'}", f"--vocoder={VOCODER}"
    write_calls(tmp_path / "calls")
    run("encode", "--input=calls", "--output=units", encoder, "--clusters=20", cwd=tmp_path)
    unitjax.fit(tiny_config({"data.path": tmp_path / "units", "train.max_update": 1}), tmp_path / "run")
    flags = ["--checkpoint=run", "--input=calls/call1.flac", "--prompt-frames=10", "--frames=15"]
    run("generate", *flags, encoder, voice, "--output=out.wav", cwd=tmp_path)
    assert soundfile.read(tmp_path / "out.wav")[0].shape == (25 * 320, 2)
    out, _ = run("turns", "--checkpoint=run", "--frames=16", "--temperatures=1", "--output=report", cwd=tmp_path)
    assert "| T = 1" in out and (tmp_path / "report/turns.png").exists()
    (tmp_path / "pairs").write_text('{"good": "1 2", "bad": "1 2"}')
    assert json.loads(run("pairs", "--checkpoint=run", "--input=pairs", cwd=tmp_path)[0])["accuracy"] == 0.5


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(UserError, match="pip install 'matplotlib>="):
        unitjax.timeline({"unitA": "0 1"})


def test_a_checkpoint_that_is_cut_short_gives_one_line(tmp_path):
    index = shutil.copytree(FIXTURES / "format1", tmp_path / "run") / "checkpoints/4/params/manifest.ocdbt"
    index.write_bytes(index.read_bytes()[:40])
    (line,) = run("evaluate", "--checkpoint=run", cwd=tmp_path, status=1)[1].splitlines()
    assert "cut short" in line


def test_a_read_that_ends_after_its_event_loop_prints_nothing():
    """After a damaged checkpoint that is a race. Here the read always loses it."""
    script = """
import asyncio, tensorstore
from unitjax import UserError
from unitjax import cli

def main():
    (promise, read), loop = tensorstore.Promise.new(), asyncio.new_event_loop()
    loop.run_until_complete(asyncio.wait([asyncio.ensure_future(read, loop=loop)], timeout=0.01))
    loop.close()
    promise.set_exception(ValueError())
    raise UserError("damaged")

cli.run(main)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr == "error: damaged\n"
