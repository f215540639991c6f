"""What every task is, and how one is trained."""

import abc
import dataclasses
import logging
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import jax

from unitjax import runtime
from unitjax.command_options import COMMANDS
from unitjax.data.dictionary import Dictionary
from unitjax.data.pipeline import Source
from unitjax.data.units import Units
from unitjax.errors import UserError
from unitjax.files import PathLike
from unitjax.interop.fairseq import FairseqCheckpoint
from unitjax.models.numerics import Numerics
from unitjax.models.parameters import Blueprint, Params
from unitjax.options import flatten
from unitjax.recipes import override
from unitjax.sharding import device_mesh, place
from unitjax.tasks import registry
from unitjax.training import loop
from unitjax.training.checkpoints import Checkpoint
from unitjax.training.run import Run, as_json
from unitjax.training.step import Evaluator

log = logging.getLogger(__name__)

Assets = dict[str, Any]  # plain JSON: all that a model needs besides its config and weights
Dictionaries = Mapping[str, Dictionary]

_PARENT = "train.finetune_from_model"
_TRAINING_BYTES = 16  # for a parameter, its gradient and its two moments, in float32
NOT_ARCHITECTURE = {"dropout", "attention_dropout", "activation_dropout", "var_pred_dropout", "checkpoint_activations"}
MAY_CHANGE = (
    loop.MAY_CHANGE
    | {f"model.{name}" for name in NOT_ARCHITECTURE}
    | {f"data.{name}" for name in ("path", "max_tokens", "max_sentences", "dataset_impl", "data_buffer_size")}
    | {"data.side_channels"}
)


class Training(NamedTuple):
    task: Any
    sources: Sequence[Source]  # used an epoch each
    validation: Source | None
    example: str  # a small file to try `generate` on


class Task(abc.ABC):
    """A config and its assets, made into a model and an objective (see `training.step.Objective`)."""

    Config: ClassVar[Any]
    blueprint: Blueprint
    pass_scale = 1  # see `loop.Job`

    def __init__(self, config: Any, assets: Assets, numerics: Numerics):
        self.config, self.assets, self.numerics = config, assets, numerics
        self.dictionaries = parse_dictionaries(assets)

    @classmethod
    def restore(cls, checkpoint: Checkpoint, numerics: Numerics) -> Self:
        task = cls(cls.Config(**checkpoint.manifest["config"]), checkpoint.manifest["assets"], numerics)
        task.blueprint.check(checkpoint.params, checkpoint.origin)
        return task

    @classmethod
    def train(cls, config: Any, workdir: PathLike) -> loop.Outcome:
        numerics = runtime.choose_numerics(config.train.precision, config.train.attention_kernel)
        with Run(workdir) as run:
            if run.saved and not config.train.finetune_from_model:  # a run remembers where it started
                config = override(config, {_PARENT: flatten(run.saved["config"])[_PARENT]})
            run.check_config(config, MAY_CHANGE)
            parent = cls._read_parent(config, run)
            task, training, validation, example = cls.for_training(config, numerics, run, parent)
            _check_memory(task.blueprint)
            if parent:
                task.adapt(parent)
                task.blueprint.check(parent.params, parent.origin)
            example_file = run.path / COMMANDS[config.task].example
            job = loop.Job(
                blueprint=task.blueprint,
                objective=task,
                training=training,
                validation=validation,
                manifest=manifest(config, task.assets),
                before_training=lambda: example_file.exists() or example_file.write_text(example, encoding="utf-8"),
                initial_params=parent.params if parent else None,
                prefetch=config.data.data_buffer_size,
                pass_scale=task.pass_scale,
            )
            return loop.fit(job, run, config.train, config.optimizer)

    @classmethod
    def _read_parent(cls, config: Any, run: Run) -> Checkpoint | None:
        """The model that a new run fine-tunes, which the config must describe."""
        if run.saved and config.train.finetune_from_model and not flatten(run.saved["config"])[_PARENT]:
            run.refuse(f"its checkpoint records no {_PARENT}")
        if run.saved or not config.train.finetune_from_model:
            return None
        languages = getattr(config.data, "source_lang", None), getattr(config.data, "target_lang", None)
        parent = registry.read_checkpoint(
            config.train.finetune_from_model, cls.dictionary_folder(config.data), languages
        )
        if (task := parent.manifest["task"]) != config.task:
            raise UserError(f"{parent.origin} is a {task} model, so {config.task} cannot start from it.")
        theirs, ours = (cls.architecture(each.model) for each in (cls.Config(**parent.manifest["config"]), config))
        free = NOT_ARCHITECTURE | {"max_source_positions", "max_target_positions"}
        if flags := [
            f"--config.model.{name}={','.join(map(str, value)) if isinstance(value, list) else value}"
            for name, value in theirs.items()
            if name not in free and value != ours[name]
        ]:
            raise UserError(f"{parent.origin} is another architecture. To start from it, add: {' '.join(flags)}")
        return parent

    def adapt(self, parent: Checkpoint) -> None:  # noqa: B027
        """Changes in place those weights of the parent that this model needs in another form."""

    @classmethod
    def dictionary_folder(cls, data: Any) -> PathLike | None:
        return data.path

    @classmethod
    def architecture(cls, model: Any) -> dict[str, Any]:
        """A model's options, in a form that is equal for equal models."""
        return as_json(model)

    @classmethod
    @abc.abstractmethod
    def for_training(cls, config: Any, numerics: Numerics, run: Run, parent: Checkpoint | None) -> Training:
        """Reads the data, in the symbols of the run's checkpoint or else of the parent."""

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
        changes |= {"data.path": config.data.path and "", _PARENT: None}
        return dataclasses.replace(
            checkpoint, manifest=manifest(override(config, changes), checkpoint.manifest["assets"])
        )


