"""Grain datasets over batch plans. Element k is global batch k, so the step is the input's whole state."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import grain
import numpy as np
from jaxtyping import Int

from unitjax.data.batching.collate import Arrays
from unitjax.data.batching.plan import Batch, BatchPlan
from unitjax.data.formats.lines import locate
from unitjax.data.shapes import Indices

# At the best length, this share of a pass goes to moving the weights, and as much to missing the cache.
# The first is the same for any length, and the second grows with it.
_PASS_COST = 0.15


class Examples(Protocol):
    """A dataset that reads any of its examples as one padded batch."""

    def read(self, indices: Indices, width: int, epoch: int) -> Arrays:
        """Returns arrays with a row for each index. A negative index gives a row of padding, which has no loss."""


@dataclasses.dataclass(frozen=True)
class Source:
    """A dataset together with its batch plan."""

    examples: Examples
    plan: BatchPlan


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a batch's rows are divided among gradient accumulation passes and devices."""

    devices: int = 1
    local: tuple[int, ...] = (0,)  # the devices that this host feeds
    accumulation: int = 1
    best_frames: int | None = None  # for one device in one pass, if passes smaller than asked for are faster

    def local_rows(self, rows: int, width: int) -> Int[np.ndarray, "passes B"]:
        """The numbers of the rows that this host reads in each pass. Numbers from `rows` on are padding."""
        per_device = -(-rows // (self.accumulation * self.devices))
        if self.best_frames:
            sizes = np.arange(1, per_device + 1)
            length = sizes * width / self.best_frames
            work, cache_misses = length + _PASS_COST, 1 + _PASS_COST * length
            per_device = int(sizes[(-(-rows // (sizes * self.devices)) * work * cache_misses).argmin()])
        passes = -(-rows // (per_device * self.devices))
        numbers = np.arange(passes * self.devices * per_device, dtype=np.int32)
        return numbers.reshape(passes, self.devices, per_device)[:, self.local].reshape(passes, -1)


def read_batch(examples: Examples, batch: Batch, layout: Layout, epoch: int = 0) -> Arrays:
    """This host's part of a batch as [pass, row, ...], with each row's number in the whole batch as "row"."""
    rows = layout.local_rows(batch.rows, batch.width)
    indices = np.append(batch.indices, -1)[np.minimum(rows.ravel(), len(batch.indices))]
    arrays = examples.read(indices, batch.width, epoch)
    return {name: array.reshape(rows.shape + array.shape[1:]) for name, array in arrays.items()} | {"row": rows}


def _position(sources: Sequence[Source], step: int) -> tuple[Source, int, int]:
    """The source, epoch and batch of a step. Sources take turns, an epoch each."""
    ends = np.cumsum([len(source.plan) for source in sources])
    cycle, rest = divmod(step, int(ends[-1]))
    turn, batch = locate(ends, rest)
    return sources[turn], cycle * len(sources) + turn, batch


def steps_in(sources: Sequence[Source], epochs: int) -> int:
    sizes, (cycles, turns) = [len(source.plan) for source in sources], divmod(epochs, len(sources))
    return cycles * sum(sizes) + sum(sizes[:turns])


def fingerprint(sources: Sequence[Source]) -> str:
    """A digest of the training data: its batch plans, its examples' lengths, and the content of a sample."""
    digest = hashlib.sha256()
    for source in sources:
        digest.update(source.plan.fingerprint())
        for index in np.unique(np.linspace(0, len(source.plan) - 1, 16, dtype=int)):
            batch = source.plan.batch(index)
            for _, array in sorted(source.examples.read(batch.indices[:4], batch.width, 0).items()):
                digest.update(array.astype("<f4").tobytes())
    return digest.hexdigest()


def training_batches(
    sources: Sequence[Source], steps: range, layout: Layout, seed: int, prefetch: int = 4
) -> Iterable[Arrays]:
    """This host's part of the batch of each training step, prefetched in a background thread."""

    def read(step: int) -> Arrays:
        source, epoch, index = _position(sources, step)
        return read_batch(source.examples, source.plan.batch(index, seed, epoch), layout, epoch)

    return _prefetched(grain.MapDataset.range(steps.start, steps.stop).map(read), prefetch)


def evaluation_batches(source: Source, layout: Layout, prefetch: int) -> Iterable[Arrays]:
    batches = grain.MapDataset.range(len(source.plan)).map(source.plan.batch)
    return _prefetched(batches.map(lambda batch: read_batch(source.examples, batch, layout)), prefetch)


def reading_ahead(batches: Iterable[Arrays], report: Callable[[Exception], None]) -> Iterator[Arrays]:
    """Yields batches until one cannot be read, and reports that error before it yields the last good one.

    That leaves several hosts an update's time to agree on stopping. An error in the first batch is raised.
    """
    iterator = iter(batches)
    following = next(iterator, None)
    while (batch := following) is not None:
        try:
            following = next(iterator, None)
        except Exception as error:
            report(error)
            following = None
        yield batch


@dataclasses.dataclass(frozen=True)
class ReportingExamples:
    """Examples that report an error and give empty rows instead, so that this host keeps pace with the others."""

    examples: Examples
    report: Callable[[Exception], None]

    def read(self, indices: Indices, width: int, epoch: int) -> Arrays:
        try:
            return self.examples.read(indices, width, epoch)
        except Exception as error:
            self.report(error)
            return self.examples.read(np.full_like(indices, -1), width, epoch)


def _prefetched(dataset: grain.MapDataset, prefetch: int) -> Iterable[Arrays]:
    return dataset.to_iter_dataset(grain.ReadOptions(num_threads=min(prefetch, 1), prefetch_buffer_size=prefetch))
