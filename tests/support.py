"""What several test files need."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import unitjax
from unitjax.training import checkpoints, sharing

FIXTURES = Path(__file__).parent / "fixtures"
DIALOGUE = FIXTURES / "dialogue"
AUDIO = FIXTURES / "audio"
VOCODER = AUDIO / "vocoder/g_00000001"
REFERENCE_MODELS = ["dlm5", "dlm4", "dlm3", "dlm1", "mono", "options"]

TINY = {
    "data.path": str(DIALOGUE / "text"),
    "data.tokens_per_sample": 32,
    "data.max_tokens": 192,
    "model.decoder_layers": 1,
    "model.decoder_cross_layers": 1,
    "model.decoder_embed_dim": 16,
    "model.decoder_ffn_embed_dim": 32,
    "model.decoder_attention_heads": 2,
    "model.dropout": 0.1,
    "model.attention_dropout": 0.1,
    "optimizer.warmup_updates": 4,
    "train.precision": "float32",
    "train.max_update": 8,
    "train.log_interval": 1,
    "train.save_interval_updates": 4,
}


def tiny_config(changes=None, name="dgslm_small"):
    return unitjax.load_config(name, TINY | (changes or {}))


def tiny_flags(workdir, changes=None):
    options = (TINY | (changes or {})).items()
    return ["--config=dgslm_small", f"--workdir={workdir}", *(f"--config.{name}={value}" for name, value in options)]


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def losses(workdir):
    return [(line["step"], line["loss"]) for line in read_jsonl(workdir / "metrics.jsonl") if "loss" in line]


def weights(path):
    """Of one checkpoint, or of a run's latest."""
    path = checkpoints.locate(path)
    return sharing.read_model(path / "latest" if (path / "checkpoints").exists() else path).params


def assert_same_weights(first, second, tolerance=0):
    ours, theirs = weights(first), weights(second)
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=tolerance, err_msg=name)


@functools.cache
def reference_model(name, precision="float32"):
    return unitjax.load(DIALOGUE / f"{name}.pt", DIALOGUE / "bin", precision=precision)


def write_channels(folder, split="train", **channels):
    folder.mkdir(exist_ok=True)
    for channel, lines in channels.items():
        (folder / f"{split}.{channel}").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return folder


@functools.cache
def audio_reference():
    return dict(np.load(AUDIO / "expected.npz"))


def write_calls(folder, count=3, seconds=6, rate=8000):
    """Two speakers who hum in turn, a second each."""
    import soundfile

    folder.mkdir(exist_ok=True)
    time = np.arange(seconds * rate) / rate
    for call in range(count):
        hum = 0.3 * np.sin(2 * np.pi * (150 + 40 * call) * time * (1 + time / 20))
        noise = np.random.default_rng(call).normal(0, 1e-3, (len(time), 2))
        soundfile.write(folder / f"call{call}.flac", noise + hum[:, None] * (time[:, None] // 1 % 2 == [0, 1]), rate)
    return folder


def start(command, *flags, devices=1, env=None, **options):
    settings = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"} | (env or {})
    words = [sys.executable, "-m", f"unitjax.{command}", *map(str, flags)]
    return subprocess.Popen(words, env=settings, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def finish(process, status=0):
    """The standard output and error of a command that must end with `status` and no traceback."""
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == status and "Traceback" not in err, err
    return out, err


def run(command, *flags, status=0, **options):
    return finish(start(command, *flags, **options), status)
