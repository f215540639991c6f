"""Inputs of any size and of mixed lengths for `interfaces`, made from the default configs' runs and data."""

import json
import shutil
from pathlib import Path

import numpy as np
import soundfile

from unitjax.data import generated
from unitjax.data.formats.manifest import Manifest
from unitjax.data.simulator import simulated_corpus
from unitjax.tasks.registry import config_type

CORPORA = {
    "dialogue": simulated_corpus,
    "translation": generated.language_pair,
    "speech_to_text": generated.speech,
    "speech_to_unit": generated.speech,
    "g2p": generated.lexicon,
    "text_to_unit": generated.aligned_units,
}


def write(path, lines):
    Path(path).write_text("".join(f"{line}\n" for line in lines))
    return path


def mixed(task, count):
    """The run's own examples, joined and cut to many lengths."""
    random, path = np.random.default_rng(count), Path(task, config_type(task).commands.example)
    if task == "dialogue":
        prompt = json.loads(path.read_text().splitlines()[0])
        return [{name: x.split()[:size] for name, x in prompt.items()} for size in random.integers(1, 128, count)]
    if task.startswith("speech"):
        pieces = [np.load(name) for name in Manifest.read(path).column("audio")]
    else:
        lines = Manifest.read(path).column("tgt_text") if path.suffix == ".tsv" else path.read_text().splitlines()
        pieces = [np.array(list(line) if task == "g2p" else line.split()) for line in lines]
    whole = np.concatenate(pieces)
    rows = (whole[start:][:size] for start, size in random.integers(1, 2 * len(whole) // len(pieces), (count, 2)))
    return list(rows) if task.startswith("speech") else [("" if task == "g2p" else " ").join(row) for row in rows]


def as_file(task, count):
    rows, name = mixed(task, count), config_type(task).commands.example
    if task.startswith("speech"):
        Path("features").mkdir(exist_ok=True)
        for index, row in enumerate(rows):
            np.save(f"features/{index}.npy", row)
        return write(name, ["id\taudio\tn_frames", *(f"{n}\tfeatures/{n}.npy\t{len(x)}" for n, x in enumerate(rows))])
    if task == "text_to_unit":
        return write(name, ["id\ttgt_text", *(f"{index}\t{row}" for index, row in enumerate(rows))])
    return write(name, map(json.dumps, rows) if task == "dialogue" else rows)


def held_out(task, copies):
    """The task's data folder, with its valid split several times over."""
    folder = Path(f"{task}-{copies}")
    if not folder.exists():
        for path in Path(shutil.copytree(CORPORA[task](), folder)).rglob("valid.*"):
            first, *rest = lines = path.read_text().splitlines()
            if path.suffix == ".tsv":
                write(path, [first, *(f"{copy}-{line}" for copy in range(copies) for line in rest)])
            else:
                write(path, lines * copies)
    return folder


def pairs(count):
    return [{"good": row["unitA"], "bad": row["unitA"][::-1]} for row in mixed("dialogue", count)]


def low_units(count):
    """For the small vocoder of the tests."""
    return [{name: [int(unit) % 10 for unit in x] for name, x in row.items()} for row in mixed("dialogue", count)]


def sentences(count):
    words = [line.split()[0] for line in (generated.lexicon() / "train.txt").read_text().splitlines()]
    random = np.random.default_rng(count)
    return [" ".join(random.choice(words, size)) for size in random.integers(1, 6, count)]


def calls(count):
    folder, random = Path(f"calls-{count}"), np.random.default_rng(count)
    folder.mkdir(exist_ok=True)
    for index, samples in enumerate(random.integers(2 * 16_000, 18 * 16_000, count)):
        soundfile.write(folder / f"{index}.wav", random.normal(0, 0.1, (samples, 2)), 16_000)
    return folder
