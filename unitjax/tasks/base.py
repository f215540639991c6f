"""What every task is, and how one is trained."""

import abc
import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

from unitjax import runtime, tasks
from unitjax.command_options import COMMANDS
from unitjax.data.dictionary import Dictionary
from unitjax.data.pipeline import Source
from unitjax.errors import UserError
from unitjax.interop.fairseq import FairseqCheckpoint
from unitjax.models.numerics import Numerics
from unitjax.models.parameters import Blueprint, Params, for_inference
from unitjax.options import flatten
from unitjax.recipes import override
from unitjax.sharding import device_mesh, place
from unitjax.training import loop
from unitjax.training.checkpoints import Checkpoint
from unitjax.training.run import Run, as_json
from unitjax.training.step import Evaluator

log = logging.getLogger(__name__)

Assets = dict[str, Any]  # plain JSON: all that a model needs besides its config and weights
Dictionaries = Mapping[str, Dictionary]

NOT_ARCHITECTURE = {"dropout", "attention_dropout", "activation_dropout", "var_pred_dropout", "checkpoint_activations"}
MAY_CHANGE = (
    loop.MAY_CHANGE
    | {f"model.{name}" for name in NOT_ARCHITECTURE}
    | {f"data.{name}" for name in ("path", "max_tokens", "max_sentences", "dataset_impl", "data_buffer_size")}
)


class Task(abc.ABC):
    """A config and its assets, made into a model and an objective (see `training.step.Objective`)."""

    Config: ClassVar[Any]
    blueprint: Blueprint

    def __init__(self, config: Any, assets: Assets, numerics: Numerics):
        self.config, self.assets, self.numerics = config, assets, numerics
        self.dictionaries = parse_dictionaries(assets)

    @classmethod
    def restore(cls, checkpoint: Checkpoint, numerics: Numerics) -> Self:
        task = cls(cls.Config(**checkpoint.manifest["config"]), checkpoint.manifest["assets"], numerics)
        task.blueprint.check(checkpoint.params, checkpoint.origin)
        return task

    @classmethod
    @abc.abstractmethod
    def train(cls, config: Any, workdir: str | os.PathLike[str]) -> loop.Outcome: ...

    @classmethod
    @abc.abstractmethod
    def load(cls, checkpoints: Sequence[Checkpoint], numerics: Numerics) -> Any:
        """The model that users hold."""

    @classmethod
    def from_fairseq(cls, checkpoint: FairseqCheckpoint, data: Path | None) -> Checkpoint:
        raise UserError(f"fairseq has no {cls.Config.task} models.")

    @classmethod
    def converted(cls, checkpoint: FairseqCheckpoint, settings: Mapping[str, Any]) -> Any:
        try:
            return cls.Config(**settings)
        except UserError as error:
            raise UserError(f"{checkpoint.path}: {error}") from None

    @classmethod
    def for_sharing(cls, checkpoint: Checkpoint) -> Checkpoint:
        """Checks that the weights fit the config, and takes the author's paths out of it."""
        config = cls.restore(checkpoint, Numerics()).config
        paths = {name: value for name, value in flatten(as_json(config)).items() if name.startswith("data.")}
        changes: dict[str, Any] = {
            name: Path(value).name for name, value in paths.items() if isinstance(value, str) and "/" in value
        }
        changes |= {"data.path": config.data.path and "", "train.finetune_from_model": None}
        return dataclasses.replace(
            checkpoint, manifest=manifest(override(config, changes), checkpoint.manifest["assets"])
        )


