"""The objective and the batches that translation and the speech tasks share."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from flax import nnx
from jax import Array

from unitjax.backend.plain import Backend
from unitjax.data.batching.examples import Selection
from unitjax.data.batching.pipeline import Source
from unitjax.data.batching.plan import Order
from unitjax.data.batching.sequences import SequenceExamples, SequenceSplit
from unitjax.data.formats.multitask import AuxiliaryTask
from unitjax.data.formats.units import Units
from unitjax.models.encoder_decoder import EncoderDecoder
from unitjax.models.ensembles import mean_log_probs
from unitjax.models.layers.dropout import DropoutRng
from unitjax.models.losses import Inputs, Metrics, Stats
from unitjax.models.parameters import Params
from unitjax.models.sequence_loss import SequenceLoss
from unitjax.tasks.base import Assets, Step, Task
from unitjax.tasks.config import Data
from unitjax.tasks.sequence_config import SequenceConfig


class SequenceTask[C: SequenceConfig](Task[C]):
    """A task whose network is an encoder-decoder."""

    per_step = subsampling = 1
    max_len_a = 2.0
    writes_unknown = True
    blank_size = 0  # the length of an empty source
    auxiliary: Mapping[str, AuxiliaryTask] = {}

    subwords: str | None = None  # the kind that `decode` joins

    def __init__(self, config: C, assets: Assets, backend: Backend):
        super().__init__(config, assets, backend)
        self.prepare()
        self.criterion = SequenceLoss(config.loss, self.auxiliary)

    def prepare(self) -> None:
        """Sets up what depends on the assets, before the loss is made."""

    @abc.abstractmethod
    def build(self, rngs: nnx.Rngs) -> EncoderDecoder: ...

    @abc.abstractmethod
    def open(self, data: Data, split: str, *, training: bool) -> SequenceSplit:
        """Opens a split's sources and targets."""

    @abc.abstractmethod
    def score(self, outputs: Sequence[str], references: Sequence[str], tokenizer: str | None) -> Metrics:
        """Scores decoded outputs against their references. `tokenizer` is sacreBLEU's."""

    def encode(self, text: str) -> np.ndarray:
        return self.dictionaries["target"].encode(text.split())

    def decode(self, ids: np.ndarray) -> str:
        return self.dictionaries["target"].decode(ids)

    def opening(self, sources: Any, index: int) -> list[int]:
        """The ids, such as a language tag, that every output of this source begins with."""
        return []

    def sums(self, params: Params, batch: Inputs, rng: DropoutRng | None) -> Stats:
        logits, auxiliary = self.bind(params)(batch, rng)
        return self.criterion.sums(logits, auxiliary, batch, training=rng is not None)

    def ensemble_sums(self, networks: Sequence[EncoderDecoder], batch: Inputs) -> Stats:
        return self.criterion.sums(mean_log_probs([each(batch)[0] for each in networks]), {}, batch, training=False)

    def ensemble_traits(self) -> dict[str, object]:
        """The members are given the same batches, so they must read their input in the same way."""
        model, sides = self.config.model, {name: x for name, x in self.dictionaries.items() if "." not in name}
        reading = {
            name: self.assets.get(name)
            for name in self.assets.keys() - {"dictionaries", "tasks", *Units.of_assets(self.assets).assets()}
        }
        limits = model.max_source_positions, model.max_target_positions
        return {
            "dictionaries": sides,
            "the data's settings": reading | {"subwords": self.subwords},
            "subsampling or n_frames_per_step": (self.subsampling, self.per_step),
            "position limits": limits,
        }

    def counts(self, batch: Inputs) -> Stats:
        return self.criterion.counts(batch)

    def loss(self, sums: Stats, counts: Stats, step: Step = None) -> Array:
        return self.criterion.objective(sums, counts, step)

    def metrics(self, sums: Stats, counts: Stats) -> Metrics:
        return self.criterion.metrics(sums, counts)

    def select(self, split: SequenceSplit, *, skip: bool) -> Selection:
        """The examples that fit the model. The others are skipped with `skip`, and otherwise refused."""
        model, steps = self.config.model, -(-split.targets.sizes // self.per_step)
        faults = {
            "the source is empty or unreadable": split.sources.sizes < 1,
            f"the source is over max_source_positions, {model.max_source_positions}": (
                split.sources.sizes > model.max_source_positions
            ),
            f"the target is over max_target_positions, {model.max_target_positions}": steps
            > model.max_target_positions,
        }
        return Selection(split.lengths, faults, split.sources.place, skip=skip)

    def source(self, data: Data, split: str, *, training: bool) -> Source:
        examples = self.open(data, split, training=training)
        selection = self.select(examples, skip=training or data.skip_invalid_size_inputs_valid_test)
        order = examples.order if training else Order(by=examples.lengths)
        if not order.mix_batches and order.by is not None:
            selection.follow(order.by)
        plan = selection.plan(data, self.config.train.update_freq, order, training=training)
        return Source(SequenceExamples(examples, selection, self.per_step), plan)
