"""The base class of tasks. A task defines its data, its network and its objective."""

import abc
import functools
import inspect
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import optax
from flax import nnx
from jax import Array

from unitjax.backend.plain import Backend
from unitjax.core.errors import UserError
from unitjax.core.files import PathLike
from unitjax.core.options import flatten
from unitjax.data.batching.pipeline import Source
from unitjax.data.formats.dictionary import Dictionary
from unitjax.data.formats.units import Units
from unitjax.interop.fairseq import FairseqCheckpoint, Languages
from unitjax.interop.fairseq_export import FairseqExport
from unitjax.models.layers.dropout import DropoutRng
from unitjax.models.losses import Inputs, Metrics, Stats
from unitjax.models.parameters import AbstractModel, Params
from unitjax.tasks.config import Data, TaskConfig, validation_splits
from unitjax.training.checkpoints import Checkpoint
from unitjax.training.optimizer import configured
from unitjax.training.run import Run, as_json

log = logging.getLogger(__name__)

Assets = dict[str, Any]  # plain JSON: all that a model needs besides its config and weights
Dictionaries = Mapping[str, Dictionary]
Step = Array | None  # the number of updates so far, or None in validation


class Training(NamedTuple):
    """A task together with the training and validation data of a run."""

    task: "Task"
    sources: Sequence[Source]  # training goes through them in turn, one for each epoch
    validation: Mapping[str, Source]  # by the split's name
    example: str  # a small file to try `generate` on


