"""Speech to discrete units (arXiv 2107.05604)."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from unitjax import scoring
from unitjax.data.dictionary import SPECIALS, Dictionary
from unitjax.data.speech import UnitDataConfig as DataConfig
from unitjax.data.speech_config import SpeechConfig, SpeechToUnitConfig
from unitjax.errors import UserError
from unitjax.interop.fairseq import FairseqCheckpoint
from unitjax.models.sequence_loss import LossConfig
from unitjax.models.transformer_config import UnitModelConfig as ModelConfig
from unitjax.options import options
from unitjax.tasks.speech import TARGET_TABLE, SpeechTask
from unitjax.training.loop import TrainConfig
from unitjax.training.optimizer import OptimizerConfig


@options
class Config:
    task: ClassVar[str] = "speech_to_unit"

    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    loss: LossConfig = dataclasses.field(default_factory=LossConfig)
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)


class SpeechToUnit(SpeechTask):
    Config, Settings = Config, SpeechToUnitConfig
    target_column, output_key = "tgt_audio", "unit"
    writes_unknown = False

    @classmethod
    def target_dictionary(cls, data: Any, settings: SpeechConfig, folder: Path) -> Dictionary:
        if settings.vocab_filename and data.target_code_size:
            raise UserError("Leave out data.target_code_size: the YAML file's vocab_filename lists the units.")
        if settings.vocab_filename:
            return super().target_dictionary(data, settings, folder)
        if data.target_code_size:
            return Dictionary.of_units(data.target_code_size)
        splits = [
            data.train_subset,
            *([data.valid_subset] if data.valid_subset and data.has(data.valid_subset) else []),
        ]
        rows = (units for table in data.manifests(",".join(splits)) for units in table.integers(cls.target_column))
        return Dictionary.of_units(max(int(units.max(initial=0)) for units in rows) + 1)

    @classmethod
    def fairseq_dictionary(cls, checkpoint: FairseqCheckpoint, settings: SpeechConfig, data: Path | None) -> Dictionary:
        if settings.prepend_tgt_lang_tag_as_bos:  # only then does fairseq read the file
            return checkpoint.dictionary(settings.vocab_filename or "dict.txt", data, TARGET_TABLE)
        return Dictionary.of_units(checkpoint.shape(TARGET_TABLE, 0) - len(SPECIALS))

    def score(self, outputs: Sequence[str], references: Sequence[str], tokenizer: str | None) -> dict[str, Any]:
        units, wrong = scoring.error_rates(map(str.split, outputs), ([reference.split()] for reference in references))
        return {
            "unit_error_rate": units,
            "exact": 100 - wrong,
            **scoring.bleu(outputs, references, tokenizer or "none"),
        }
