"""python -m experiments.interfaces

Times each task's commands and Python calls on its default config, cold and warm, and prints a Markdown table.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import unitjax
from unitjax.command_options import COMMANDS
from unitjax.data.manifest import Manifest

USUAL = {"dialogue": 10}  # inputs; the others take 1,000
COLUMNS = ("`train`", "`evaluate`", "`generate`, a few", "Python, a few", "Python, usual", "Python, 10x", "Compiled")
compilations = []


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def command(name, *flags):
    subprocess.run([sys.executable, "-m", f"unitjax.{name}", *flags], check=True, capture_output=True)


def cold_and_warm(function, *arguments):
    shutil.rmtree("cache/compiled", ignore_errors=True)
    Path("cache/compiled").mkdir()
    return f"{seconds(function, *arguments):.1f} / {seconds(function, *arguments):.2f}"


def mixed_inputs(task, path, count):
    """The run's own examples, cut and repeated to many lengths."""
    random = np.random.default_rng(count)
    if task == "dialogue":
        prompt = json.loads(path.read_text().splitlines()[0])
        return [{name: x.split()[:size] for name, x in prompt.items()} for size in random.integers(1, 128, count)]
    if task.startswith("speech"):
        pieces = [np.load(name) for name in Manifest.read(path).column("audio")]
    else:
        lines = Manifest.read(path).column("tgt_text") if path.suffix == ".tsv" else path.read_text().splitlines()
        pieces = [np.array(list(line) if task == "g2p" else line.split()) for line in lines]
    rows = (np.concatenate(pieces)[start:][:size] for start, size in random.integers(1, 2 * len(pieces[0]), (count, 2)))
    return list(rows) if task.startswith("speech") else [("" if task == "g2p" else " ").join(row) for row in rows]


def row(task):
    run, example = f"--checkpoint={task}", Path(task, COMMANDS[task].example)
    flags = f"--config={task.replace('dialogue', 'dgslm')}", f"--workdir={task}"
    cells = [f"{seconds(command, 'train', *flags):.0f}"]
    cells.append(cold_and_warm(command, "evaluate", run))
    cells.append(cold_and_warm(command, "generate", run, f"--input={example}", *COMMANDS[task].trial))
    model, usual = unitjax.load(task), USUAL.get(task, 1000)
    call = model.sample if task == "dialogue" else model.generate
    compilations.clear()
    cells += [cold_and_warm(call, mixed_inputs(task, example, count)) for count in (4, usual, 10 * usual)]
    return [*cells, str(len(compilations))]


def main():
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **details: event.endswith("backend_compile_duration") and compilations.append(event)
    )
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["UNITJAX_CACHE"] = str(Path("cache").resolve())
        print(f"| Task | {' | '.join(COLUMNS)} |\n" + "|---" * (1 + len(COLUMNS)) + "|")
        for task in sys.argv[1:] or COMMANDS:
            print(f"| {task} | {' | '.join(row(task))} |", flush=True)


if __name__ == "__main__":
    main()
