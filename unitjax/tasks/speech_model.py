"""A trained speech-to-text or speech-to-unit model, as `unitjax.load` returns it."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from unitjax.core.errors import UserError
from unitjax.core.files import json_line
from unitjax.data import speech
from unitjax.data.formats.manifest import Manifest
from unitjax.decode.options import SearchOptions
from unitjax.tasks.sequence_config import SpeechTaskConfig
from unitjax.tasks.sequence_flags import SpeechGeneration
from unitjax.tasks.sequence_model import Input, SequenceModel, numbered
from unitjax.tasks.speech import SpeechTask
from unitjax.tasks.trained_model import as_list


class SpeechModel(SequenceModel):
    """Turns speech into text or units.

    An input is a path, features [frame, feature], a waveform, or a dict of "audio" and other manifest columns.
    """

    task: SpeechTask
    config: SpeechTaskConfig

    def output_lines(self, path: Path, options: SpeechGeneration) -> Iterator[str]:
        single = path.suffix.lower() not in (".tsv", ".txt", ".csv", "")
        table = Manifest.of([{"id": path.stem, "audio": path}], "audio") if single else Manifest.read(path)
        results = self._run(self._in_language(table, options.target_lang), options, options.read_prefixes(len(table)))
        identity = self.units.record_entry() if self.task.writes_units else {}
        for name, hypotheses in zip(table.columns["id"], results, strict=True):
            for fields in numbered(hypotheses, options, self.task.output_key):
                yield json_line({"id": name} | fields | identity)

    def _sources(self, inputs: Sequence[Input], target_lang: str | None, options: SearchOptions) -> speech.Utterances:
        return self._in_language(Manifest.of(as_list(inputs), "audio"), target_lang)

    def _in_language(self, table: Manifest, language: str | None) -> speech.Utterances:
        if language and not self.task.tagged:
            raise UserError("target_lang has no effect: this model has no language tags.")
        chosen = {"tgt_lang": [language] * len(table)} if language else {}
        return self.task.utterances([dataclasses.replace(table, columns={**table.columns, **chosen})])
