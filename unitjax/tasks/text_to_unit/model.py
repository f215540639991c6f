"""A trained text-to-unit model, as `unitjax.load` returns it."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Unpack

import numpy as np
from jaxtyping import Float, Int

from unitjax.backend import runtime
from unitjax.backend.sharding import AcrossRows
from unitjax.core.errors import UserError
from unitjax.core.files import PathLike, json_line
from unitjax.core.options import refuse_set
from unitjax.data.batching.collate import few_shapes, filled, stack
from unitjax.data.batching.plan import Batch
from unitjax.data.formats.dictionary import Dictionary
from unitjax.data.formats.json_lines import Record
from unitjax.data.formats.manifest import Manifest
from unitjax.data.text_to_unit import PhoneRows, Reader
from unitjax.models.losses import Metrics
from unitjax.tasks import keywords
from unitjax.tasks.dictionary_check import warn_if_guessing
from unitjax.tasks.text_to_unit import Config
from unitjax.tasks.text_to_unit.flags import Prosody, UnitEvaluation
from unitjax.tasks.text_to_unit.task import TextToUnit
from unitjax.tasks.trained_model import TrainedModel, as_list
from unitjax.training.checkpoints import Checkpoint

MAX_FRAMES = 2**15  # of one output: eleven minutes at 50 Hz
_ROWS_AT_ONCE = 1024  # whose phones' states wait on the host
_Encoded = tuple[Float[np.ndarray, "phones width"], Int[np.ndarray, " phones"]]  # states and durations


class Spoken(NamedTuple):
    """The units generated for one input, and the durations in frames that they follow."""

    unit: str
    duration: str  # of each phone, and last of the end symbol


class UnitModel(TrainedModel):
    """Turns phones into units. An input is a string of phones, or a dict of "tgt_text" and other manifest columns."""

    task: TextToUnit
    config: Config

    def __init__(self, tasks: Sequence[TextToUnit], checkpoints: Sequence[Checkpoint]):
        super().__init__(tasks, checkpoints)
        bind, units = self.task.bind, self.task.assets["units"]
        self._encode = AcrossRows(lambda batch, params, factors: bind(params).encode(batch, None, factors), self._mesh)
        self._decode = AcrossRows(lambda batch, params: bind(params).decode(*batch)[..., :units].argmax(-1), self._mesh)

    @keywords.with_defaults_of(Prosody)
    def generate(self, inputs: Sequence[str | Record], **options: Unpack[keywords.UnitGenerate]) -> list[Spoken]:
        """Generates units for each input, with its own durations, pitch and energy if it has any. See `Prosody`."""
        settings, table = Prosody(**options), Manifest.of(as_list(inputs), "tgt_text")
        return list(self._generate(self.reader(settings)(table, settings.seed), settings)) if len(table) else []

    @keywords.with_defaults_of(UnitEvaluation)
    def evaluate(
        self, data: PathLike | None = None, split: str = "valid", **options: Unpack[keywords.UnitEvaluate]
    ) -> Metrics:
        """The losses and accuracy on a split, with the true durations, pitch and energy as input."""
        config = self._data(data, **dataclasses.asdict(UnitEvaluation(**options)))
        metrics = self._evaluator(self._member_params, self.task.source(config, split, training=False))
        warn_if_guessing(self._origin, *self.task.nll_and_symbols(metrics))
        return metrics

    def output_lines(self, path: Path, options: Prosody) -> Iterator[str]:
        reader, first = self.reader(options), 0
        for table in Manifest.in_parts(path):
            for name, spoken in zip(
                table.columns["id"], self._generate(reader(table, options.seed, first), options), strict=True
            ):
                yield json_line({"id": name, **spoken._asdict(), **self.units.record_entry()})
            first += len(table)

    def reader(self, options: Prosody) -> Reader:
        refuse_set(options, {"pitch", "energy"} - {*self.config.model.contours}, "has no effect: this model has none")
        return self.task.reader(Dictionary.load(options.phone_names) if options.phone_names else None)

    def _generate(self, rows: PhoneRows, options: Prosody) -> Iterator[Spoken]:
        """Predicts the durations first and then the units, so that a batch's shape can be chosen to hold all frames."""
        budget = options.max_tokens or runtime.inference_frames()
        for start in range(0, len(rows.phones), _ROWS_AT_ONCE):
            phones = self._phones(rows, np.arange(start, min(start + _ROWS_AT_ONCE, len(rows.phones))), options, budget)
            for index, (_, durations) in enumerate(phones, start):
                if durations.sum() > MAX_FRAMES:
                    raise UserError(
                        f"{rows.manifest.place(index)}: the output would have {durations.sum():,} frames, "
                        f"over {MAX_FRAMES:,}. Split it."
                    )
            for units, (_, durations) in zip(self._units(phones, budget), phones, strict=True):
                yield Spoken(*(" ".join(map(str, x.tolist())) for x in (units, durations)))

    def _phones(self, rows: PhoneRows, indices: np.ndarray, options: Prosody, budget: int) -> list[_Encoded]:
        """For each index, its phones' states and durations."""

        def encode(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
            arrays = rows.read(np.where(filled(batch) < 0, -1, indices[filled(batch)]), batch.width, 0)
            states, predicted = self._encode(arrays, self.params, {"pitch": options.pitch, "energy": options.energy})
            frames = arrays.get("duration", np.expm1(predicted["duration"].clip(0, 20)))
            return states[:, 0], np.rint(frames / options.speed).astype(int)

        sizes = rows.phones.sizes[indices]
        found = runtime.by_row(encode, few_shapes(sizes, budget, self._mesh.size, 16))
        return [(states[:size], durations[:size]) for (states, durations), size in zip(found, sizes, strict=True)]

    def _units(self, phones: Sequence[_Encoded], budget: int) -> list[np.ndarray]:
        def decode(batch: Batch) -> np.ndarray:
            frames = [np.repeat(*phones[index], 0) if index >= 0 else phones[0][0][:0] for index in filled(batch)]
            return self._decode((stack(frames, batch.width)[:, None], np.array([*map(len, frames)])), self.params)

        lengths = [durations.sum() for _, durations in phones]
        found = runtime.by_row(decode, few_shapes(lengths, budget, self._mesh.size, 64))
        return [units[:length] for units, length in zip(found, lengths, strict=True)]