class RowTask(Task):
    """A task whose examples each take one row of a batch."""

    Model: ClassVar[type["TrainedModel"]]
    pass_scale = 1

    @classmethod
    @abc.abstractmethod
    def gather_assets(cls, config: Any, inherited: Assets | None) -> Assets:
        """From the data folder, but with the symbols of the `inherited` assets of a run or its parent."""

    @abc.abstractmethod
    def has_split(self, data: Any, split: str) -> bool: ...

    @abc.abstractmethod
    def source(self, data: Any, split: str, *, training: bool) -> Source: ...

    @abc.abstractmethod
    def example_input(self, split: str) -> str:
        """A small file to try `generate` on."""

    @classmethod
    def load(cls, checkpoints: Sequence[Checkpoint], numerics: Numerics) -> Any:
        if len(checkpoints) > 1:
            raise UserError("Only dialogue models make an ensemble. convert --average merges the checkpoints of a run.")
        return cls.Model(cls.restore(checkpoints[0], numerics), checkpoints[0])

    @classmethod
    def train(cls, config: Any, workdir: str | os.PathLike[str]) -> loop.Outcome:
        data = config.data
        numerics = runtime.choose_numerics(config.train.precision, config.train.attention_kernel)
        if data.path is None:
            log.info("Using a small generated corpus. Set data.path to use your own.")
        with Run(workdir) as run:
            run.check_config(config, MAY_CHANGE)
            parent = None
            if config.train.finetune_from_model and not run.saved:
                parent = tasks.read_checkpoint(config.train.finetune_from_model, data.path)
                check_task(parent, config)
                check_architecture(
                    parent, as_json(cls.Config(**parent.manifest["config"]).model), as_json(config.model)
                )
            earlier = run.saved or (parent and parent.manifest)
            assets = cls.gather_assets(config, earlier["assets"] if earlier else None)
            if run.saved and (changed := _differences(run.saved["assets"], assets)):
                run.refuse(f"the data's settings differ in {changed[0]}")
            task: Any = cls(config, assets, numerics)
            if parent:
                task.blueprint.check(parent.params, parent.origin)

            training, held_out = task.source(data, data.train_subset, training=True), data.valid_subset
            if held_out == type(data).valid_subset and not task.has_split(data, held_out):
                warn_no_validation(data.path)
                held_out = None
            example = task.example_input(held_out or data.train_subset)
            job = loop.Job(
                blueprint=task.blueprint,
                objective=task,
                training=[training],
                validation=task.source(data, held_out, training=False) if held_out else None,
                manifest=manifest(config, assets),
                before_training=lambda: (run.path / COMMANDS[config.task].example).write_text(
                    example, encoding="utf-8"
                ),
                initial_params=parent.params if parent else None,
                prefetch=data.data_buffer_size,
                pass_scale=task.pass_scale,
            )
            return loop.fit(job, run, config.train, config.optimizer)


class TrainedModel:
    """A row task's weights on the devices."""

    def __init__(self, task: Any, checkpoint: Checkpoint):
        self.task, self.config, self.dictionaries = task, task.config, task.dictionaries
        self._origin, self._mesh = checkpoint.origin, device_mesh()
        self._params: Params = place(for_inference(checkpoint.params, task.numerics.dtype), self._mesh)
        self._evaluator = Evaluator(task, self._mesh)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._origin!r})"

    def _data(self, folder: str | os.PathLike[str] | None, **changes: Any) -> Any:
        """The options of the data that was trained on, or the same for another folder."""
        if folder:
            changes["path"] = os.fspath(folder)
            if hasattr(self.config.data, "dataset_impl"):
                changes["dataset_impl"] = "auto"
        return dataclasses.replace(self.config.data, **{name: x for name, x in changes.items() if x is not None})


def as_list(inputs: Any) -> list[Any]:
    if isinstance(inputs, str | os.PathLike | Mapping):
        raise UserError("Pass a list of inputs, also for a single one.")
    return list(inputs)


def manifest(config: Any, assets: Assets) -> dict[str, Any]:
    return {"task": config.task, "config": as_json(config), "assets": assets}


def dictionary_assets(dictionaries: Dictionaries) -> Assets:
    return {"dictionaries": {name: dictionary.text() for name, dictionary in dictionaries.items()}}


def parse_dictionaries(assets: Assets) -> dict[str, Dictionary]:
    texts = sorted(assets.get("dictionaries", {}).items())
    return {name: Dictionary.parse(text.split("\n"), f"the checkpoint's {name} dictionary") for name, text in texts}


def check_task(parent: Checkpoint, config: Any) -> None:
    if parent.manifest["task"] != config.task:
        raise UserError(f"{parent.origin} is a {parent.manifest['task']} model, so {config.task} cannot start from it.")


def check_architecture(parent: Checkpoint, theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    free = NOT_ARCHITECTURE | {"max_source_positions", "max_target_positions"}
    if flags := [
        f"--config.model.{name}={','.join(map(str, value)) if isinstance(value, list) else value}"
        for name, value in theirs.items()
        if name not in free and value != ours[name]
    ]:
        raise UserError(f"{parent.origin} is another architecture. To start from it, add: {' '.join(flags)}")


def warn_no_validation(folder: object) -> None:
    log.warning("%s has no valid split: nothing will be validated, and no checkpoint kept as the best.", folder)


def _differences(before: Assets, now: Assets) -> list[str]:
    old, new = flatten(before), flatten(now)
    return sorted(name for name in {*old, *new} if old.get(name) != new.get(name))
