"""python -m unitjax.generate"""

import contextlib
import dataclasses
import json
import os
from pathlib import Path

from tyro.conf import OmitArgPrefixes

from unitjax import cli
from unitjax.data.records import read_records
from unitjax.decode.options import DecodeOptions
from unitjax.errors import UserError
from unitjax.files import replacing
from unitjax.hosts import Hosts
from unitjax.options import Count, options


@options
class Arguments:
    """Continues dialogues, by sampling or by beam search."""

    model: OmitArgPrefixes[cli.ModelArguments]
    input: Path
    """Prompts, one record a line with a string of units for each channel. <unk> marks a frame to fill."""
    output: Path
    """Where to write the prompts with their new frames, as JSON lines."""
    data: str | None = None
    """The folder of a .pt file's dictionaries, if they are not beside it."""
    nbest: Count | None = None
    """Write this many hypotheses of the beam, each with its rank and score."""
    decoding: OmitArgPrefixes[DecodeOptions] = dataclasses.field(default_factory=DecodeOptions)
    hosts: OmitArgPrefixes[Hosts] = dataclasses.field(default_factory=Hosts)

    def __post_init__(self) -> None:
        if (self.nbest or 0) > (self.decoding.beam or 0):
            raise ValueError("nbest needs a beam at least as wide.")


def main() -> None:
    arguments = cli.parse(Arguments, "generate")
    leader = arguments.hosts.join()
    records = list(read_records(arguments.input))
    if not records:
        raise UserError(f"{arguments.input} holds no prompts.")
    if arguments.output.is_file() and arguments.output.samefile(arguments.input):
        raise UserError(f"The output would replace the prompts in {arguments.input}.")
    destination = replacing(arguments.output) if leader else contextlib.nullcontext(Path(os.devnull))
    # A lone surrogate in a passed-through key goes back out as the JSON escape that it came from.
    with destination as path, path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for record in arguments.model.load(arguments.data).generate(records, arguments.decoding, arguments.nbest):
            file.write(json.dumps(record, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    cli.run(main)
