"""python -m unitjax.turns"""

import dataclasses
import tempfile
from pathlib import Path

from tyro.conf import OmitArgPrefixes

from unitjax import cli
from unitjax.command_options import Continuations, Marks
from unitjax.errors import UserError, optional
from unitjax.options import changed_values, options


@options
class Arguments(cli.ModelArguments):
    """Prints turn-taking statistics of real dialogues and, with a checkpoint, of its continuations of them."""

    checkpoint: tuple[str, ...] = ()
    """A run's folder, one checkpoint in it, or a fairseq .pt file. Several, with commas, make an ensemble."""
    data: Path | None = None
    """A folder of units, by default the one trained on. With no checkpoint, also a file of records, or audio."""
    split: str = "valid"
    """The split of that folder."""
    output: Path | None = None
    """A folder for the table, the numbers and a figure."""
    silent_units: tuple[str, ...] | None = None
    """By default those that encode found."""
    speaker_files: Marks = ()
    """For audio with a file for each speaker: what tells their names apart, such as _A,_B."""
    continuations: OmitArgPrefixes[Continuations] = dataclasses.field(default_factory=Continuations)


def main() -> None:
    arguments = cli.parse(Arguments, "turns")
    from unitjax.tasks.dialogue.turn_report import compare_turns, describe_turns

    data, split, settings = arguments.data, arguments.split, changed_values(arguments.continuations)
    if arguments.output:  # what would fail after the work fails before it
        optional("matplotlib", "plots")
        arguments.output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=arguments.output).close()
    if arguments.checkpoint:
        if arguments.speaker_files:
            raise UserError("speaker_files is for audio, and a model continues units.")
        model = arguments.load_for(data, "dialogue")
        report = compare_turns(model, data, split, silent_units=arguments.silent_units, **settings)
    elif data is None:
        raise UserError("Give --data, --checkpoint or both.")
    elif unused := settings.keys() | (changed_values(arguments).keys() & {"precision", "attention_kernel"}):
        raise UserError(f"{min(unused)} has no effect without a checkpoint.")
    else:
        report = describe_turns(data, split, arguments.silent_units, arguments.speaker_files)
    print(report)
    if arguments.output:
        report.write(arguments.output)
        print(f"\nWrote turns.md, turns.json and turns.png in {arguments.output}")


if __name__ == "__main__":
    cli.run(main)
