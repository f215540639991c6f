"""python -m unitjax.preprocess"""

import dataclasses
from pathlib import Path

from unitjax import cli
from unitjax.data.prepare import prepare
from unitjax.options import Count, Natural, options


@options
class Arguments:
    """Binarises text files such as train.unitA into files that unitjax and fairseq both read."""

    data: Path
    """The folder of SPLIT.CHANNEL text files."""
    destdir: Path
    """Where to write the binaries and dictionaries."""
    splits: tuple[str, ...] | None = None
    """By default train, and valid and test if they are there. A new dictionary counts the first."""
    channels: tuple[str, ...] | None = None
    """By default all that the first split has."""
    srcdict: Path | None = None
    """Use this dictionary for every channel, instead of making one."""
    threshold: Natural = 0
    """Leave out of a new dictionary the symbols that are rarer than this."""
    nwords: Count | None = None
    """Keep this many symbols in a new dictionary, the four special ones included."""
    padding_factor: Count = 8
    """Fill a new dictionary up to a multiple of this."""


def main() -> None:
    arguments = cli.parse(Arguments, "preprocess")
    for shard in prepare(**dataclasses.asdict(arguments)):
        lines = len(shard.file.sizes)
        print(f"{shard.origin}: {lines:,} lines, {len(shard.file.stored) - lines:,} units")
    print(f"Wrote {arguments.destdir}")


if __name__ == "__main__":
    cli.run(main)
