"""python -m experiments.interfaces [WORD ...]

Times the commands and Python calls, or those whose title has one of the words, and prints a Markdown table.
The models are those of the default configs. They are trained first, unless --workdir already has them.
"""

import argparse
import contextlib
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax

import unitjax
from experiments import interface_inputs as inputs
from unitjax.core.files import json_line
from unitjax.tasks import registry

ENCODER = "facebook/wav2vec2-base-960h"
BUILT_IN = [task for task in registry.BUILT_IN if task != "voice"]  # which needs recordings
VOCODER = Path(__file__).resolve().parents[1] / "tests/fixtures/audio/vocoder/g_00000001"
COLUMNS = ("Interface", "Usual input", "Small, s", "Usual, s", "10x, s", "Programs", "Peak GB")
# A child's peak memory starts from its parent's, so a small process stands between.
LAUNCHER = """
import resource, subprocess, sys
subprocess.check_call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
compilations = []


class Case(NamedTuple):
    title: str
    usual: int
    what: str
    prepare: Callable  # from a size to the work to time


def command(name, *flags):
    """Returns its peak memory in GB."""
    words = [sys.executable, "-S", "-c", LAUNCHER, sys.executable, "-m", f"unitjax.{name}", *flags]
    return int(subprocess.check_output(words).splitlines()[-1]) / 2**20


def shell(name, usual, what, flags, task=""):
    def prepare(size):
        words = flags(size)

        def work():
            shutil.rmtree("out", ignore_errors=True)
            return command(name, *words)

        return work

    return Case(f"`{name}` {task}".strip(), usual, what, prepare)


def python(title, usual, what, function, make):
    def prepare(size):
        call, argument = function(), make(size)
        return lambda: call(argument) and None

    return Case(title, usual, what, prepare)


def task_cases(task):
    run, dialogue = f"--checkpoint={task}", task == "dialogue"
    usual, what = (10, "prompts") if dialogue else (1000, "rows")
    split, mixed = functools.partial(inputs.held_out, task), functools.partial(inputs.mixed, task)
    yield shell("generate", usual, what, lambda n: [run, f"--input={inputs.as_file(task, n)}", "--output=out/x"], task)
    copies = 2 if dialogue else 10
    yield shell("evaluate", copies, "copies of valid", lambda n: [run, f"--data={split(n)}"], task)
    if task in ("dialogue", "translation"):
        flags = f"--task={task}", "--splits=valid", "--destdir=out"
        yield shell("preprocess", 100, "copies of valid", lambda n: [f"--data={split(n)}", *flags], task)
    methods = {
        "dialogue": ("sample", "beam_search", "score", "features"),
        "g2p": ("generate", "beam_search"),
        "text_to_unit": ("generate",),
    }
    for method in methods.get(task, ("generate", "sample")):
        size = 100 if method in ("score", "features") else usual
        yield python(f"`.{method}()` {task}", size, what, lambda x=method: getattr(unitjax.load(task), x), mixed)
    yield python(f"`.evaluate()` {task}", copies, "copies of valid", lambda: unitjax.load(task).evaluate, split)


def other_cases():
    def records(rows):
        return f"--input={inputs.write('records.jsonl', map(json_line, rows))}"

    def with_model(function, task="dialogue"):
        return lambda: functools.partial(function, unitjax.load(task))

    def converse(model, chunks):
        return list(map(model.stream().step, ["7 7 12 12"] * chunks))

    def turns(model, count):
        return unitjax.compare_turns(model, inputs.held_out("dialogue", 10), prompts=count, frames=250)

    def unitize(model, sentences):
        return list(unitjax.text_to_units(sentences, model, g2p="g2p"))

    def each(function):
        return lambda items: list(map(function, items))

    dialogue, chain = "--checkpoint=dialogue", ("--checkpoint=text_to_unit", "--g2p=g2p", "--output=out/x")
    excerpts = dialogue, f"--data={inputs.held_out('dialogue', 10)}", "--frames=250", "--output=out"
    encoding, voice = (
        (f"--encoder={ENCODER}", "--clusters=50", "--output=out"),
        (f"--vocoder={VOCODER}", "--output=out"),
    )
    dialogues = functools.partial(inputs.mixed, "dialogue")
    yield python("`.stream()`", 250, "chunks of 80 ms", with_model(converse), int)
    yield shell("turns", 10, "excerpts", lambda n: [*excerpts, f"--prompts={n}"])
    yield python("`compare_turns()`", 10, "excerpts", with_model(turns), int)
    counting = functools.partial(unitjax.turn_taking, silent_units=[0])
    yield python("`turn_taking()`", 1000, "dialogues", lambda: counting, dialogues)
    yield shell("pairs", 1000, "pairs", lambda n: [dialogue, records(inputs.pairs(n))])
    yield python("`score_pairs()`", 1000, "pairs", with_model(unitjax.score_pairs), inputs.pairs)
    yield shell("unitize", 1000, "sentences", lambda n: [*chain, f"--input={inputs.write('x', inputs.sentences(n))}"])
    yield python("`text_to_units()`", 1000, "sentences", with_model(unitize, "text_to_unit"), inputs.sentences)
    yield shell("encode", 3, "calls of 2 to 18 s", lambda n: [*encoding, f"--input={inputs.calls(n)}"])
    yield python(
        "`.features()` encoder",
        3,
        "calls of 2 to 18 s",
        lambda: each(unitjax.load_encoder(ENCODER).features),
        lambda n: sorted(inputs.calls(n).iterdir()),
    )
    yield shell("vocode", 100, "dialogues", lambda n: [*voice, records(inputs.low_units(n))])
    yield python("`.vocode()`", 100, "dialogues", lambda: each(unitjax.load_vocoder(VOCODER).vocode), inputs.low_units)


def seconds(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def empty_caches():
    for path in Path("cache/compiled").iterdir():
        path.unlink()
    jax.clear_caches()
    compilations.clear()


def measure(case):
    cells = []
    for size in (1, 10 * case.usual):
        work = case.prepare(size)
        empty_caches()
        (cold, _), (warm, peak) = seconds(work), seconds(work)
        cells.append(f"{cold:.1f} / {warm:.2f}")
    programs, work = len(compilations), case.prepare(case.usual)
    usual = min(seconds(work)[0] for _ in range(2))
    extras = ("-", f"{peak:.2f}") if peak else (programs, "-")
    return case.title, f"{case.usual:,} {case.what}", cells[0], f"{usual:.2f}", cells[1], *extras


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def train_all():
    print_row("Task", "`train --help`, s", "`train`, s", "`convert`, s", "`load()`, s")
    print_row(*["---"] * 5)
    for task in (task for task in BUILT_IN if not Path(task).exists()):
        config = f"--config={task.replace('dialogue', 'dgslm')}"
        steps = (
            functools.partial(command, "train", config, "--help"),
            functools.partial(command, "train", config, f"--workdir={task}"),
            functools.partial(command, "convert", f"--checkpoint={task}", f"--output={task}-shared"),
            functools.partial(unitjax.load, task),
        )
        print_row(task, *(f"{seconds(step)[0]:.1f}" for step in steps))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--workdir", type=Path)
    arguments = parser.parse_args()
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **details: event.endswith("backend_compile_duration") and compilations.append(event)
    )
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(arguments.workdir or scratch):
        os.environ["UNITJAX_CACHE"] = str(Path("cache").resolve())
        train_all()
        print()
        print_row(*COLUMNS)
        print_row(*["---"] * len(COLUMNS))
        for case in (*(case for task in BUILT_IN for case in task_cases(task)), *other_cases()):
            if any(word in case.title for word in arguments.words):
                print_row(*measure(case))


if __name__ == "__main__":
    main()
