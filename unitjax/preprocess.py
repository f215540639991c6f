"""python -m unitjax.preprocess"""

from pathlib import Path

from unitjax import cli
from unitjax.core.options import options


@options
class Arguments:
    """Prepares a data folder for a task, by default dialogue. --task=NAME --help lists another's options."""

    data: Path
    """The folder of text files or manifests."""


def main() -> None:
    data, task = cli.parse_common(Arguments, "preprocess").data, cli.named_task()
    print(*cli.parse_for_task(Arguments, "preprocess", task).run(data), sep="\n")


if __name__ == "__main__":
    cli.run(main)
