"""The grapheme-to-phoneme task: its data, network and loss."""

import logging

from flax import nnx
from jaxtyping import Array, Float, Int

from unitjax.backend.plain import Backend
from unitjax.data.batching.pipeline import Source
from unitjax.data.batching.plan import Order
from unitjax.data.g2p import CtcExamples, DataConfig, Graphemes, Phonemes, check_alphabets, find_alphabets
from unitjax.models.conformer import CtcConformer
from unitjax.models.layers.dropout import DropoutRng
from unitjax.models.losses import Inputs, Metrics, Stats, ctc, ctc_errors
from unitjax.models.parameters import Params
from unitjax.tasks import g2p
from unitjax.tasks.base import Assets, Step, Task
from unitjax.tasks.config import validation_splits
from unitjax.tasks.g2p import Config

log = logging.getLogger(__name__)


class GraphemeToPhoneme(Task[Config]):
    """A Conformer that is trained with CTC to turn spellings into pronunciations."""

    Config = Config
    decoded_metrics = ("wer", "per")

    def __init__(self, config: g2p.Config, assets: Assets, backend: Backend):
        super().__init__(config, assets, backend)
        self.graphemes = Graphemes(config.data, assets["graphemes"], assets.get("normal_form"))
        self.phonemes = Phonemes(assets)

    def build(self, rngs: nnx.Rngs) -> CtcConformer:
        return CtcConformer(self.config.model, self.graphemes.size, self.phonemes.blank + 1, self.backend, rngs)

    @classmethod
    def gather_assets(cls, config: g2p.Config, inherited: Assets | None) -> Assets:
        data = config.data
        for split in set(validation_splits(data)) - {DataConfig.valid_subset}:
            data.check_held_out(split)
        if inherited and (data.grapheme_vocab or data.phoneme_vocab or data.phoneme_tokenizer != "auto"):
            log.info("The alphabets are those of the weights so far, not of the config's vocabularies.")
        return inherited or find_alphabets(data)

    def has_split(self, data: DataConfig, split: str) -> bool:
        return data.file(split) not in (None, data.file(data.train_subset))

    def source(self, data: DataConfig, split: str, *, training: bool) -> Source:
        repeat, passes = self.config.model.repeat, self.config.train.update_freq
        entries = data.entries(split)
        if training:
            check_alphabets(data, entries, self.graphemes, self.phonemes)
        examples = CtcExamples.of(entries, self.graphemes, self.phonemes, repeat, data.max_source_len)
        return Source(examples, examples.selection.plan(data, passes, Order(), training=training))

    def example_input(self, split: str) -> str:
        return "".join(f"{entry.graphemes}\n" for entry in self.config.data.entries(split)[:8])

    def logits(
        self, params: Params, batch: Inputs, rng: DropoutRng | None
    ) -> tuple[Float[Array, "B T V"], Int[Array, " B"]]:
        """Returns the CTC logits, and how many of their frames are valid in each row."""
        lengths = batch["source_lengths"]
        frames = (lengths - self.graphemes.closing).clip(0) * self.config.model.repeat
        return self.bind(params)(batch["source"], lengths, rng), frames

    def counts(self, batch: Inputs) -> Stats:
        return {"labels": batch["target_lengths"], "positions": batch["source_lengths"]}

    def sums(self, params: Params, batch: Inputs, rng: DropoutRng | None) -> Stats:
        inputs = (*self.logits(params, batch, rng), batch["target"], batch["target_lengths"], self.phonemes.blank)
        return {"loss": ctc(*inputs)[0]} | ({"errors": ctc_errors(*inputs)} if rng is None else {})

    def loss(self, sums: Stats, counts: Stats, step: Step = None) -> Array:
        return sums["loss"] / counts["labels"].clip(1)

    def metrics(self, sums: Stats, counts: Stats) -> Metrics:
        errors = {"error_rate": float(100 * sums["errors"] / max(counts["labels"], 1))} if "errors" in sums else {}
        return errors | {"frames": int(counts["positions"])}
