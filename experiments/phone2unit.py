"""python -m experiments.phone2unit --sample=DIR

Trains text to units on 90 of SpeechLM's 99 sample rows, and compares it with tables by phone on the other nine.
"""

import dataclasses
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import tyro

import unitjax
from unitjax.data.formats.manifest import Manifest


@dataclasses.dataclass
class Arguments:
    sample: Path
    """SpeechLM's dataset/LibriSpeech/fast_phone2unit folder."""
    workdir: Path = Path("runs/phone2unit")
    updates: int = 1200


def write_data(sample, folder):
    """Every eleventh row is held out."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("config.yaml", "dict.km.txt", "dict.phn.txt"):
        shutil.copyfile(sample / name, folder / name)
    header, *rows = (sample / "train_exmples.tsv").read_text().splitlines(keepends=True)
    (folder / "train.tsv").write_text(header + "".join(row for n, row in enumerate(rows, 1) if n % 11))
    (folder / "test.tsv").write_text(header + "".join(rows[10::11]))


def columns(table):
    return (np.concatenate(table.integers(name)) for name in ("tgt_text", "duration", "unit"))


def main(arguments):
    folder = arguments.workdir / "data"
    write_data(arguments.sample, folder)
    changes = {
        "data": {"path": str(folder), "valid_subset": None, "max_tokens": 2048},
        "model": {"encoder_layers": 2, "dropout": 0.3, "var_pred_dropout": 0.3},
        "optimizer": {"lr_scheduler": "polynomial_decay", "weight_decay": 0.1},
        "train.max_update": arguments.updates,
    }
    unitjax.fit(unitjax.load_config("text_to_unit", changes), arguments.workdir / "model")
    model, test = unitjax.load(arguments.workdir / "model"), Manifest.read(folder / "test.tsv")

    phones, durations, units = columns(Manifest.read(folder / "train.tsv"))
    seen = defaultdict(Counter)
    for phone, unit in zip(phones.repeat(durations), units, strict=True):
        seen[phone][unit] += 1
    mean = {phone: round(durations[phones == phone].mean()) for phone in set(phones)}

    phones, durations, units = columns(test)
    commonest = np.array([seen[phone].most_common(1)[0][0] for phone in phones]).repeat(durations)
    spoken = model.generate(list(test.column("tgt_text")))
    predicted = np.concatenate([np.array(each.duration.split()[:-1], int) for each in spoken])
    print("| | Unit accuracy, with true durations | Duration error, frames |\n|---|---|---|")
    for name, accuracy, guess in (
        ("Tables by phone", np.mean(commonest == units), np.array([mean[phone] for phone in phones])),
        ("Model", model.evaluate(split="test")["accuracy"], predicted),
    ):
        print(f"| {name} | {accuracy:.1%} | {np.abs(guess - durations).mean():.2f} |")


if __name__ == "__main__":
    main(tyro.cli(Arguments))
