"""Orbax checkpoints. Each holds the weights and a manifest that describes the rest of the model in plain JSON."""

import contextlib
import dataclasses
import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict
from orbax.checkpoint import v1 as ocp

from unitjax.core.errors import UserError
from unitjax.core.files import JsonObject, PathLike
from unitjax.interop.hub import WEIGHTS
from unitjax.models.parameters import Params
from unitjax.training.step import State

log = logging.getLogger(__name__)

FORMAT_VERSION = 2  # format 1 lacks some options and assets, whose defaults give its results, so it is read as it is
FOLDER = "checkpoints"
LATEST = "latest"  # RUN/latest names a run's latest step; there is no such file
_METADATA = "_CHECKPOINT_METADATA"
_RANK = "loss"  # holds the run's best_checkpoint_metric, negated if more of it is better
_STEP = re.compile(r"0|[1-9][0-9]*")
_UNFINISHED = ".orbax-checkpoint-tmp"
_PARTS = {_METADATA, "commit_success.txt", "metrics", "moments", "params"}


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A trained model on the host. The manifest has its "task", "config" and "assets", such as dictionaries."""

    origin: str
    manifest: JsonObject
    params: Params


def locate(path: PathLike) -> epath.Path:
    """A local path made absolute, as Orbax needs, or a URL such as gs://bucket/run as it is."""
    return epath.Path(path if is_remote(path) else Path(path).expanduser().resolve())


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def saved_steps(run: epath.Path) -> list[epath.Path]:
    """A run's whole checkpoints, oldest first. A folder with any name but a step's number is none of them."""
    return _steps_in(run / FOLDER if (run / FOLDER).exists() else run)


def _steps_in(folder: epath.Path) -> list[epath.Path]:
    numbered = [path for path in folder.iterdir() if _STEP.fullmatch(path.name)] if folder.is_dir() else []
    return sorted(filter(orbax.checkpoint.utils.is_checkpoint_finalized, numbered), key=lambda path: int(path.name))


def best_step(steps: Sequence[epath.Path]) -> epath.Path | None:
    """The checkpoint that validated best, the later of two equal ones, or None if none was validated."""
    ranks = {}
    for step in reversed(steps):
        with _explaining(f"Cannot read the validation loss of {step}"), contextlib.suppress(FileNotFoundError):
            ranks[step] = float(json.loads((step / "metrics/metrics").read_text())[_RANK])
    return min(ranks, key=ranks.__getitem__, default=None)


def _choose(path: epath.Path) -> tuple[epath.Path, str | None]:
    """The one checkpoint that a path means, and how to tell the user which step that is."""
    wants_latest = _means_latest(path)
    run = path.parent if wants_latest else path
    if not run.exists():
        raise UserError(f"{path} does not exist.")
    if not wants_latest and (path / _METADATA).exists():
        if _steps_in(path / FOLDER):
            log.warning("Reading %s itself. For the run that was trained inside it, give %s.", path, path / FOLDER)
        return path, f"step {path.name} of {path.parent}." if _STEP.fullmatch(path.name) else None
    if not (steps := saved_steps(run)):
        raise UserError(f"{run} holds no checkpoint. Give a run's folder, one checkpoint in it, or a .pt file.")
    best = None if wants_latest else best_step(steps)
    chosen = best or steps[-1]
    aside = f" For step {steps[-1].name}, give {run / LATEST}." if chosen != steps[-1] else ""
    return chosen, f"step {chosen.name} of {run}, its {'best' if best else 'latest'}.{aside}"


def _means_latest(path: epath.Path) -> bool:
    return path.name == LATEST and not path.exists() and bool(saved_steps(path.parent))


def is_shared(path: epath.Path) -> bool:
    """Whether a folder is a shared model, and not a run that holds such a file too."""
    return (path / WEIGHTS).exists() and not saved_steps(path)


def check_apart(path: epath.Path) -> None:
    """Refuses a place for a run or a checkpoint where it would hide other weights, or be deleted with them."""
    for folder in (path, *([] if is_remote(path) else path.parents)):
        if (folder / _METADATA).exists() or (folder == path and is_shared(path)):
            raise UserError(
                f"{folder} is a checkpoint, and nothing is written into one. Choose another folder; "
                "to train from its weights, name it in train.finetune_from_model."
            )
        if folder.name == FOLDER and any(map(saved_by_trainer, _steps_in(folder))):
            raise UserError(f"{folder} is where the run in {folder.parent} keeps its steps. Choose another folder.")
    if _means_latest(path):
        raise UserError(f"{path} is the name of the latest step of {path.parent}. Choose another folder.")


def saved_by_trainer(step: epath.Path) -> bool:
    """Whether a checkpoint can be resumed, as a converted one or another program's cannot."""
    try:
        return "batches" in json.loads((step / _METADATA).read_text())["custom_metadata"]
    except (OSError, ValueError, KeyError, TypeError):
        return False


def read_manifest(path: epath.Path) -> JsonObject:
    with _explaining(f"Cannot read the checkpoint {path}"):
        stored = ocp.checkpointables_metadata(path).custom_metadata
    return checked_manifest(stored, path)


def checked_manifest(manifest: Any, path: object) -> JsonObject:
    if not isinstance(manifest, dict) or not {"format", "task", "config", "assets"} <= manifest.keys():
        raise UserError(f"{path} is damaged, or is not a unitjax checkpoint.")
    if manifest["format"] not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has format {manifest['format']}, and this release reads up to {FORMAT_VERSION}. Upgrade it."
        )
    return manifest


