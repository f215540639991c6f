"""The tasks, and the way from a path to a trained model of any of them."""

import importlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unitjax import runtime
from unitjax.data.pairs import Pair
from unitjax.errors import UserError
from unitjax.files import PathLike
from unitjax.interop.fairseq import FairseqCheckpoint, Languages
from unitjax.models.numerics import Numerics
from unitjax.options import Kernel, Precision
from unitjax.tasks.dictionary_check import check_dictionaries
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


def read_checkpoint(
    path: PathLike, data: PathLike | None = None, languages: Languages = (None, None)
) -> checkpoints.Checkpoint:
    """A run's best checkpoint, one checkpoint, or a fairseq file whose dictionaries are beside it or in `data`.

    `languages` settle the direction of a fairseq translation model that records none.
    """
    local = Path(path).expanduser()
    if not local.is_file():
        return checkpoints.read(checkpoints.locate(path))
    checkpoint = FairseqCheckpoint(local, languages)
    return find(checkpoint.task()).from_fairseq(checkpoint, Path(data).expanduser() if data else None)


def load(
    checkpoint: PathLike | Sequence[PathLike],
    data: PathLike | None = None,
    *,
    source_lang: str | None = None,
    target_lang: str | None = None,
    precision: Precision = "auto",
    attention_kernel: Kernel = "auto",
) -> Any:
    """Loads a run's best checkpoint, one checkpoint or a fairseq `.pt` file, or a list of them as an ensemble.

    `data` is the folder of a `.pt` file's dictionaries and YAML files, if they are not beside it. `source_lang` and
    `target_lang` are the direction of a translation model whose `.pt` file does not record it.
    """
    paths = [checkpoint] if isinstance(checkpoint, str | os.PathLike) else list(checkpoint)
    model = load_model(paths, data, (source_lang, target_lang), precision, attention_kernel)
    _refuse_languages(model.config.task, (source_lang, target_lang))
    return model


def load_model(
    paths: Sequence[PathLike], data: PathLike | None, languages: Languages, precision: Precision, kernel: Kernel
) -> Any:
    """`load` for the commands, which learn only from the model whether `languages` are meant as its direction."""
    if not paths:
        raise UserError("Name at least one checkpoint.")
    _note_unused(data, paths)
    runtime.use_compile_cache()
    numerics = runtime.choose_numerics(precision, kernel)
    members = [read_checkpoint(path, data, languages) for path in paths]
    names = sorted({member.manifest["task"] for member in members})
    if len(names) > 1:
        raise UserError(f"An ensemble cannot mix the tasks {' and '.join(names)}.")
    _check_direction(members[0], languages)
    return find(names[0]).load(members, numerics)


def fit(config: Any, workdir: PathLike) -> "Outcome":
    """Trains in `workdir`, going on from its latest checkpoint if it has one."""
    runtime.use_compile_cache()
    return find(config.task).train(config, workdir)


def export(
    checkpoint: PathLike,
    output: PathLike,
    *,
    data: PathLike | None = None,
    average: int | None = None,
    languages: Languages = (None, None),
) -> None:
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
        model = read_checkpoint(checkpoint, data, languages)
    task = find(model.manifest["task"])
    _refuse_languages(model.manifest["task"], languages)
    _check_direction(model, languages)
    if (file := Path(checkpoint).expanduser()).is_file():  # once it is converted, nobody would suspect them
        check_dictionaries(task.restore(model, Numerics()), model, Path(data or file.parent).expanduser())
    checkpoints.write(checkpoints.locate(output), task.for_sharing(model))


def _check_direction(checkpoint: checkpoints.Checkpoint, languages: Languages) -> None:
    if checkpoint.manifest["task"] == "translation":
        pair = Pair(*checkpoint.manifest["assets"]["languages"])
        if not pair.agrees_with(*languages):
            raise UserError(
                f"{checkpoint.origin} records that it translates {pair.source} to {pair.target}. "
                "Leave out source_lang and target_lang."
            )


def _refuse_languages(task: str, languages: Languages) -> None:
    if any(languages) and task != "translation":
        raise UserError(f"source_lang and target_lang are a translation model's direction, and this is a {task} model.")


def _note_unused(data: PathLike | None, paths: Sequence[PathLike]) -> None:
    if data and all(Path(path).expanduser().is_dir() or checkpoints.is_remote(path) for path in paths):
        log.warning("data has no effect: %s holds its own dictionaries.", paths[0])
