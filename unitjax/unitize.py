"""python -m unitjax.unitize"""

import dataclasses
from pathlib import Path

from tyro.conf import OmitArgPrefixes

from unitjax import cli
from unitjax.core.files import read_lines
from unitjax.core.options import options
from unitjax.core.outputs import writing_lines
from unitjax.tasks.text_to_unit.flags import ChainOptions


@options
class Arguments:
    """Turns sentences into units with a text-to-unit model, one line for each."""

    model: OmitArgPrefixes[cli.ModelArguments]
    input: Path
    """One sentence a line."""
    output: Path
    """Where to write the units, such as units/train.unitA."""
    lexicon: Path | None = None
    """A pronouncing dictionary. A word's first pronunciation is used."""
    g2p: str | None = None
    """A G2P checkpoint, for the words that the lexicon lacks."""
    data: str | None = None
    """The folder of a .pt file's dictionaries and YAML file, if they are not beside it."""
    chain: OmitArgPrefixes[ChainOptions] = dataclasses.field(default_factory=ChainOptions)


def main() -> None:
    arguments = cli.parse(Arguments, "unitize")
    with writing_lines(arguments.output, arguments.input) as write:
        from unitjax.tasks.chain import Chain

        g2p = None
        if arguments.g2p:
            g2p = dataclasses.replace(arguments.model, checkpoint=(arguments.g2p,)).load(None, "g2p")
        chain = Chain(arguments.model.load(arguments.data, "text_to_unit"), arguments.lexicon, g2p, arguments.chain)
        write(chain(read_lines(arguments.input), f"{arguments.input}, line"))


if __name__ == "__main__":
    cli.run(main)
