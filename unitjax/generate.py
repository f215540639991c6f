"""python -m unitjax.generate"""

import dataclasses
from pathlib import Path

from tyro.conf import OmitArgPrefixes

from unitjax import cli
from unitjax.files import writing_lines
from unitjax.hosts import Hosts
from unitjax.options import options


@options
class Arguments:
    """Runs a model on a file of inputs. The other options depend on its task: --task=NAME --help lists them."""

    model: OmitArgPrefixes[cli.ModelArguments]
    input: Path
    """The prompts, sentences, words or manifest to read."""
    output: Path
    """Where to write the results, in the order of the input."""
    data: str | None = None
    """The folder of a .pt file's dictionaries and YAML files, if they are not beside it."""
    hosts: OmitArgPrefixes[Hosts] = dataclasses.field(default_factory=Hosts)


def main() -> None:
    arguments = cli.parse_common(Arguments, "generate")
    leader = arguments.hosts.join()
    with writing_lines(arguments.output, arguments.input, keep=leader) as write:
        model = arguments.model.load(arguments.data)
        write(model.output_lines(arguments.input, cli.parse_for_task(Arguments, "generate", model.config.task)))


if __name__ == "__main__":
    cli.run(main)
