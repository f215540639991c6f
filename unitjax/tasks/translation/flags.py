"""The flags of translation in the commands."""

from collections.abc import Iterator
from pathlib import Path

from unitjax.core.options import changed_values, options
from unitjax.data.preparation.options import PairPreparation
from unitjax.tasks.config import Commands
from unitjax.tasks.sequence_flags import SequenceEvaluation, SequenceGeneration


@options
class Preparation(PairPreparation):
    __doc__ = PairPreparation.__doc__

    def run(self, data: Path) -> Iterator[str]:
        from unitjax.data.preparation.binaries import prepare_pair, report

        return report(prepare_pair(data, **changed_values(self)), self.destdir)


COMMANDS = Commands(
    SequenceGeneration,
    SequenceEvaluation,
    Preparation,
    "sentences.txt",
    ("--output=translations.txt",),
    has_direction=True,
)