def read(path: epath.Path) -> Checkpoint:
    """One checkpoint; of a run its best, or its latest if it never validated; and of RUN/latest its latest."""
    chosen, description = _choose(path)
    checkpoint = _read_step(chosen)
    if description:
        log.info("Read %s", description)
    return checkpoint


def _read_step(path: epath.Path) -> Checkpoint:
    manifest = read_manifest(path)
    with _explaining(f"Cannot read the checkpoint {path}"):
        stored = ocp.metadata(path, checkpointable_name="params").metadata
        if stored is None:
            raise ValueError("its files are cut short, missing, or Git LFS pointers.")
        on_host = {name: np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape) for name, leaf in stored.items()}
        return Checkpoint(str(path), manifest, ocp.load(path, on_host, checkpointable_name="params"))


def average(paths: Sequence[epath.Path]) -> Checkpoint:
    """The mean of some checkpoints of one run."""
    last = _read_step(paths[-1])
    totals = {name: value.astype(np.float64) for name, value in last.params.items()}
    for path in paths[:-1]:
        for name, value in _read_step(path).params.items():
            totals[name] += value
    mean = {name: (total / len(paths)).astype(np.float32) for name, total in totals.items()}
    return Checkpoint(last.origin, last.manifest | {"validation": {}}, mean)


class Saver(contextlib.AbstractContextManager["Saver"]):
    """Saves a run in the background, and keeps its latest checkpoints and the one of lowest rank."""

    def __init__(self, run: epath.Path, keep: int):
        policies = ocp.training.preservation_policies
        best = policies.BestN(
            get_metric_fn=lambda metrics: metrics[_RANK], reverse=True, n=1, keep_checkpoints_without_metrics=False
        )
        self._failure = f"Cannot save a checkpoint in {run}; the earlier ones are intact"
        with _explaining(f"Cannot use the checkpoints in {run}"):
            if jax.process_index() == 0:
                _remove_unfinished(run / FOLDER)
            self._orbax = ocp.training.Checkpointer(
                run / FOLDER,
                preservation_policy=policies.AnyPreservationPolicy(
                    [policies.LatestN(keep), best, _KeepWhatOthersWrote(run / FOLDER)]
                ),
            )

    def save(self, step: int, state: State, manifest: JsonObject, rank: float | None) -> None:
        with _explaining(self._failure):
            self._orbax.save_checkpointables_async(
                step,
                _stored(state),
                force=True,
                metrics=None if rank is None else {_RANK: rank},
                custom_metadata=manifest | {"format": FORMAT_VERSION, "loss_scale": float(state.loss_scale)},
            )

    def restore(self, step: int, abstract: State, loss_scale: float) -> State:
        with _explaining(f"Cannot read checkpoint {step} in {self._orbax.directory}"):
            stored = self._orbax.load_checkpointables(step, _stored(abstract))
        by_path = flatten_dict(stored.get("moments", {}))
        optimizer = jax.tree.map_with_path(lambda path, _: by_path[_names(path)], abstract.optimizer)
        scalars = jax.device_put((np.int32(step), np.float32(loss_scale)), abstract.step.sharding)
        return State(scalars[0], stored["params"], optimizer, scalars[1])

    def raise_if_failed(self) -> None:
        with _explaining(self._failure):
            if not self._orbax.is_saving_in_progress():
                self._orbax.wait()

    def __exit__(self, *error: object) -> None:
        with _explaining(self._failure):
            self._orbax.close()


def _stored(state: State) -> dict[str, Params]:
    """The parts of a checkpoint. The optimizer's arrays are kept in plain dicts, so that no class of it is recorded."""
    arrays = {_names(path): array for path, array in jax.tree.leaves_with_path(state.optimizer)}
    return {"params": state.params} | ({"moments": unflatten_dict(arrays)} if arrays else {})


def _names(path: jax.tree_util.KeyPath) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path) or ("state",)


@dataclasses.dataclass
class _KeepWhatOthersWrote(ocp.training.preservation_policies.PreservationPolicy):
    """Orbax takes every numbered folder for its own, and would delete it with all that it holds."""

    folder: epath.Path

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        return [not _is_disposable(self.folder / str(checkpoint.step)) for checkpoint in checkpoints]


def _is_disposable(step: epath.Path) -> bool:
    """Whether a folder holds only a trainer's checkpoint, or what a kill left of one."""
    if not is_remote(step) and Path(step).is_symlink():
        return False
    try:
        names = {path.name.removesuffix(_UNFINISHED) for path in step.iterdir() if not path.name.startswith(".")}
    except FileNotFoundError:  # still being written under another name, or just deleted by another host
        return True
    if names - _PARTS:
        return False
    whole = _METADATA in names and orbax.checkpoint.utils.is_checkpoint_finalized(step)
    return not whole or saved_by_trainer(step)


def _remove_unfinished(folder: epath.Path) -> None:
    """Deletes the saves that a kill cut short. On an object store Orbax's own cleaning takes every other folder too."""
    for path in list(folder.iterdir()) if folder.exists() else []:
        numbered = _STEP.fullmatch(path.name.removesuffix(_UNFINISHED))
        if numbered and orbax.checkpoint.utils.is_tmp_checkpoint(path) and _is_disposable(path):
            path.rmtree()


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
