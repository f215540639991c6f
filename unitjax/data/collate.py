"""Batches of examples that are already in memory, in few shapes, and windows over long ones."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unitjax.data.plan import BatchPlan, round_up

_MAX_ROWS_PER_DEVICE = 64


class Window(NamedTuple):
    """Frames `start` to `end`, of which those before `new` are only context."""

    start: int
    new: int
    end: int


def windows(total: int, context: int, first: int = 0) -> list[Window]:
    """Covers frames `first` to `total`, so that each sees at least half of `context` frames, or all before it."""
    ends = list(range(total, first, -max(context // 2, 1)))[::-1]
    ends = ends[max(sum(end <= context for end in ends) - 1, 0) :]
    return [Window(max(end - context, 0), new, end) for new, end in zip([first, *ends], ends, strict=False)]


def padded_batches(
    examples: Sequence[Mapping[str, np.ndarray]], lengths: Sequence[int], max_tokens: int, devices: int, unit: int
) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """The indices and stacked arrays of each batch. Zeros pad the rows and the last axis, to a multiple of `unit`."""
    widths = np.array([round_up(length, unit) for length in lengths], np.int64)
    budget = max(max_tokens, int(widths.max(initial=1)))
    for batch in BatchPlan(widths, budget, max_rows=_MAX_ROWS_PER_DEVICE * devices, widths=np.unique(widths)):
        rows = round_up(len(batch.indices), devices)
        if rows * batch.width > budget:
            rows = batch.rows + -batch.rows % devices
        arrays = {}
        for name, first in examples[batch.indices[0]].items():
            stacked = np.zeros((rows, *first.shape[:-1], batch.width) if first.ndim else rows, first.dtype)
            for row, index in enumerate(batch.indices):
                array = examples[index][name]
                place: Any = (row, *map(slice, array.shape))
                stacked[place] = array
            arrays[name] = stacked
        yield batch.indices, arrays