class RowTask(Task):
    """A task whose examples each take one row of a batch."""

    Model: ClassVar[type["TrainedModel"]]
    writes_units: ClassVar[bool] = False  # then it learns their identity from the data folder

    @classmethod
    @abc.abstractmethod
    def gather_assets(cls, config: Any, inherited: Assets | None) -> Assets:
        """From the data folder, but with the symbols of the `inherited` assets of a run or its parent."""

    @classmethod
    def inherit(cls, config: Any, parent: Assets) -> Assets:
        """What a new run keeps of the assets of the model that it fine-tunes."""
        return parent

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
    def for_training(cls, config: Any, numerics: Numerics, run: Run, parent: Checkpoint | None) -> Training:
        data, earlier = config.data, run.saved["assets"] if run.saved else None
        if data.path is None:
            log.info("Using a small generated corpus. Set data.path to use your own.")
        assets = cls.gather_assets(config, cls.inherit(config, parent.manifest["assets"]) if parent else earlier)
        identity = Units()
        if cls.writes_units:
            inherited, origin = (
                (parent.manifest["assets"], parent.origin) if parent else (earlier, f"the run in {run.path}")
            )
            identity = Units.for_training([data.root()], inherited, origin)
        assets = assets | identity.assets()  # which may know more than the run did
        if run.saved and (changed := _differences(run.saved["assets"] | identity.assets(), assets)):
            run.refuse(f"the data's settings differ in {changed[0]}")
        task = cls(config, assets, numerics)
        training, held_out = task.source(data, data.train_subset, training=True), data.valid_subset
        if held_out == type(data).valid_subset and not task.has_split(data, held_out):
            warn_no_validation(data.path)
            held_out = None
        validation = task.source(data, held_out, training=False) if held_out else None
        if validation:  # a bad file must not end the run just before its first save
            for batch in validation.plan:
                validation.examples.read(batch.indices, batch.width, 0)
        return Training(task, [training], validation, task.example_input(held_out or data.train_subset))


class TrainedModel:
    """A row task's weights on the devices."""

    def __init__(self, task: Any, checkpoint: Checkpoint):
        self.task, self.config, self.dictionaries = task, task.config, task.dictionaries
        if task.writes_units:
            self.units = Units.of_assets(task.assets)
        self._origin, self._mesh = checkpoint.origin, device_mesh()
        self._params: Params = place(task.blueprint.for_inference(checkpoint.params), self._mesh)
        self._evaluator = Evaluator(task, self._mesh)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._origin!r})"

    def _data(self, folder: PathLike | None, **changes: Any) -> Any:
        """The options of the data that was trained on, or the same for another folder."""
        if folder:
            changes["path"] = os.fspath(folder)
            if hasattr(self.config.data, "dataset_impl"):
                changes["dataset_impl"] = "auto"
        data = dataclasses.replace(self.config.data, **{name: x for name, x in changes.items() if x is not None})
        if self.task.writes_units:
            Units.in_folder(data.root()).check(self.units, data.root(), self._origin)
        return data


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


def warn_no_validation(folder: object) -> None:
    log.warning("%s has no valid split: nothing will be validated, and no checkpoint kept as the best.", folder)


def _check_memory(blueprint: Blueprint) -> None:
    """Refuses a model that cannot be trained in a CPU's memory, where the system would kill it without a word."""
    count = sum(math.prod(each.shape) for each in blueprint.shapes.values())
    needed = count * _TRAINING_BYTES / jax.process_count()
    if jax.default_backend() == "cpu" and needed > (memory := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
        raise UserError(
            f"Out of memory: training {count / 1e6:,.0f} M parameters takes at least {needed / 2**30:,.0f} GiB, "
            f"and this machine has {memory / 2**30:,.0f}. Choose a smaller model."
        )


def _differences(before: Assets, now: Assets) -> list[str]:
    old, new = flatten(before), flatten(now)
    return sorted(name for name in {*old, *new} if old.get(name) != new.get(name))
