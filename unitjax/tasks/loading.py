"""Loads the trained models of any task, and exports checkpoints for sharing."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from unitjax.backend import runtime
from unitjax.backend.plain import Backend
from unitjax.core.errors import UserError
from unitjax.core.files import PathLike
from unitjax.core.options import Kernel, Precision, override
from unitjax.interop import fairseq_export
from unitjax.interop.fairseq import FairseqCheckpoint, Languages
from unitjax.tasks import registry
from unitjax.tasks.base import Task
from unitjax.tasks.dictionary_check import check_dictionaries
from unitjax.tasks.trained_model import TrainedModel
from unitjax.training import checkpoints, sharing
from unitjax.training.checkpoints import Checkpoint
from unitjax.training.run import as_json

if TYPE_CHECKING:
    from unitjax.tasks.any_model import AnyModel

log = logging.getLogger(__name__)

ORIGINS = ("train.finetune_from_model", "train.load_pretrained_encoder_from")


def read_checkpoint(path: PathLike, data: PathLike | None = None, languages: Languages = (None, None)) -> Checkpoint:
    """A run's best step, one checkpoint, a shared model, or a .pt file with its dictionaries beside it or in `data`.

    `languages` settle the direction of a fairseq translation model that records none.
    """
    local = Path(path).expanduser()
    if not local.is_file():
        return sharing.read_model(path)
    checkpoint = FairseqCheckpoint(local, languages)
    return registry.find(checkpoint.task()).task.from_fairseq(checkpoint, Path(data).expanduser() if data else None)


def load(
    checkpoint: PathLike | Sequence[PathLike],
    data: PathLike | None = None,
    *,
    source_lang: str | None = None,
    target_lang: str | None = None,
    precision: Precision = "auto",
    attention_kernel: Kernel = "auto",
) -> "AnyModel":
    """Loads a run's best checkpoint, one checkpoint, a shared model or a fairseq `.pt` file. A list is an ensemble.

    A string such as "owner/name" is fetched from the Hugging Face hub.
    `data` is the folder of a `.pt` file's dictionaries and YAML files, if they are not beside it. `source_lang` and
    `target_lang` are the direction of a translation model whose `.pt` file does not record it.
    """
    paths = [checkpoint] if isinstance(checkpoint, str | os.PathLike) else list(checkpoint)
    model = load_model(paths, data, (source_lang, target_lang), precision, attention_kernel)
    _refuse_languages(model.config.task, (source_lang, target_lang))
    return cast("AnyModel", model)


def load_model(
    paths: Sequence[PathLike], data: PathLike | None, languages: Languages, precision: Precision, kernel: Kernel
) -> TrainedModel:
    """`load` for the commands, which learn only from the model whether `languages` are meant as its direction."""
    if not paths:
        raise UserError("Name at least one checkpoint.")
    _note_unused(data, paths)
    runtime.use_compile_cache()
    backend = runtime.choose_backend(precision, kernel)
    members = [read_checkpoint(path, data, languages) for path in paths]
    names = sorted({member.manifest["task"] for member in members})
    if len(names) > 1:
        raise UserError(f"An ensemble cannot mix the tasks {' and '.join(names)}.")
    task, model = _registration(members[0])
    task.check_direction(members[0], languages)
    return model([task.restore(member, backend) for member in members], members)


def export(
    checkpoint: PathLike,
    output: PathLike,
    *,
    data: PathLike | None = None,
    average: int | None = None,
    languages: Languages = (None, None),
) -> None:
    """Writes a model's weights, or the mean of a run's last `average` checkpoints, as a shared model or a .pt file."""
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
    task = _registration(model).task
    _refuse_languages(model.manifest["task"], languages)
    task.check_direction(model, languages)
    if (file := Path(checkpoint).expanduser()).is_file():  # once it is converted, nobody would suspect them
        check_dictionaries(task.restore(model, Backend()), model, Path(data or file.parent).expanduser())
    if Path(output).suffix.lower() != ".pt":
        return sharing.write_model(checkpoints.locate(output), _for_sharing(task, model))
    if checkpoints.is_remote(output):
        raise UserError("A .pt file is written to a local path.")
    if model.manifest["task"] not in registry.BUILT_IN:
        raise UserError(f"fairseq cannot express this model: {model.manifest['task']} is a task of your own.")
    fairseq_export.write(Path(output).expanduser(), task.restore(model, Backend()).to_fairseq(model.params))


def _registration(checkpoint: Checkpoint) -> registry.Registration:
    """The checkpoint's task, which must already be known: a file's content is never imported."""
    try:
        return registry.find(str(checkpoint.manifest["task"]))
    except UserError as error:
        needs = checkpoint.manifest.get("defined_by", "a task that is not built in")
        raise UserError(f"{checkpoint.origin} needs {needs!s:.200}. {error}") from None


def _for_sharing(kind: type[Task], checkpoint: Checkpoint) -> Checkpoint:
    """Checks that the weights fit the config, and takes the author's paths out of it."""
    task = kind.restore(checkpoint, Backend())
    data = {f"data.{name}": value for name, value in as_json(task.config.data).items()}
    changes: dict[str, object] = {name: Path(x).name for name, x in data.items() if isinstance(x, str) and "/" in x}
    model = {f"model.{name}": value for name, value in as_json(task.config.model).items() if isinstance(value, str)}
    changes |= {name: Path(x).name for name, x in model.items() if Path(x).expanduser().is_absolute()}
    changes |= {
        "data.path": task.config.data.path and "",
        "train.wandb_project": None,
        "train.evaluate_options": (),
    } | dict.fromkeys(ORIGINS)
    config, scores = as_json(override(task.config, changes)), checkpoint.manifest.get("validation", {})
    return dataclasses.replace(checkpoint, manifest=task.manifest() | {"config": config, "validation": scores})


def _refuse_languages(task: str, languages: Languages) -> None:
    if any(languages) and not registry.config_type(task).commands.has_direction:
        raise UserError(f"source_lang and target_lang are a translation model's direction, and this is a {task} model.")


def _note_unused(data: PathLike | None, paths: Sequence[PathLike]) -> None:
    if data and not any(Path(path).expanduser().is_file() for path in paths):
        log.warning("data has no effect: %s holds its own dictionaries.", paths[0])
