"""The base classes of the tasks' configs. Configs and flags import no JAX, so that --help is answered at once."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from unitjax.core.options import options
from unitjax.training.config import OptimizerConfig, TrainConfig

Data = Any  # the `data` group of a config, whose class each task chooses


def validation_splits(data: Data) -> list[str]:
    """The names in `valid_subset`, which has commas between them."""
    return list(dict.fromkeys(filter(None, map(str.strip, (data.valid_subset or "").split(",")))))


class Preparation(Protocol):
    """The flags of a task's `preprocess`."""

    def run(self, data: Path) -> Iterable[str]:
        """Prepares the folder, and gives the lines of a report."""


@options
class NoFlags:
    """This task has no options of its own."""


class Commands(NamedTuple):
    """A task's part in the commands: its dataclasses of flags, and what `train` suggests trying."""

    generate: type = NoFlags
    evaluate: type = NoFlags
    preprocess: type[Preparation] | None = None
    example: str = "inputs.txt"  # the file that a run writes, to try `generate` on
    trial: tuple[str, ...] = ("--output=outputs.txt",)  # the other flags for that
    writes_records: bool = False  # of units, which a vocoder can speak
    has_direction: bool = False  # so that a fairseq file may need source_lang and target_lang


@options
class TaskConfig:
    """Groups of options. A task's subclass names it, declares `data` and `model`, and may add groups such as `loss`."""

    task: ClassVar[str]
    commands: ClassVar[Commands] = Commands()

    data: Data
    model: Any
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)
