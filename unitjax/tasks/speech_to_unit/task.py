"""What speech to units adds to the shared speech task: its dictionary and scores."""

from collections.abc import Sequence
from pathlib import Path

from unitjax.analysis import scoring
from unitjax.core.errors import UserError
from unitjax.core.files import JsonObject
from unitjax.data.formats.dictionary import SPECIALS, Dictionary
from unitjax.data.formats.speech_config import SpeechConfig, SpeechToUnitConfig
from unitjax.interop.fairseq import FairseqCheckpoint
from unitjax.models.losses import Metrics
from unitjax.tasks import speech_to_unit
from unitjax.tasks.base import Assets, parse_dictionaries
from unitjax.tasks.config import validation_splits
from unitjax.tasks.speech import TARGET_TABLE, SpeechTask
from unitjax.tasks.speech_to_unit import Config, DataConfig


class SpeechToUnit(SpeechTask[Config]):
    """Speech translation into discrete units, scored by unit error rate and BLEU."""

    Config, Settings = Config, SpeechToUnitConfig
    target_column, output_key = "tgt_audio", "unit"
    decoded_metrics = ("unit_error_rate", "exact", "bleu")
    writes_unknown, writes_units = False, True

    @classmethod
    def target_dictionary(cls, data: DataConfig, settings: SpeechConfig, folder: Path) -> Dictionary:
        if settings.vocab_filename and data.target_code_size:
            raise UserError("Leave out data.target_code_size: the YAML file's vocab_filename lists the units.")
        if settings.vocab_filename:
            return super().target_dictionary(data, settings, folder)
        if data.target_code_size:
            return Dictionary.of_units(data.target_code_size)
        splits = [data.train_subset, *filter(data.has, validation_splits(data))]
        rows = (units for table in data.manifests(",".join(splits)) for units in table.integers(cls.target_column))
        return Dictionary.of_units(max(int(units.max(initial=0)) for units in rows) + 1)

    @classmethod
    def inherit(cls, config: speech_to_unit.Config, parent: Assets) -> Assets:
        """Refuses another number of units: that is another codebook, whose numbers are unrelated to the parent's."""
        count = sum(symbol.isdecimal() for symbol in parse_dictionaries(parent)["target"].symbols)
        if config.data.target_code_size not in (None, count):
            raise UserError(
                f"data.target_code_size is {config.data.target_code_size}, but fine-tuning keeps its parent's "
                f"{count} units. Leave it out."
            )
        return super().inherit(config, parent)

    @classmethod
    def fairseq_dictionary(cls, checkpoint: FairseqCheckpoint, settings: SpeechConfig, data: Path | None) -> Dictionary:
        if settings.prepend_tgt_lang_tag_as_bos:  # only then does fairseq read the file
            return checkpoint.dictionary(settings.vocab_filename or "dict.txt", data, TARGET_TABLE)
        return Dictionary.of_units(checkpoint.shape(TARGET_TABLE, 0) - len(SPECIALS))

    def fairseq_task(self) -> tuple[JsonObject, Dictionary]:
        ours = self.dictionaries["target"]
        count = len(ours) - len(SPECIALS)
        theirs = ours if self.settings.prepend_tgt_lang_tag_as_bos else Dictionary.of_units(count)
        if set(theirs.symbols) != set(ours.symbols):
            raise UserError(f"fairseq cannot express this model: its symbols are not the units 0 to {count - 1}.")
        names = {"arch": "s2ut_transformer", "task": "speech_to_speech", "criterion": "speech_to_unit"}
        sizes = {"target_code_size": count, "speaker_embed_dim": self.assets.get("speaker_width")}
        return names | sizes | {"target_is_code": True, "eval_inference": False, "infer_target_lang": ""}, theirs

    def score(self, outputs: Sequence[str], references: Sequence[str], tokenizer: str | None) -> Metrics:
        units, wrong = scoring.error_rates(map(str.split, outputs), ([reference.split()] for reference in references))
        return {
            "unit_error_rate": units,
            "exact": 100 - wrong,
            **scoring.bleu(outputs, references, tokenizer or "none"),
        }
