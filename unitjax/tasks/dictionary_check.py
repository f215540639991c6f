"""Notices dictionaries that are not a .pt file's own. It does not record their order, so only the loss shows it."""

import dataclasses
import logging
import math
import re
from pathlib import Path

import numpy as np

from unitjax.backend.sharding import device_mesh, place
from unitjax.core.errors import UserError
from unitjax.data.batching.pipeline import Source
from unitjax.data.batching.plan import Batch, BatchPlan
from unitjax.tasks.base import Task
from unitjax.training.checkpoints import Checkpoint
from unitjax.training.step import Evaluator

log = logging.getLogger(__name__)

_SPLITS = ("valid", "dev", "test", "tst", "train")  # how their names begin, the ones that are quick to open first
_BATCHES = 4


def warn_if_guessing(origin: str, nll: float, symbols: int) -> None:
    """Warns of a .pt file whose loss is above that of a uniform guess among its symbols."""
    if nll > math.log(symbols) and Path(origin).is_file():
        log.warning("%s does worse than guessing. If it is trained, the dictionaries are not its own.", origin)


def check_dictionaries(task: Task, checkpoint: Checkpoint, folder: Path) -> None:
    """Scores a few batches of the first split in `folder` that can be read, if there is one."""
    stems = {re.split(r"\.(?=\D)", path.name)[0] for path in folder.glob("*")}
    problems = []
    for split in (stem for start in _SPLITS for stem in sorted(stems) if stem.startswith(start)):
        try:
            nll, symbols = _score(task, checkpoint, folder, split)
        except UserError as error:
            problems.append(error)
            continue
        log.info("The NLL on a sample of %s is %.3g; guessing gives %.3g.", folder / split, nll, math.log(symbols))
        return warn_if_guessing(checkpoint.origin, nll, symbols)
    log.warning("The dictionaries' order is not checked. %s", problems[0] if problems else f"{folder} has no data.")


def _score(task: Task, checkpoint: Checkpoint, folder: Path, split: str) -> tuple[float, int]:
    """The NLL, and the number of symbols that the model chooses among."""
    data = dataclasses.replace(task.config.data, path=str(folder), skip_invalid_size_inputs_valid_test=True)
    source = task.source(data, split, training=False)
    mesh, sample = device_mesh(), Source(source.examples, _Sample(source.plan))  # type: ignore[arg-type]
    return task.nll_and_symbols(Evaluator(task, mesh)(place(checkpoint.params, mesh), sample))


class _Sample:
    """A few batches of a plan. They have its commonest shape, so that one program is compiled."""

    def __init__(self, plan: BatchPlan):
        widths = np.array([batch.width for batch in plan])
        self._batches = [
            plan.batch(int(index)) for index in np.flatnonzero(widths == np.bincount(widths).argmax())[:_BATCHES]
        ]

    def __len__(self) -> int:
        return len(self._batches)

    def batch(self, index: int) -> Batch:
        return self._batches[index]
