"""python -m unitjax.evaluate"""

import dataclasses
import json

from tyro.conf import OmitArgPrefixes

from unitjax import cli
from unitjax.data.blocks import BreakMode
from unitjax.hosts import Hosts
from unitjax.options import Count, Natural, options


@options
class Arguments:
    """Prints a model's metrics on a split as one JSON object."""

    model: OmitArgPrefixes[cli.ModelArguments]
    data: str | None = None
    """The data folder; by default the one that the run trained on."""
    split: str = "valid"
    """The split to evaluate."""
    context_window: Natural = 0
    """Unscored frames of context before each block. Blocks shrink if they must, to fit the model."""
    tokens_per_sample: Count | None = None
    """Frames in a block; by default as in training."""
    sample_break_mode: BreakMode | None = None
    """Where blocks are cut; by default as in training."""
    skip_invalid_size_inputs_valid_test: bool = False
    """Skip and count blocks over the position limit, instead of refusing them."""
    max_tokens: Count | None = None
    """Frames in one pass, over all devices."""
    hosts: OmitArgPrefixes[Hosts] = dataclasses.field(default_factory=Hosts)


def main() -> None:
    arguments = cli.parse(Arguments, "evaluate")
    leader = arguments.hosts.join()
    names = (
        "context_window",
        "max_tokens",
        "tokens_per_sample",
        "sample_break_mode",
        "skip_invalid_size_inputs_valid_test",
    )
    settings = {name: value for name in names if (value := getattr(arguments, name))}
    metrics = arguments.model.load(arguments.data).evaluate(arguments.data, arguments.split, **settings)
    if leader:
        print(json.dumps(metrics))


if __name__ == "__main__":
    cli.run(main)