class Task[C: TaskConfig](abc.ABC):
    """Builds the network, the objective and the data sources from a config and its assets.

    The objective is sums and counts for each row, so that a gradient does not depend on how an update is split.
    """

    Config: ClassVar[type[C]]
    writes_units: ClassVar[bool] = False  # if so, checkpoints record which encoder made the data folder's units
    decoded_metrics: ClassVar[tuple[str, ...]] = ()  # those that its model's `evaluate` adds by decoding
    pass_scale = 1  # see `loop.Job`

    def __init__(self, config: C, assets: Assets, backend: Backend):
        self.config, self.assets, self.backend = config, assets, backend
        self.dictionaries = parse_dictionaries(assets)

    # The network and the objective.

    @abc.abstractmethod
    def build(self, rngs: nnx.Rngs) -> nnx.Module:
        """Creates the network with random weights."""

    @functools.cached_property
    def abstract_model(self) -> AbstractModel:
        return AbstractModel(self.build)

    def bind(self, params: Params) -> Any:
        """Returns the network that `build` makes, holding these parameters."""
        return self.abstract_model.bind(params)

    @abc.abstractmethod
    def counts(self, batch: Inputs) -> Stats:
        """For each row, the numbers that its sums are divided by. A row that only fills the shape counts 0."""

    @abc.abstractmethod
    def sums(self, params: Params, batch: Inputs, rng: DropoutRng | None) -> Stats:
        """For each row, the sums of its losses and metrics. There is an `rng` only in training."""

    @abc.abstractmethod
    def loss(self, sums: Stats, counts: Stats, step: Step = None) -> Array:
        """The loss from totals over rows, after `step` updates or else in validation. It must be linear in the sums."""

    @abc.abstractmethod
    def metrics(self, sums: Stats, counts: Stats) -> Metrics:
        """The numbers to log, from totals over rows. "frames" must be among them, as the amount of work."""

    def optimizer(self, schedule: optax.Schedule) -> optax.GradientTransformation:
        """The optimizer, which is given clipped gradients. `schedule` gives the config's learning rate at each step."""
        return configured(self.config.optimizer, schedule)

    def ensemble_traits(self) -> dict[str, object]:
        """The properties that all members of an ensemble must share, keyed by their names in error messages."""
        raise UserError(
            f"{self.config.task} models make no ensemble. convert --average merges the checkpoints of a run."
        )

    def ensemble_sums(self, networks: Sequence[Any], batch: Inputs) -> Stats:
        """`sums` for the mean of several networks' probabilities. A task with `ensemble_traits` defines it."""
        raise NotImplementedError

    # The data.

    @abc.abstractmethod
    def source(self, data: Data, split: str, *, training: bool) -> Source:
        """The examples of a split and their batch plan. `data` is the config's group, perhaps for another folder."""

    def has_split(self, data: Data, split: str) -> bool:
        return True

    def example_input(self, split: str) -> str:
        """A small file to try `generate` on, or nothing."""
        return ""

    @classmethod
    def gather_assets(cls, config: C, inherited: Assets | None) -> Assets:
        """Reads the assets from the data folder, but keeps the symbols `inherited` from a run or its parent."""
        return inherited or {}

    @classmethod
    def inherit(cls, config: C, parent: Assets) -> Assets:
        """Returns the assets that a new run keeps from the model that it fine-tunes."""
        return parent

    @classmethod
    def for_training(cls, config: C, backend: Backend, run: Run, parent: Checkpoint | None) -> Training:
        """Reads the data, in the symbols of the run's checkpoint or else of the parent."""
        data, earlier = config.data, run.saved["assets"] if run.saved else None
        assets = cls.gather_assets(config, cls.inherit(config, parent.manifest["assets"]) if parent else earlier)
        if data.path is None:
            log.info("Using a small generated corpus. Set data.path to use your own.")
        identity = Units()
        if cls.writes_units:
            inherited, origin = (
                (parent.manifest["assets"], parent.origin) if parent else (earlier, f"the run in {run.path}")
            )
            identity = Units.for_training([data.root()], inherited, origin)
        assets = assets | identity.assets()  # which may know more than the run did
        if run.saved and (changed := _differences(run.saved["assets"] | identity.assets(), assets)):
            run.refuse(f"the data's settings differ in {changed[0]}")
        task = cls(config, assets, backend)
        training, held_out = task.source(data, data.train_subset, training=True), validation_splits(data)
        if held_out == [type(data).valid_subset] and not task.has_split(data, held_out[0]):
            warn_no_validation(data.path)
            held_out = []
        validation = {split: task.source(data, split, training=False) for split in held_out}
        for source in validation.values():  # a bad file must not end the run just before its first save
            for batch in source.plan:
                source.examples.read(batch.indices, batch.width, 0)
        return Training(task, [training], validation, task.example_input([*held_out, data.train_subset][0]))

    # Checkpoints.

    @classmethod
    def restore(cls, checkpoint: Checkpoint, backend: Backend) -> Self:
        """Rebuilds the task of a checkpoint, and checks that the weights fit its network."""
        task = cls(cls.Config(**checkpoint.manifest["config"]), checkpoint.manifest["assets"], backend)
        task.abstract_model.check(checkpoint.params, checkpoint.origin)
        return task

    def adapt(self, parent: Checkpoint) -> None:
        """Changes in place those weights of the parent that this model needs in another form."""

    @classmethod
    def dictionary_folder(cls, data: Data) -> PathLike | None:
        return data.path

    @classmethod
    def architecture(cls, model: Any) -> dict[str, Any]:
        """A model's options, in a form that is equal for equal models."""
        return as_json(model)

    @classmethod
    def from_fairseq(cls, checkpoint: FairseqCheckpoint, data: Path | None) -> Checkpoint:
        """Converts a fairseq checkpoint, whose dictionaries are beside it or in `data`."""
        raise UserError(f"fairseq has no {cls.Config.task} models.")

    def to_fairseq(self, params: Params) -> FairseqExport:
        """The model with these weights in fairseq's terms."""
        raise UserError(f"fairseq cannot express this model: it has no {self.config.task} task.")

    @classmethod
    def converted(cls, checkpoint: FairseqCheckpoint, settings: Mapping[str, Any]) -> C:
        """The config made of the settings that were read from a fairseq checkpoint."""
        try:
            return cls.Config(**settings)
        except UserError as error:
            raise UserError(f"{checkpoint.path}: {error}") from None

    @classmethod
    def check_direction(cls, checkpoint: Checkpoint, languages: Languages) -> None:
        """Refuses a source_lang and target_lang that contradict the checkpoint, if the task has a direction."""

    def nll_and_symbols(self, metrics: Metrics) -> tuple[float, int]:
        """The NLL in `metrics` and how many symbols it chooses among, to notice a fairseq file's wrong dictionary."""
        return metrics["nll"], len(self.dictionaries["target"])

    def manifest(self) -> dict[str, Any]:
        """All that a checkpoint holds besides arrays. It says where a user's task is defined, only for messages."""
        stored, module = manifest(self.config, self.assets), inspect.getmodule(type(self))
        if not type(self).__module__.startswith("unitjax."):
            stored["defined_by"] = f"{type(self).__name__} in {Path(getattr(module, '__file__', 'a notebook')).name}"
        return stored


def manifest(config: TaskConfig, assets: Assets) -> dict[str, Any]:
    return {"task": config.task, "config": as_json(config), "assets": assets}


def dictionary_assets(dictionaries: Dictionaries) -> Assets:
    return {"dictionaries": {name: dictionary.text() for name, dictionary in dictionaries.items()}}


def parse_dictionaries(assets: Assets) -> dict[str, Dictionary]:
    texts = sorted(assets.get("dictionaries", {}).items())
    return {name: Dictionary.parse(text.split("\n"), f"the checkpoint's {name} dictionary") for name, text in texts}


def warn_no_validation(folder: object) -> None:
    log.warning("%s has no valid split: nothing will be validated, and no checkpoint kept as the best.", folder)


def _differences(before: Assets, now: Assets) -> list[str]:
    old, new = flatten(before), flatten(now)
    return sorted(name for name in {*old, *new} if old.get(name) != new.get(name))
