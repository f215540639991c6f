"""Batches of examples that are already in memory, in few shapes, and windows over long ones."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unitjax.data.batching.plan import Batch, BatchPlan, Order, round_up

Arrays = dict[str, np.ndarray]

_MAX_ROWS_PER_DEVICE = 64


class Window(NamedTuple):
    """Frames `start` to `end`, of which those before `new` are only context."""

    start: int
    new: int
    end: int


def window_shift(context: int) -> int:
    """How many frames each window starts after the one before."""
    return max(context // 2, 1)


def windows(total: int, context: int, first: int = 0) -> list[Window]:
    """Covers frames `first` to `total`, so that each sees at least half of `context` frames, or all before it.

    Windows are counted from frame 0, so the one that a frame falls in never depends on what follows it.
    """
    shift, spans = window_shift(context), []
    while first < total:
        start = max((first - context) // shift + 1, 0) * shift
        spans.append(Window(start, first, min(start + context, total)))
        first = start + context
    return spans


def overlapping(
    blocks: Iterable[np.ndarray], size: int, margin: int, hop: int = 1, field: int = 1
) -> Iterator[tuple[np.ndarray, slice]]:
    """Cuts a stream along its last axis into pieces of up to `size` frames, each with the frames to keep of it.

    Those cover the stream once, and have `margin` frames on each side except at its ends. A frame is
    `field` entries long, and starts `hop` after the one before.
    """
    span, first, held = (size - 1) * hop + field, 0, None
    for block in blocks:
        held = block if held is None else np.concatenate([held, block], -1)
        while held.shape[-1] >= span + hop:
            yield held[..., :span], slice(first, size - margin)
            held, first = held[..., (size - 2 * margin) * hop :], margin
    if held is not None and held.shape[-1] >= field:
        yield held, slice(first, (held.shape[-1] - field) // hop + 1)


def few_shapes(
    lengths: Any,
    max_tokens: int,
    devices: int,
    unit: int,
    max_rows: int = _MAX_ROWS_PER_DEVICE,
    by_length: bool = False,
) -> Iterator[Batch]:
    """Batches whose rows and widths are round numbers, so that other inputs meet the same compiled programs.

    Each width has a single shape. `by_length` keeps like lengths together.
    """
    widths = np.array([round_up(length, unit) for length in lengths], np.int64)
    budget = max(max_tokens, int(widths.max(initial=1)))
    order = Order(by=np.asarray(lengths) if by_length else None)
    plan = BatchPlan(widths, budget, max_rows=max_rows * devices, widths=np.unique(widths), even=True, order=order)
    batches = Counter(batch.width for batch in plan)
    for batch in plan:
        rows = round_up(batch.rows, devices)
        if batches[batch.width] > 1 or rows * batch.width > budget:
            rows = batch.rows + -batch.rows % devices
        yield batch._replace(rows=rows)


def filled(batch: Batch) -> np.ndarray:
    """An index for each row, and -1 for those that only fill the shape."""
    return np.pad(batch.indices, (0, batch.rows - len(batch.indices)), constant_values=-1)


def stack(sequences: Sequence[np.ndarray], width: int, fill: float = 0) -> np.ndarray:
    """Sequences [time, ...] as rows [row, width, ...], padded on the right."""
    stacked = np.full((len(sequences), width, *sequences[0].shape[1:]), fill, sequences[0].dtype)
    for row, sequence in zip(stacked, sequences, strict=True):
        row[: len(sequence)] = sequence
    return stacked


class Padded(NamedTuple):
    indices: np.ndarray
    arrays: Arrays


def padded_batches(
    examples: Sequence[Mapping[str, np.ndarray]],
    lengths: Sequence[int],
    max_tokens: int,
    devices: int,
    unit: int,
    max_rows: int = _MAX_ROWS_PER_DEVICE,
) -> Iterator[Padded]:
    """The indices and stacked arrays of each batch. Zeros pad the rows and the last axis, to a multiple of `unit`."""
    for batch in few_shapes(lengths, max_tokens, devices, unit, min(max_rows, _MAX_ROWS_PER_DEVICE)):
        rows = batch.rows
        arrays = {}
        for name, first in examples[batch.indices[0]].items():
            stacked = np.zeros((rows, *first.shape[:-1], batch.width) if first.ndim else rows, first.dtype)
            for row, index in enumerate(batch.indices):
                array = examples[index][name]
                place: Any = (row, *map(slice, array.shape))
                stacked[place] = array
            arrays[name] = stacked
        yield Padded(batch.indices, arrays)
