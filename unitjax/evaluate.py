"""python -m unitjax.evaluate"""

import dataclasses
import json

from tyro.conf import OmitArgPrefixes

from unitjax import cli
from unitjax.backend.hosts import Hosts
from unitjax.core.options import changed_values, options


@options
class Arguments:
    """Prints a model's metrics on a split as one JSON object. For a task's other options: --task=NAME --help."""

    model: OmitArgPrefixes[cli.ModelArguments]
    data: str | None = None
    """The data folder; by default the one that the run trained on."""
    split: str = "valid"
    """The split to evaluate. Several, with commas, get their metrics each under its name."""
    hosts: OmitArgPrefixes[Hosts] = dataclasses.field(default_factory=Hosts)


def main() -> None:
    arguments = cli.parse_common(Arguments, "evaluate")
    leader = arguments.hosts.join()
    model = arguments.model.load_for(arguments.data)
    settings = cli.parse_for_task(Arguments, "evaluate", model.config.task)
    first, *others = splits = [split.strip() for split in arguments.split.split(",")]
    metrics = {split: model.evaluate(arguments.data, split, **changed_values(settings)) for split in splits}
    if leader:
        print(json.dumps(metrics if others else metrics[first]))


if __name__ == "__main__":
    cli.run(main)
