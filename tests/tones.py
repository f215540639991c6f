"""Calls in which two tones take turns, with a tiny Mimi's units, a voice and a dialogue model."""

import numpy as np
import soundfile

import unitjax
from tests.commands import call
from tests.support import AUDIO

MIMI, RATE, HOP = AUDIO / "mimi", 1200, 48
SMALL = {"model.codec": str(MIMI), "model.layers": 1, "model.embed_dim": 32, "data.tokens_per_sample": 16}
SMALL |= {"data.max_tokens": 128, "train.max_update": 60, "optimizer.warmup_updates": 5, "optimizer.lr": 0.01}
DIALOGUE = {"data.tokens_per_sample": 32, "data.max_tokens": 64, "data.valid_subset": None, "train.max_update": 1}
DIALOGUE |= {"model.decoder_layers": 1, "model.decoder_cross_layers": 1}


def build(folder):
    (folder / "calls").mkdir()
    time = np.arange(6 * 16_000) / 16_000
    for number in range(4):
        first = (time + 0.4 * number) % 2 < 1
        tones = np.stack([first * np.sin(2 * np.pi * 50 * time), ~first * np.sin(2 * np.pi * 125 * time)], 1)
        soundfile.write(folder / f"calls/{number}.wav", tones / 2, 16_000)
    call("encode", "--input=calls", "--output=units", f"--encoder={MIMI}", cwd=folder)
    unitjax.fit(unitjax.load_config("voice", SMALL | {"data.path": folder / "units"}), folder / "voice")
    unitjax.fit(unitjax.load_config("dgslm", DIALOGUE | {"data.path": folder / "units"}), folder / "dialogue")
    return folder
