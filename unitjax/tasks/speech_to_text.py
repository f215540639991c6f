"""Speech to text: recognition and translation."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from unitjax import scoring
from unitjax.data.dictionary import Dictionary
from unitjax.data.speech import DataConfig
from unitjax.data.speech_config import SpeechConfig
from unitjax.interop.fairseq import FairseqCheckpoint
from unitjax.models.sequence_loss import LossConfig
from unitjax.models.transformer_config import SpeechModelConfig as ModelConfig
from unitjax.options import options
from unitjax.tasks.speech import TARGET_TABLE, SpeechTask
from unitjax.training.loop import TrainConfig
from unitjax.training.optimizer import OptimizerConfig


@options
class Config:
    task: ClassVar[str] = "speech_to_text"

    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    loss: LossConfig = dataclasses.field(default_factory=LossConfig)
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)


class SpeechToText(SpeechTask):
    Config, Settings = Config, SpeechConfig
    target_column, output_key = "tgt_text", "text"

    @classmethod
    def fairseq_dictionary(cls, checkpoint: FairseqCheckpoint, settings: SpeechConfig, data: Path | None) -> Dictionary:
        return checkpoint.dictionary(settings.vocab_filename or "dict.txt", data, TARGET_TABLE)

    def score(self, outputs: Sequence[str], references: Sequence[str], tokenizer: str | None) -> dict[str, Any]:
        wer, _ = scoring.error_rates(map(str.split, outputs), ([reference.split()] for reference in references))
        return {"wer": wer, **scoring.bleu(outputs, references, tokenizer or "13a")}
