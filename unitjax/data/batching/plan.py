"""The batch plan: which examples share a batch, as a pure function of their lengths, the seed and the epoch."""

import dataclasses
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from unitjax.core.errors import UserError


class Batch(NamedTuple):
    indices: np.ndarray  # of the examples; a bucket's last batch may have fewer than `rows`
    rows: int
    width: int


@dataclasses.dataclass(frozen=True)
class Order:
    """How an epoch is arranged. By default a seed shuffles the examples within each bucket, and then the batches."""

    by: np.ndarray | None = None  # a key for each example, which sorts its bucket; the shuffle only breaks ties
    mix_rows: bool = True
    mix_batches: bool = True
    descending: bool = False  # of batches that are not mixed
    epoch_batches: int | None = None  # an epoch is the next so many batches, whatever the size of the corpus
    repeats: np.ndarray | None = None  # how often, on average, each example comes in an epoch


class BatchPlan:
    """Sorts examples into a few buckets of length, each with a fixed number of rows.

    Rows times width is at most `max_tokens`. Examples longer than `max_length` are left out.
    Buckets take their width from `widths`, if it is given. With `even`, their batches are about equally full.
    """

    def __init__(
        self,
        lengths: np.ndarray,
        max_tokens: int,
        *,
        max_rows: int | None = None,
        max_length: int | None = None,
        buckets: int = 8,
        widths: np.ndarray | None = None,
        row_multiple: int = 1,
        even: bool = False,
        order: Order | None = None,
    ):
        longest = int(lengths.max(initial=1, where=True if max_length is None else lengths <= max_length))
        if longest > max_tokens:
            raise UserError(f"max_tokens is {max_tokens}, too few for one row of {longest} frames. Raise it.")
        self._max_tokens, self._max_rows = max_tokens, max_rows or max_tokens
        self._row_multiple, self._arrangement = row_multiple, order or Order()
        candidates = _candidate_widths(longest) if widths is None else widths
        counts = np.bincount(np.searchsorted(candidates, lengths), minlength=len(candidates) + 1)
        self.widths, self._counts = self._merge(candidates, counts[:-1], buckets)
        self._bucket = np.searchsorted(self.widths, lengths).astype(np.uint8)
        self._members = self._counts  # as opposed to the rows drawn from them
        if (repeats := self._arrangement.repeats) is not None:
            self._counts = np.ceil(np.bincount(self._bucket, repeats)[: len(self.widths)]).astype(np.int64)
        self._rows = np.minimum(self._capacity(self.widths), self._counts)
        batches = -(-self._counts // self._rows)
        if even:  # in steps of an eighth, so that a corpus of another size often has the same shapes
            step = np.maximum(self._rows // 8, 1)
            self._rows = np.minimum(-(-self._counts // (batches * step)) * step, self._rows)

        self._ends = np.cumsum(self._counts)
        self._batch_bucket = np.repeat(np.arange(len(batches)), batches)
        within = np.arange(batches.sum()) - (np.cumsum(batches) - batches)[self._batch_bucket]
        self._batch_start = (self._ends - self._counts)[self._batch_bucket] + within * self._rows[self._batch_bucket]
        self._cached: tuple[object, np.ndarray, np.ndarray] | None = None

    def __len__(self) -> int:
        return self._arrangement.epoch_batches or len(self._batch_bucket)

    def __iter__(self) -> Iterator[Batch]:
        return (self.batch(index) for index in range(len(self)))

    def batch(self, index: int, seed: int | None = None, epoch: int = 0) -> Batch:
        """Batch `index` of an epoch. Without a seed, buckets go from short to long and keep the corpus order."""
        if size := self._arrangement.epoch_batches:
            rounds, places = np.divmod(epoch * size + np.arange(size), len(self._batch_bucket))
            taken = index if self._arrangement.mix_batches else np.argsort(places, kind="stable")[index]
            epoch, index = int(rounds[taken]), int(places[taken])
        examples, batches = self._order(seed, epoch)
        bucket, start = self._batch_bucket[batches[index]], self._batch_start[batches[index]]
        rows = int(self._rows[bucket])
        return Batch(examples[start : min(start + rows, self._ends[bucket])], rows, int(self.widths[bucket]))

    def fingerprint(self) -> bytes:
        """Equal for plans that give the same batches."""
        return np.array([*self.widths, *self._rows, *self._counts, zlib.crc32(self._bucket.data)], "<i8").tobytes()

    def _order(self, seed: int | None, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        cached = self._cached
        if cached is None or cached[0] != (seed, epoch):
            order, random = self._arrangement, np.random.default_rng([seed or 0, epoch])
            buckets = np.split(np.argsort(self._bucket, kind="stable"), np.cumsum(self._members))[:-1]
            for index, members in enumerate(buckets):
                if order.repeats is not None:
                    members = _draw(members, order.repeats[members], self._counts[index], random)
                if seed is not None and order.mix_rows:
                    random.shuffle(members)
                buckets[index] = members if order.by is None else members[np.argsort(order.by[members], kind="stable")]
            batches = np.arange(len(self._batch_bucket))
            if seed is not None and order.mix_batches:
                random.shuffle(batches)
            cached = self._cached = (
                (seed, epoch),
                np.concatenate([np.empty(0, np.intp), *buckets]),
                batches[:: -1 if order.descending else 1],
            )
        return cached[1:]

    def _capacity(self, widths: np.ndarray) -> np.ndarray:
        rows = self._max_tokens // widths
        return np.minimum(
            np.where(rows > 4 * self._row_multiple, rows - rows % self._row_multiple, rows), self._max_rows
        )

    def _merge(self, widths: np.ndarray, counts: np.ndarray, buckets: int) -> tuple[np.ndarray, np.ndarray]:
        """Moves buckets up into the next, cheapest first, until few are left and each fills a batch."""
        widths, counts = widths[counts > 0], counts[counts > 0]
        while len(widths) > 1:
            movable = (counts < self._capacity(widths))[:-1] | (len(widths) > buckets)
            if not movable.any():
                break
            cheapest = np.where(movable, counts[:-1] * np.diff(widths), np.inf).argmin()
            counts[cheapest + 1] += counts[cheapest]
            widths, counts = np.delete(widths, cheapest), np.delete(counts, cheapest)
        return widths, counts


def _draw(members: np.ndarray, repeats: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """`count` of the members, each as often as its share of `repeats`, rounded up or down at random."""
    shuffled = random.permutation(len(members))
    bounds = np.cumsum(repeats[shuffled])
    picks = np.searchsorted(bounds, (np.arange(count) + random.random()) * bounds[-1] / count)
    return np.sort(members[shuffled[np.minimum(picks, len(members) - 1)]])


def _candidate_widths(longest: int) -> np.ndarray:
    """Multiples of 8 about a tenth apart, up to the longest example."""
    steps = 8 * np.ceil(1.1 ** np.arange(210)).astype(np.int64)
    return np.append(np.unique(steps[steps < longest]), longest)


def longest_up_to(keys: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """A table from a width to the greatest of other `lengths`, such as targets', among the examples that fit it."""
    table = np.ones(keys.max(initial=0) + 1, lengths.dtype)
    np.maximum.at(table, keys, lengths)
    return np.maximum.accumulate(table)


def round_up(size: int, unit: int = 1) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, ... times `unit`: few shapes to compile, and under half wasted."""
    units = max(-(-int(size) // unit), 1)
    power = 1 << (units - 1).bit_length()
    return unit * (3 * power // 4 if 4 * units <= 3 * power else power)
