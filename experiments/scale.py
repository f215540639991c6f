"""python -m experiments.scale"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tyro

# Frames in a channel, frames in a line, and the break mode.
CORPORA = {
    "tiny": (360_000, 30_000, "none"),
    "200h": (36_000_000, 30_000, "none"),
    "2000h": (360_000_000, 30_000, "none"),
    "1M-lines": (10_000_000, 10, "eos"),
    "10M-lines": (100_000_000, 10, "eos"),
}
# The published block length under a model so small that the data is what gets measured.
OPTIONS = {"model.decoder_layers": 1, "model.decoder_cross_layers": 0, "model.decoder_embed_dim": 16}
OPTIONS |= {"model.decoder_ffn_embed_dim": 16, "model.decoder_attention_heads": 1}
OPTIONS |= {"data.tokens_per_sample": 6144, "data.max_tokens": 6144, "data.valid_subset": None}


def write_corpus(folder, frames, line):
    folder.mkdir()
    random, piece = np.random.default_rng(0), min(frames, 360_000 if line > 10 else 1_000_000)
    for channel in "AB":
        rows = np.repeat(random.integers(500, size=piece // 2), 2).reshape(-1, line)
        text = "".join(" ".join(map(str, row)) + "\n" for row in rows.tolist())
        with (folder / f"train.unit{channel}").open("w") as file:
            file.writelines([text] * (frames // piece))


def measure(command, *flags):
    """A command's whole time, and its peak of private memory, which leaves out mapped files."""
    start, peak = time.perf_counter(), 0
    process = subprocess.Popen(
        [sys.executable, "-m", f"unitjax.{command}", *flags], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    while process.poll() is None:
        found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        peak = max(peak, int(found[1]) if found else 0)
        time.sleep(0.02)
    if process.returncode:
        sys.exit(process.stderr.read().decode())
    return f"{time.perf_counter() - start:.1f} s, {peak / 1024:.0f} MB"


def train(data, workdir, mode, steps):
    options = OPTIONS | {"data.path": data, "data.sample_break_mode": mode, "train.max_update": steps}
    return measure(
        "train", "--config=dgslm", f"--workdir={workdir}", *(f"--config.{k}={v}" for k, v in options.items())
    )


def main(only: tuple[str, ...] = tuple(CORPORA)):
    """Times preprocessing, a first update and a late resume on generated corpora. It needs Linux and 12 GB of disk."""
    print(
        "| Corpus | `preprocess` | One update, from binaries | Resuming at 200,000 | One update, from new text |\n"
        + "|---" * 5
        + "|"
    )
    for name in only:
        frames, line, mode = CORPORA[name]
        with tempfile.TemporaryDirectory() as scratch:
            text, binary, run = (Path(scratch, part) for part in ("text", "bin", "run"))
            os.environ["UNITJAX_CACHE"] = f"{scratch}/cache"
            write_corpus(text, frames, line)
            cells = [name, measure("preprocess", f"--data={text}", f"--destdir={binary}"), train(binary, run, mode, 1)]
            (run / "checkpoints/1").rename(run / "checkpoints/200000")  # the step is all the state that the input has
            cells.append(train(binary, run, mode, 200_001))
            shutil.rmtree(run)
            print("|", " | ".join([*cells, train(text, run, mode, 1)]), "|", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
