"""The base class of loaded models, which keeps the weights on the devices and evaluates them on a split."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from flax import nnx
from jax.sharding import NamedSharding

from unitjax.backend.sharding import EVERYWHERE, device_mesh, place
from unitjax.core.errors import UserError
from unitjax.core.files import PathLike
from unitjax.data.formats.units import Units
from unitjax.models.losses import Inputs, Metrics, Stats
from unitjax.models.parameters import Params
from unitjax.tasks.base import Task
from unitjax.tasks.config import Data, TaskConfig
from unitjax.training.checkpoints import Checkpoint
from unitjax.training.step import Evaluator


class TrainedModel:
    """One trained model, or an ensemble of several, as `unitjax.load` returns it.

    `task`, `config`, `params` and `network` are those of the first member.
    """

    task: Task
    config: TaskConfig

    def __init__(self, tasks: Sequence[Task], checkpoints: Sequence[Checkpoint]):
        members = list(zip(tasks, checkpoints, strict=True))
        if len(members) > 1:
            _check_ensemble(members)
        self.task, self.config, self.dictionaries = tasks[0], tasks[0].config, tasks[0].dictionaries
        self._tasks, self._origin, self._mesh = tasks, checkpoints[0].origin, device_mesh()
        self.origins = [each.origin for each in checkpoints]
        if self.task.writes_units:
            self.units = Units.agreed([(each.origin, Units.of_assets(task.assets)) for task, each in members])
        rounded = [task.abstract_model.for_inference(each.params) for task, each in members]
        self._member_params: list[Params] = place(rounded, self._mesh)
        self.params = self._member_params[0]
        self._evaluator = Evaluator(self.task, self._mesh, self._sums)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._origin!r})"

    @property
    def network(self) -> nnx.Module:
        """The Flax module with these weights, which `jax.jvp`, `jax.vmap` and the like take as an argument."""
        return self.task.bind(self.params)

    def evaluate(self, data: PathLike | None = None, split: str = "valid") -> Metrics:
        """The loss and metrics on a split of a data folder, by default the one that was trained on."""
        return self._evaluator(self._member_params, self.task.source(self._data(data), split, training=False))

    def replace_params(self, params: Params) -> None:
        """Takes other weights for the first member, from the host or the devices, and keeps what is compiled."""
        everywhere = NamedSharding(self._mesh, EVERYWHERE)
        # The decoders hold the same list.
        self.params = self._member_params[0] = jax.jit(
            self.task.abstract_model.for_inference, out_shardings=everywhere
        )(params)

    def check_options(self, options: Any) -> None:
        """Refuses, without any decoding, options of `evaluate` that cannot work with this model."""

    def output_lines(self, path: Path, options: Any) -> Iterator[str]:
        """What `generate` writes for a file of inputs. `options` are the task's flags for that command."""
        raise UserError(f"The {self.config.task} task has no generate: its model class must define output_lines.")

    def _networks(self, params: Sequence[Params]) -> list[Any]:
        """Binds each member's network to its parameters, inside a compiled program."""
        return [task.bind(own) for task, own in zip(self._tasks, params, strict=True)]

    def _sums(self, params: Sequence[Params], batch: Inputs, rng: None) -> Stats:
        if len(params) == 1:
            return self.task.sums(params[0], batch, None)
        return self.task.ensemble_sums(self._networks(params), batch)

    def _data(self, folder: PathLike | None, **changes: object) -> Data:
        """The data options of training with these changes, and pointed at `folder` if one is given."""
        if folder:
            elsewhere = {"dataset_impl": "auto"} if hasattr(self.config.data, "dataset_impl") else {}
            changes = elsewhere | changes | {"path": os.fspath(folder)}
        data = dataclasses.replace(self.config.data, **{name: x for name, x in changes.items() if x is not None})
        if self.task.writes_units and hasattr(data, "root"):
            Units.in_folder(data.root()).check(self.units, data.root(), self._origin)
        return data


def as_list[T](inputs: Iterable[T]) -> list[T]:
    """Refuses a single input, which would be taken apart into letters or keys."""
    if isinstance(inputs, str | os.PathLike | Mapping):
        raise UserError("Pass a list of inputs, also for a single one.")
    return list(inputs)


def _check_ensemble(members: Sequence[tuple[Task, Checkpoint]]) -> None:
    agreed: dict[str, object] = {}
    for task, checkpoint in members:
        for name, value in task.ensemble_traits().items():
            if agreed.setdefault(name, value) != value:
                raise UserError(f"{checkpoint.origin} cannot join the ensemble: it differs in {name}.")
