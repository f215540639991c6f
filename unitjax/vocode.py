"""python -m unitjax.vocode"""

from pathlib import Path

from tyro.conf import OmitArgPrefixes

from unitjax import cli
from unitjax.core.errors import UserError
from unitjax.core.options import options
from unitjax.data.records import read_unit_lines, with_folder_units


@options
class Arguments:
    """Turns units into audio with a unit HiFi-GAN: a WAV file for each line, with a channel for each speaker."""

    input: Path
    """Records such as generate writes, or plain lines of units."""
    output: Path
    """A folder or, for a single line, a .wav file."""
    voice: OmitArgPrefixes[cli.VocoderArguments]
    channels: tuple[str, ...] | None = None
    """The keys to speak, in order; by default those that start with unit."""


def main() -> None:
    arguments = cli.parse(Arguments, "vocode")
    if arguments.voice.vocoder is None:
        raise UserError("Name the vocoder's checkpoint with --vocoder.")
    records = with_folder_units(read_unit_lines(arguments.input), arguments.input)
    arguments.voice.load().write(records, arguments.output, arguments.channels, arguments.input)
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    cli.run(main)
