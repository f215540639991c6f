"""Padded batches of examples that are already in memory, and sliding windows over long sequences."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from unitjax.data.batching.plan import Batch, BatchPlan, Order, round_up
from unitjax.data.shapes import Indices, Lengths

Arrays = dict[str, np.ndarray]

_MAX_ROWS_PER_DEVICE = 64


class Window(NamedTuple):
    """A sliding window over frames `start` to `end`, of which those before `new` are only context."""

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
    blocks: Iterable[Shaped[np.ndarray, "*leading _"]], size: int, margin: int, hop: int = 1, field: int = 1
) -> Iterator[tuple[Shaped[np.ndarray, "*leading _"], slice]]:
    """Cuts a stream along its last axis into pieces of up to `size` frames, each with the frames to keep of it.

    The kept frames cover the stream once, and have `margin` frames on each side except at its ends.
    A frame is `field` entries long (its receptive field), and starts `hop` after the one before.
    """
    span, first, buffer = (size - 1) * hop + field, 0, None
    for block in blocks:
        buffer = block if buffer is None else np.concatenate([buffer, block], -1)
        while buffer.shape[-1] >= span + hop:
            yield buffer[..., :span], slice(first, size - margin)
            buffer, first = buffer[..., (size - 2 * margin) * hop :], margin
    if buffer is not None and buffer.shape[-1] >= field:
        yield buffer, slice(first, (buffer.shape[-1] - field) // hop + 1)


def few_shapes(
    lengths: Sequence[int] | Lengths,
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


def filled(batch: Batch) -> Indices:
    """A batch's example indices, padded with -1 to its number of rows."""
    return np.pad(batch.indices, (0, batch.rows - len(batch.indices)), constant_values=-1)


def stack(
    sequences: Sequence[Shaped[np.ndarray, "_ ..."]], width: int, fill: float = 0
) -> Shaped[np.ndarray, "B T ..."]:
    """Stacks sequences as rows of `width` steps, padded on the right."""
    stacked = np.full((len(sequences), width, *sequences[0].shape[1:]), fill, sequences[0].dtype)
    for row, sequence in zip(stacked, sequences, strict=True):
        row[: len(sequence)] = sequence
    return stacked


class PaddedBatch(NamedTuple):
    indices: Int[np.ndarray, " examples"]  # of the examples in the first rows
    arrays: Arrays


def padded_batches(
    examples: Sequence[Mapping[str, np.ndarray]],
    lengths: Sequence[int],
    max_tokens: int,
    devices: int,
    unit: int,
    max_rows: int = _MAX_ROWS_PER_DEVICE,
) -> Iterator[PaddedBatch]:
    """The indices and stacked arrays of each batch. Zeros pad the rows and the last axis, to a multiple of `unit`."""
    for batch in few_shapes(lengths, max_tokens, devices, unit, min(max_rows, _MAX_ROWS_PER_DEVICE)):
        arrays = {}
        for name, first in examples[batch.indices[0]].items():
            stacked = np.zeros((batch.rows, *first.shape[:-1], batch.width) if first.ndim else batch.rows, first.dtype)
            for row, index in enumerate(batch.indices):
                array = examples[index][name]
                place: tuple[int | slice, ...] = (row, *map(slice, array.shape))
                stacked[place] = array
            arrays[name] = stacked
        yield PaddedBatch(batch.indices, arrays)
