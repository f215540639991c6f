"""python -m experiments.benchmark"""

import contextlib
import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Literal

import tyro

from experiments.benchmark import inputs
from experiments.benchmark.cases import SUITES

HERE = Path(__file__).resolve().parent
WEIGHTS = 6 * 12 * 512**2 + 4 * 4 * 512**2 + 504 * 512  # that each frame of each channel is multiplied by
ATTENTIONS = 10
SCRIPTS = {"task": "tasks", "audio": "audio"}
TASK_FOLDERS = ("multi30k", "cmudict", "speechlm", "phone2unit")


@dataclasses.dataclass
class Arguments:
    """Times unitjax, and fairseq in turn with it, on the same weights and inputs. Prints a Markdown table."""

    fairseq_python: Path | None = None
    """An interpreter that imports fairseq from a checkout, with its examples, and for the audio suite transformers."""
    units: Path | None = None
    """A folder whose train.unitA and train.unitB hold 500 k-means units; by default they are random."""
    corpus: Path | None = None
    """A folder of train and valid text for the preprocess row; by default the units."""
    suite: Literal["cpu", "gpu", "audio", "tasks"] = "cpu"
    """cpu and gpu time dGSLM, and audio the encoder and vocoder. tasks times the rest, and needs the folders below."""
    multi30k: Path | None = None
    """A run of experiments/multi30k.py, whose data folder is still there."""
    cmudict: Path | None = None
    """A run of experiments/cmudict.py, whose data folder is still there."""
    speechlm: Path | None = None
    """The SpeechLM folder of a checkout of microsoft/SpeechT5."""
    phone2unit: Path | None = None
    """Its sample of aligned phones and units."""
    only: tuple[str, ...] = ()
    """Names of the cases to run."""
    rounds: int = 3
    """Fresh processes for each side of each case."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"


def measure(python, side, kind, precision, settings):
    """Runs one side once. If it timed nothing itself, the whole process is what counts."""
    script = f"{side}_{SCRIPTS.get(kind.partition('_')[0], 'side')}.py"
    words = [python, HERE / script, kind, precision, json.dumps(settings)]
    with Path("log.txt").open("w") as log:
        start = time.perf_counter()
        process = subprocess.Popen(
            words, stdout=log, stderr=log, env=os.environ | {"UNITJAX_CACHE": str(Path("cache").resolve())}
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if status:
        sys.exit(f"{side} failed at {kind}:\n{Path('log.txt').read_text()[-3000:]}")
    result = {"seconds": [seconds], **json.loads(Path("result.json").read_text())}
    return result | {"bytes": result.get("device_bytes", usage.ru_maxrss * 1024), "precision": precision}


def operations(case):
    """The useful floating-point operations of a case: causal attention counts half, and recomputation not at all."""

    def forward(frames):
        return 2 * (2 * WEIGHTS * frames + ATTENTIONS * 2 * 512 * frames**2)

    settings = case.settings
    if case.kind == "train":
        return 3 * settings["rows"] * forward(settings["block"])
    if case.kind == "decode":
        beams = settings["beam"] or 1
        return sum(beams * forward(n + settings["frames"]) - (beams - 1) * forward(n) for n in settings["prompts"])
    return None


def run_case(case, arguments):
    shutil.rmtree("cache", ignore_errors=True)
    ours, theirs, cold = [], [], None
    precisions = case.fairseq_precisions if arguments.fairseq_python else ()
    if case.kind in ("generate", "evaluate"):
        cold = measure(sys.executable, "unitjax", case.kind, arguments.precision, case.settings)["seconds"][0]
    for _ in range(arguments.rounds):
        ours.append(measure(sys.executable, "unitjax", case.kind, arguments.precision, case.settings))
        if tries := [
            measure(arguments.fairseq_python, "fairseq", case.kind, each, case.settings) for each in precisions
        ]:
            theirs.append(min(tries, key=lambda result: median(result["seconds"])))
            precisions = (theirs[-1]["precision"],)
    return ours, theirs, cold or ours[0].get("first")


def table_row(case, ours, theirs, cold, rate):
    def seconds(results):
        return median(value for result in results for value in result["seconds"])

    def gigabytes(results):
        return f"{max(result['bytes'] for result in results) / 1e9:.2f}" if results else "-"

    work, notes = operations(case), ""
    if "mean_run" in ours[0]:
        notes = f" (runs of {ours[0]['mean_run']:.1f})"
    if "worst" in ours[0]:
        notes = f" (the worst took {max(result['worst'] for result in ours):.3f} s)"
    return [
        case.title + notes,
        f"{seconds(ours):.3g}",
        f"{seconds(theirs):.3g}" + " (bf16)" * (theirs[0]["precision"] == "bfloat16") if theirs else "-",
        f"**{seconds(theirs) / seconds(ours):.1f}x**" if theirs else "-",
        f"{cold:.1f}" if cold else "-",
        f"{gigabytes(ours)} / {gigabytes(theirs)}",
        f"{work / seconds(ours) / rate:.0%}" if work else "-",
    ]


def main(arguments):
    cases = [case for case in SUITES[arguments.suite] if case.name in arguments.only or not arguments.only]
    if unknown := set(arguments.only) - {case.name for case in cases}:
        sys.exit(f"No case {min(unknown)}; there are {', '.join(case.name for case in SUITES[arguments.suite])}.")
    units, corpus = inputs.read_units(arguments.units), arguments.corpus and arguments.corpus.resolve()
    links = {name: path.resolve() for name in TASK_FOLDERS if (path := getattr(arguments, name))}
    if arguments.suite == "tasks" and (missing := [name for name in TASK_FOLDERS if name not in links]):
        sys.exit(f"The tasks suite needs --{missing[0]}.")
    if not arguments.fairseq_python and (needy := {"vocode", "speak"} & {case.name for case in cases}):
        sys.exit(f"The case {min(needy)} takes its weights from fairseq, so it needs --fairseq-python.")
    arguments.fairseq_python = arguments.fairseq_python and arguments.fairseq_python.absolute()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if arguments.suite == "tasks":
            for name, path in links.items():
                Path(name).symlink_to(path)
            steps = ["unitjax task_data", "fairseq task_initialize", "unitjax task_weights"]
        elif arguments.suite == "audio":
            steps = ["unitjax audio_data", "fairseq audio_initialize"]
        else:
            inputs.write_data(units)
            Path("corpus").symlink_to(corpus or "text")
            steps = ["fairseq initialize", "unitjax make_model", "fairseq make_model"]
        for side, kind in map(str.split, steps):
            if python := sys.executable if side == "unitjax" else arguments.fairseq_python:
                measure(python, side, kind, "float32", {})
        machine = measure(sys.executable, "unitjax", "product_rate", arguments.precision, {})
        print(f"{machine['device']}, {os.cpu_count()} cores: {machine['rate'] / 1e9:,.0f} GFLOP/s in a large product\n")
        print("| Work | unitjax, s | fairseq, s | Ratio | Cold, s | Peak GB, ours / theirs | Of the rate |")
        print("|---" * 7 + "|")
        for case in cases:
            inputs.write_prompts(units, case.settings.get("prompts", [case.settings.get("prompt", 1)]))
            print("|", " | ".join(table_row(case, *run_case(case, arguments), machine["rate"])), "|", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Arguments))
