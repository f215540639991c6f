"""python -m experiments.chaos"""

import contextlib
import json
import os
import random
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro

from unitjax.training import checkpoints

STEPS = 400
OPTIONS = {
    "train.max_update": STEPS,
    "train.log_interval": 1,
    "train.save_interval_updates": 10,
    "data.max_tokens": 512,
}
OPTIONS |= {
    "model.decoder_embed_dim": 32,
    "model.decoder_ffn_embed_dim": 64,
    "model.dropout": 0.1,
    "model.attention_dropout": 0.1,
}


def start(workdir):
    flags = ["--config=dgslm", f"--workdir={workdir}", *(f"--config.{name}={value}" for name, value in OPTIONS.items())]
    return subprocess.Popen(
        [sys.executable, "-m", "unitjax.train", *flags], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )


def finish(process):
    errors = process.communicate(timeout=600)[1]
    if process.returncode:
        sys.exit(errors)


def wait_for_step(process, workdir, step):
    """Returns once this process, not an earlier one, has logged `step` or a later one."""
    log, began = workdir / "metrics.jsonl", time.time()
    while process.poll() is None:
        fresh = log.exists() and log.stat().st_mtime > began
        if fresh and int([0, *re.findall(r'"step": (\d+),', log.read_text())][-1]) >= step:
            return
        time.sleep(0.005)
    sys.exit(f"The trainer ended before step {step}:\n{process.stderr.read()}")


def fill_disk(process, small_disk):
    if small_disk:
        with contextlib.suppress(OSError), (small_disk / "filler").open("wb") as file:
            file.write(bytes(shutil.disk_usage(small_disk).free - 2**16))  # room for some logs, not for a checkpoint
    else:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (4096, 4096))
    errors = process.communicate(timeout=600)[1]
    if small_disk:
        (small_disk / "filler").unlink()
    if process.returncode == 0:
        sys.exit("The trainer did not notice the full disk.")
    print(f"Full disk: status {process.returncode}, {errors.splitlines()[-1]:.200}")


def record(workdir):
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    params = checkpoints.read(checkpoints.locate(workdir) / checkpoints.LATEST).params
    return [(line["step"], line.get("loss"), line.get("valid_loss")) for line in lines], {
        n: x.tobytes() for n, x in params.items()
    }


def main(kills: int = 20, seed: int = 0, small_disk: Path | None = None):
    """Kills a run at random moments and fills its disk once, then compares it with an unbroken run, bit for bit.

    Args:
        kills: How many times to send SIGKILL.
        seed: Chooses the moments.
        small_disk: A file system of under 1 GB to run on and fill. Without one, a limit on file size stands in.
    """
    if small_disk and shutil.disk_usage(small_disk).total > 2**30:
        sys.exit(f"{small_disk} is too large to fill.")
    dice = random.Random(seed)
    moments = sorted(dice.sample(range(1, STEPS - 60), kills + 1))
    full_at, mid_save = dice.choice(moments), 0
    with tempfile.TemporaryDirectory(dir=small_disk) as folder, tempfile.TemporaryDirectory() as cache:
        os.environ["UNITJAX_CACHE"] = cache
        whole, broken = Path(folder, "whole"), Path(folder, "broken")
        finish(start(whole))
        for step in moments:
            process = start(broken)
            if step != full_at and dice.random() < 0.2:
                time.sleep(dice.uniform(0, 3))  # while it starts or restores
            else:
                wait_for_step(process, broken, step if dice.random() < 0.5 else step - step % 10 + 10)
                time.sleep(dice.uniform(0, 0.25))
            if step == full_at:
                fill_disk(process, small_disk)
                continue
            process.kill()
            process.communicate()
            mid_save += any(broken.glob("checkpoints/*tmp*"))
        finish(start(broken))
        if record(whole) != record(broken):
            sys.exit("The runs differ.")
    print(f"After {kills} kills, {mid_save} of which left a half-written checkpoint, weights and losses are identical.")


if __name__ == "__main__":
    tyro.cli(main)
