"""python -m unitjax.vocode"""

from pathlib import Path

from tyro.conf import OmitArgPrefixes

from unitjax import cli
from unitjax.audio.splits import read_split
from unitjax.core.errors import UserError
from unitjax.core.options import options, refuse_set
from unitjax.data.records import read_unit_lines, with_folder_units


@options
class Arguments:
    """Turns units into audio with a voice or a HiFi-GAN: a WAV file for each line, with a channel for each speaker."""

    input: Path
    """Records such as generate writes, plain lines of units, or a folder that encode wrote."""
    output: Path
    """A folder or, for a single line, a .wav file."""
    voice: OmitArgPrefixes[cli.VocoderArguments]
    channels: tuple[str, ...] | None = None
    """The keys to speak, in order; by default those that start with unit."""
    split: str = "valid"
    """The split to speak, of a folder."""


def main() -> None:
    arguments = cli.parse(Arguments, "vocode")
    if arguments.voice.vocoder is None:
        raise UserError("Name the vocoder's checkpoint with --vocoder.")
    if arguments.input.is_dir():
        records = read_split(arguments.input, arguments.split)
    else:
        refuse_set(arguments, ["split"], "is for a folder of units")
        records = with_folder_units(read_unit_lines(arguments.input), arguments.input)
    arguments.voice.load().write(records, arguments.output, arguments.channels, arguments.input)
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    cli.run(main)
