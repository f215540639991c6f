"""What speech to text adds to the shared speech task: its dictionary and scores."""

from collections.abc import Sequence
from pathlib import Path

from unitjax.analysis import scoring
from unitjax.core.errors import UserError
from unitjax.core.files import JsonObject
from unitjax.data.formats.dictionary import Dictionary
from unitjax.data.formats.speech_config import SpeechConfig
from unitjax.interop.fairseq import FairseqCheckpoint
from unitjax.models.losses import Metrics
from unitjax.tasks.speech import TARGET_TABLE, SpeechTask
from unitjax.tasks.speech_to_text import Config


class SpeechToText(SpeechTask[Config]):
    """Speech recognition or translation, scored by WER and BLEU."""

    Config, Settings = Config, SpeechConfig
    target_column, output_key = "tgt_text", "text"
    decoded_metrics = ("wer", "bleu")

    @classmethod
    def fairseq_dictionary(cls, checkpoint: FairseqCheckpoint, settings: SpeechConfig, data: Path | None) -> Dictionary:
        return checkpoint.dictionary(settings.vocab_filename or "dict.txt", data, TARGET_TABLE)

    def fairseq_task(self) -> tuple[JsonObject, Dictionary]:
        if "speaker_width" in self.assets:
            raise UserError("fairseq cannot express this model: its speech to text takes no speaker vectors.")
        return {"arch": "s2t_transformer", "task": "speech_to_text"}, self.dictionaries["target"]

    def score(self, outputs: Sequence[str], references: Sequence[str], tokenizer: str | None) -> Metrics:
        wer = scoring.word_error_rate(outputs, references)
        return {"wer": wer, **scoring.bleu(outputs, references, tokenizer or "13a")}
