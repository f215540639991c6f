"""Orbax checkpoints. Each holds the weights and a manifest that describes the rest of the model in plain JSON."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint
from etils import epath
from orbax.checkpoint import v1 as ocp

from unitjax.errors import UserError
from unitjax.files import PathLike
from unitjax.models.parameters import Params
from unitjax.training.step import State

FORMAT_VERSION = 1
FOLDER = "checkpoints"
_METADATA = "_CHECKPOINT_METADATA"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A trained model on the host. The manifest has its "task", "config" and "assets", such as dictionaries."""

    origin: str
    manifest: dict[str, Any]
    params: Params


def locate(path: PathLike) -> epath.Path:
    """A local path made absolute, as Orbax needs, or a URL such as gs://bucket/run as it is."""
    return epath.Path(path if is_remote(path) else Path(path).expanduser().resolve())


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def saved_steps(run: epath.Path) -> list[epath.Path]:
    """A run's whole checkpoints, oldest first."""
    folder = run / FOLDER if (run / FOLDER).exists() else run
    return [folder / str(step) for step in sorted(orbax.checkpoint.utils.checkpoint_steps(folder))]


def read_manifest(path: epath.Path) -> dict[str, Any]:
    with _explaining(f"Cannot read the checkpoint {path}"):
        manifest: Any = ocp.checkpointables_metadata(path).custom_metadata
    if not isinstance(manifest, dict) or not {"format", "task", "config", "assets"} <= manifest.keys():
        raise UserError(f"{path} is damaged, or is not a unitjax checkpoint.")
    if manifest["format"] != FORMAT_VERSION:
        raise UserError(f"{path} has format {manifest['format']}, and this release reads {FORMAT_VERSION}. Upgrade it.")
    return manifest


def read(path: epath.Path) -> Checkpoint:
    """One checkpoint, or the latest of a run."""
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if not (path / _METADATA).exists():
        if not (steps := saved_steps(path)):
            raise UserError(f"{path} holds no checkpoint. Give a run's folder, one checkpoint in it, or a .pt file.")
        path = steps[-1]
    manifest = read_manifest(path)
    with _explaining(f"Cannot read the checkpoint {path}"):
        stored = ocp.metadata(path, checkpointable_name="params").metadata
        if stored is None:
            raise ValueError("its files are cut short, missing, or Git LFS pointers.")
        on_host = {name: np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape) for name, leaf in stored.items()}
        return Checkpoint(str(path), manifest, ocp.load(path, on_host, checkpointable_name="params"))


def write(path: epath.Path, checkpoint: Checkpoint) -> None:
    """A checkpoint with no optimizer state."""
    if path.exists():
        raise UserError(f"{path} already exists.")
    manifest = {name: checkpoint.manifest[name] for name in ("task", "config", "assets")} | {"format": FORMAT_VERSION}
    with _explaining(f"Cannot write {path}"):
        ocp.save_checkpointables(path, {"params": checkpoint.params}, custom_metadata=manifest)


def average(paths: Sequence[epath.Path]) -> Checkpoint:
    """The mean of some checkpoints of one run."""
    last = read(paths[-1])
    totals = {name: value.astype(np.float64) for name, value in last.params.items()}
    for path in paths[:-1]:
        for name, value in read(path).params.items():
            totals[name] += value
    return dataclasses.replace(last, params={name: (x / len(paths)).astype(np.float32) for name, x in totals.items()})


class Saver(contextlib.AbstractContextManager["Saver"]):
    """Saves a run in the background, and keeps its latest checkpoints and the one of lowest validation loss."""

    def __init__(self, run: epath.Path, keep: int):
        policies = ocp.training.preservation_policies
        best = policies.BestN(
            get_metric_fn=lambda metrics: metrics["loss"], reverse=True, n=1, keep_checkpoints_without_metrics=False
        )
        self._failure = f"Cannot save a checkpoint in {run}; the earlier ones are intact"
        with _explaining(f"Cannot use the checkpoints in {run}"):
            self._orbax = ocp.training.Checkpointer(
                run / FOLDER,
                preservation_policy=policies.AnyPreservationPolicy([policies.LatestN(keep), best]),
                cleanup_tmp_directories=True,
            )

    def save(self, step: int, state: State, manifest: dict[str, Any], loss: float | None) -> None:
        with _explaining(self._failure):
            self._orbax.save_checkpointables_async(
                step,
                {"params": state.params, "moments": state.moments},
                force=True,
                metrics=None if loss is None else {"loss": loss},
                custom_metadata=manifest | {"format": FORMAT_VERSION},
            )

    def restore(self, step: int, abstract: State) -> State:
        with _explaining(f"Cannot read checkpoint {step} in {self._orbax.directory}"):
            stored = self._orbax.load_checkpointables(step, {"params": abstract.params, "moments": abstract.moments})
        return State(jax.device_put(np.int32(step), abstract.step.sharding), **stored)

    def raise_if_failed(self) -> None:
        with _explaining(self._failure):
            if not self._orbax.is_saving_in_progress():
                self._orbax.wait()

    def best(self) -> epath.Path | None:
        scored: list[Any] = [checkpoint for checkpoint in self._orbax.checkpoints if checkpoint.metrics]
        return min(scored, key=lambda checkpoint: checkpoint.metrics["loss"]).path if scored else None

    def __exit__(self, *error: object) -> None:
        with _explaining(self._failure):
            self._orbax.close()


@contextlib.contextmanager
def _explaining(problem: str) -> Iterator[None]:
    """Orbax and TensorStore report a full disk or a damaged file under many types, and at great length."""
    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise UserError(f"{problem}: {str(cause).partition(' [')[0]:.400}") from error
