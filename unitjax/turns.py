"""python -m unitjax.turns"""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tyro.conf import OmitArgPrefixes

from unitjax import cli
from unitjax.core.errors import UserError
from unitjax.core.options import Marks, changed_values, options
from unitjax.tasks.dialogue.flags import Continuations

if TYPE_CHECKING:
    from unitjax.analysis.report import WrittenReport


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
    side_channels: tuple[str, ...] | None = None
    """The channels that are no speakers, such as pitchA,pitchB; by default those that the data or model declares."""
    speaker_files: Marks = ()
    """For audio with a file for each speaker: what tells their names apart, such as _A,_B."""
    predictions: bool = False
    """Score the model's predictions of who speaks next, instead of continuing dialogues."""
    continuations: OmitArgPrefixes[Continuations] = dataclasses.field(default_factory=Continuations)


def main() -> None:
    arguments = cli.parse(Arguments, "turns")
    if arguments.output is None:
        print(_report(arguments))
        return
    from unitjax.analysis.report import writing_report

    with writing_report(arguments.output) as write:
        print(report := _report(arguments))
        write(report)
    print(f"\nWrote turns.md, turns.json and turns.png in {arguments.output}")


def _report(arguments: Arguments) -> "WrittenReport":
    from unitjax.tasks.dialogue.turn_report import compare_turns, describe_turns, score_turn_predictions

    data, split, settings = arguments.data, arguments.split, changed_values(arguments.continuations)
    known: dict[str, Any] = {"silent_units": arguments.silent_units, "side_channels": arguments.side_channels}
    if arguments.checkpoint:
        if arguments.speaker_files:
            raise UserError("speaker_files is for audio, and a model continues units.")
        if arguments.predictions and (unused := settings.keys() - {"seed"}):
            raise UserError(f"{min(unused)} has no effect with predictions.")
        report = score_turn_predictions if arguments.predictions else compare_turns
        return report(arguments.load_for(data, "dialogue"), data, split, **known, **settings)
    if data is None:
        raise UserError("Give --data, --checkpoint or both.")
    if unused := settings.keys() | (
        changed_values(arguments).keys() & {"precision", "attention_kernel", "predictions"}
    ):
        raise UserError(f"{min(unused)} has no effect without a checkpoint.")
    return describe_turns(data, split, speakers=arguments.speaker_files, **known)


if __name__ == "__main__":
    cli.run(main)
