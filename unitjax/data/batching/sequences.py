"""Examples for an encoder-decoder: a source of any kind, and targets with their shifted copies."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Int

from unitjax.data.batching.collate import Arrays
from unitjax.data.batching.examples import Selection
from unitjax.data.batching.plan import Order
from unitjax.data.formats.dictionary import PAD
from unitjax.data.formats.lines import Lines
from unitjax.data.shapes import Indices, Lengths


class Sources(Protocol):
    """The encoder's side of a dataset, such as sentences or utterances."""

    sizes: Lengths

    def read(self, indices: Indices, width: int, epoch: int) -> Arrays:
        """Returns "source", "source_lengths" and perhaps more. A "start" is each row's first input to the decoder."""

    def place(self, index: int) -> str:
        """An example's file and line, for messages."""


@dataclasses.dataclass(frozen=True)
class SequenceSplit:
    """One split of an encoder-decoder's data, with the targets of any auxiliary tasks."""

    sources: Sources
    targets: Lines
    references: Callable[[], Sequence[str]]  # the targets as the user wrote them
    lengths: Lengths  # what an example costs of `max_tokens`
    order: Order = dataclasses.field(default_factory=Order)
    auxiliary: Mapping[str, Lines] = dataclasses.field(default_factory=dict)


def decoder_arrays(
    targets: Lines, indices: Indices, steps: int, per_step: int = 1
) -> dict[str, Int[np.ndarray, "B per_step T"]]:
    """Arrays for teacher forcing: "target", and as "previous" the same with its last symbol moved to the front."""
    flat, lengths = targets.take(indices, steps * per_step), targets.lengths(indices)
    target = flat.reshape(len(indices), steps, per_step).swapaxes(1, 2)
    previous = np.roll(target, 1, -1)
    previous[:, :, 0] = flat[np.arange(len(indices)), lengths - 1, None]
    return {"target": target, "previous": np.where(target[:, :1] == PAD, PAD, previous)}


class SequenceExamples:
    """Reads batches of a `SequenceSplit`. The decoder predicts `per_step` tokens at each step."""

    def __init__(self, split: SequenceSplit, selection: Selection, per_step: int = 1):
        self._split, self._per_step = split, per_step
        self._source_widths = selection.widths(split.sources.sizes)
        self._steps = selection.widths(-(-split.targets.sizes // per_step))
        self._auxiliary_steps = {name: selection.widths(lines.sizes) for name, lines in split.auxiliary.items()}

    def read(self, indices: Indices, width: int, epoch: int) -> Arrays:
        arrays = self._split.sources.read(indices, self._source_widths[width], epoch)
        indices = np.where(arrays["source_lengths"] > 0, indices, -1)  # a source that was left out counts for nothing
        arrays |= decoder_arrays(self._split.targets, indices, self._steps[width], self._per_step)
        if "start" in arrays:
            arrays["previous"][:, :, 0] = arrays["start"][:, None]
        for name, lines in self._split.auxiliary.items():
            own = decoder_arrays(lines, indices, self._auxiliary_steps[name][width])
            arrays |= {f"{name}.{key}": array for key, array in own.items()}
        return arrays
