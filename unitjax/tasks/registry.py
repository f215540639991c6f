"""The tasks, and the way from a path to a trained model of any of them."""

import importlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unitjax import runtime
from unitjax.errors import UserError
from unitjax.files import PathLike
from unitjax.interop.fairseq import FairseqCheckpoint
from unitjax.options import Kernel, Precision
from unitjax.training import checkpoints

if TYPE_CHECKING:
    from unitjax.tasks.base import Task
    from unitjax.training.loop import Outcome

log = logging.getLogger(__name__)


# Each is in NAME/task.py, which is imported when it is needed.
_CLASSES = {
    "dialogue": "Dialogue",
    "translation": "Translation",
    "speech_to_text": "SpeechToText",
    "speech_to_unit": "SpeechToUnit",
    "g2p": "GraphemeToPhoneme",
    "text_to_unit": "TextToUnit",
}


def find(name: str) -> type["Task"]:
    if name not in _CLASSES:
        raise UserError(f"This release has no task {name!r}. It has {', '.join(_CLASSES)}.")
    return getattr(importlib.import_module(f"unitjax.tasks.{name}.task"), _CLASSES[name])


def read_checkpoint(path: PathLike, data: PathLike | None = None) -> checkpoints.Checkpoint:
    """A run's latest checkpoint, one checkpoint, or a fairseq file whose dictionaries are beside it or in `data`."""
    local = Path(path).expanduser()
    if not local.is_file():
        return checkpoints.read(checkpoints.locate(path))
    checkpoint = FairseqCheckpoint(local)
    return find(checkpoint.task()).from_fairseq(checkpoint, Path(data).expanduser() if data else None)


def load(
    checkpoint: PathLike | Sequence[PathLike],
    data: PathLike | None = None,
    *,
    precision: Precision = "auto",
    attention_kernel: Kernel = "auto",
) -> Any:
    """Loads a run's latest checkpoint, one checkpoint or a fairseq `.pt` file, or a list of them as an ensemble.

    `data` is the folder of a `.pt` file's dictionaries and YAML files, if they are not beside it.
    """
    paths = [checkpoint] if isinstance(checkpoint, str | os.PathLike) else list(checkpoint)
    if not paths:
        raise UserError("Name at least one checkpoint.")
    _note_unused(data, paths)
    runtime.use_compile_cache()
    numerics = runtime.choose_numerics(precision, attention_kernel)
    members = [read_checkpoint(path, data) for path in paths]
    names = sorted({member.manifest["task"] for member in members})
    if len(names) > 1:
        raise UserError(f"An ensemble cannot mix the tasks {' and '.join(names)}.")
    return find(names[0]).load(members, numerics)


def fit(config: Any, workdir: PathLike) -> "Outcome":
    """Trains in `workdir`, going on from its latest checkpoint if it has one."""
    runtime.use_compile_cache()
    return find(config.task).train(config, workdir)


def export(checkpoint: PathLike, output: PathLike, *, data: PathLike | None = None, average: int | None = None) -> None:
    """Writes a model's weights, or the mean of a run's last `average` checkpoints, as a checkpoint of its own."""
    _note_unused(data, [checkpoint])
    if average:
        steps = checkpoints.saved_steps(checkpoints.locate(checkpoint) / checkpoints.FOLDER)
        if steps:  # an older one is there only as the best
            steps = steps[-checkpoints.read_manifest(steps[-1])["config"]["train"]["keep_interval_updates"] :]
        if len(steps) < average:
            raise UserError(
                f"{checkpoint} keeps {len(steps)} recent checkpoint(s), too few to average {average}. "
                "train.keep_interval_updates says how many a run keeps."
            )
        log.info("Averaging steps %s", ", ".join(step.name for step in steps[-average:]))
        model = checkpoints.average(steps[-average:])
    else:
        model = read_checkpoint(checkpoint, data)
    checkpoints.write(checkpoints.locate(output), find(model.manifest["task"]).for_sharing(model))


def _note_unused(data: PathLike | None, paths: Sequence[PathLike]) -> None:
    if data and all(Path(path).expanduser().is_dir() or checkpoints.is_remote(path) for path in paths):
        log.warning("data has no effect: %s holds its own dictionaries.", paths[0])
