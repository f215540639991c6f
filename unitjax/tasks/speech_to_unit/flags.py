"""The flags of speech to units in the commands."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from unitjax.core.options import options
from unitjax.data.preparation.options import SpeechPreparation
from unitjax.tasks.config import Commands
from unitjax.tasks.sequence_flags import SequenceEvaluation, SpeechGeneration


@options
class Preparation(SpeechPreparation):
    __doc__ = SpeechPreparation.__doc__

    def run(self, data: Path) -> Iterator[str]:
        from unitjax.data.formats.speech_config import SpeechToUnitConfig
        from unitjax.data.preparation.manifests import prepare_manifests

        return prepare_manifests(SpeechToUnitConfig, {"vocab_filename": "tgt_audio"}, data, **dataclasses.asdict(self))


COMMANDS = Commands(
    SpeechGeneration, SequenceEvaluation, Preparation, "utterances.tsv", ("--output=units.jsonl",), writes_records=True
)
