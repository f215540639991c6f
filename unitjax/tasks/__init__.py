"""The tasks, and the way from a path to a trained model of any of them."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unitjax import runtime
from unitjax.errors import UserError
from unitjax.interop.fairseq import FairseqCheckpoint
from unitjax.options import Kernel, Precision
from unitjax.training import checkpoints

if TYPE_CHECKING:
    from unitjax.tasks.dialogue_model import DialogueModel
    from unitjax.training.loop import Outcome

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def read_checkpoint(path: PathLike, data: PathLike | None = None) -> checkpoints.Checkpoint:
    """A run's latest checkpoint, one checkpoint, or a fairseq file whose dictionaries are beside it or in `data`."""
    from unitjax.tasks import dialogue

    local = Path(path).expanduser()
    if local.is_file():
        return dialogue.from_fairseq(FairseqCheckpoint(local), Path(data).expanduser() if data else None)
    checkpoint = checkpoints.read(checkpoints.locate(path))
    if checkpoint.manifest["task"] != dialogue.Config.task:
        raise UserError(f"{path} is of the task {checkpoint.manifest['task']}, which this release does not have.")
    return checkpoint


def load(
    checkpoint: PathLike | Sequence[PathLike],
    data: PathLike | None = None,
    *,
    precision: Precision = "auto",
    attention_kernel: Kernel = "auto",
) -> "DialogueModel":
    """Loads a run's latest checkpoint, one checkpoint or a fairseq `.pt` file, or a list of them as an ensemble.

    `data` is the folder of a `.pt` file's dictionaries, if they are not beside it.
    """
    from unitjax.tasks.dialogue_model import DialogueModel

    paths = [checkpoint] if isinstance(checkpoint, str | os.PathLike) else list(checkpoint)
    if not paths:
        raise UserError("Name at least one checkpoint.")
    runtime.use_compile_cache()
    numerics = runtime.choose_numerics(precision, attention_kernel)
    return DialogueModel([read_checkpoint(path, data) for path in paths], numerics)


def fit(config: Any, workdir: PathLike) -> "Outcome":
    """Trains in `workdir`, going on from its latest checkpoint if it has one."""
    from unitjax.tasks import dialogue

    runtime.use_compile_cache()
    return dialogue.train(config, workdir)


def export(checkpoint: PathLike, output: PathLike, *, data: PathLike | None = None, average: int | None = None) -> None:
    """Writes a model's weights, or the mean of a run's last `average` checkpoints, as a checkpoint of its own."""
    from unitjax.tasks import dialogue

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
    checkpoints.write(checkpoints.locate(output), dialogue.for_sharing(model))
