"""The batch plan: which examples share a batch, as a pure function of their lengths, the seed and the epoch."""

import dataclasses
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from unitjax.core.errors import UserError
from unitjax.data.shapes import Lengths


class Batch(NamedTuple):
    """One batch of a plan: which examples it holds, and the shape that they are padded to."""

    indices: Int[np.ndarray, " examples"]  # a bucket's last batch may have fewer than `rows`
    rows: int
    width: int


@dataclasses.dataclass(frozen=True)
class Order:
    """How an epoch is arranged. By default a seed shuffles the examples within each bucket, and then the batches."""

    by: Int[np.ndarray, " N"] | None = None  # sort keys within each bucket; the shuffle only breaks ties
    mix_rows: bool = True
    mix_batches: bool = True
    descending: bool = False  # reverses the batches, if they are not shuffled
    epoch_batches: int | None = None  # an epoch is the next so many batches, whatever the size of the corpus
    repeats: Float[np.ndarray, " N"] | None = None  # how often, on average, each example comes in an epoch


class BatchPlan:
    """Sorts examples into a few buckets of length, each with a fixed number of rows.

    Rows times width is at most `max_tokens`. Examples longer than `max_length` are left out.
    Buckets take their width from `widths`, if it is given. With `even`, their batches are about equally full.
    """

    def __init__(
        self,
        lengths: Lengths,
        max_tokens: int,
        *,
        max_rows: int | None = None,
        max_length: int | None = None,
        buckets: int = 8,
        widths: Int[np.ndarray, " widths"] | None = None,
        row_multiple: int = 1,
        even: bool = False,
        order: Order | None = None,
    ):
        longest = int(lengths.max(initial=1, where=True if max_length is None else lengths <= max_length))
        if longest > max_tokens:
            raise UserError(f"max_tokens is {max_tokens}, too few for one row of {longest} frames. Raise it.")
        self._max_tokens, self._max_rows = max_tokens, max_rows or max_tokens
        self._row_multiple, self._order_options = row_multiple, order or Order()
        candidates = _candidate_widths(longest) if widths is None else widths
        counts = np.bincount(np.searchsorted(candidates, lengths), minlength=len(candidates) + 1)
        self.widths, self._counts = self._merge(candidates, counts[:-1], buckets)
        self._bucket = np.searchsorted(self.widths, lengths).astype(np.uint8)
        self._bucket_sizes = self._counts  # `_counts` are the rows drawn from each bucket in an epoch
        if (repeats := self._order_options.repeats) is not None:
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
        return self._order_options.epoch_batches or len(self._batch_bucket)

    def __iter__(self) -> Iterator[Batch]:
        return (self.batch(index) for index in range(len(self)))

    def batch(self, index: int, seed: int | None = None, epoch: int = 0) -> Batch:
        """Batch `index` of an epoch. Without a seed, buckets go from short to long and keep the corpus order."""
        if size := self._order_options.epoch_batches:
            rounds, places = np.divmod(epoch * size + np.arange(size), len(self._batch_bucket))
            taken = index if self._order_options.mix_batches else np.argsort(places, kind="stable")[index]
            epoch, index = int(rounds[taken]), int(places[taken])
        examples, batches = self._order(seed, epoch)
        bucket, start = self._batch_bucket[batches[index]], self._batch_start[batches[index]]
        rows = int(self._rows[bucket])
        return Batch(examples[start : min(start + rows, self._ends[bucket])], rows, int(self.widths[bucket]))

    def fingerprint(self) -> bytes:
        """Bytes that identify the plan. They are equal for plans that give the same batches."""
        return np.array([*self.widths, *self._rows, *self._counts, zlib.crc32(self._bucket.data)], "<i8").tobytes()

    def _order(self, seed: int | None, epoch: int) -> tuple[Int[np.ndarray, " examples"], Int[np.ndarray, " batches"]]:
        cached = self._cached
        if cached is None or cached[0] != (seed, epoch):
            order, random = self._order_options, np.random.default_rng([seed or 0, epoch])
            buckets = np.split(np.argsort(self._bucket, kind="stable"), np.cumsum(self._bucket_sizes))[:-1]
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

    def _capacity(self, widths: Int[np.ndarray, " K"]) -> Int[np.ndarray, " K"]:
        rows = self._max_tokens // widths
        return np.minimum(
            np.where(rows > 4 * self._row_multiple, rows - rows % self._row_multiple, rows), self._max_rows
        )

    def _merge(
        self, widths: Int[np.ndarray, " K"], counts: Int[np.ndarray, " K"], buckets: int
    ) -> tuple[Int[np.ndarray, " J"], Int[np.ndarray, " J"]]:
        """Merges buckets into the next wider, least padding first, until few are left and each fills a batch."""
        widths, counts = widths[counts > 0], counts[counts > 0]
        while len(widths) > 1:
            movable = (counts < self._capacity(widths))[:-1] | (len(widths) > buckets)
            if not movable.any():
                break
            cheapest = np.where(movable, counts[:-1] * np.diff(widths), np.inf).argmin()
            counts[cheapest + 1] += counts[cheapest]
            widths, counts = np.delete(widths, cheapest), np.delete(counts, cheapest)
        return widths, counts


def _draw(
    members: Int[np.ndarray, " N"], repeats: Float[np.ndarray, " N"], count: int, rng: np.random.Generator
) -> Int[np.ndarray, " count"]:
    """Samples `count` of the members, each as often as its share of `repeats`, rounded up or down at random."""
    shuffled = rng.permutation(len(members))
    bounds = np.cumsum(repeats[shuffled])
    picks = np.searchsorted(bounds, (np.arange(count) + rng.random()) * bounds[-1] / count)
    return np.sort(members[shuffled[np.minimum(picks, len(members) - 1)]])


def _candidate_widths(longest: int) -> Int[np.ndarray, " widths"]:
    """Multiples of 8 about a tenth apart, up to the longest example."""
    steps = 8 * np.ceil(1.1 ** np.arange(210)).astype(np.int64)
    return np.append(np.unique(steps[steps < longest]), longest)


def longest_up_to(keys: Int[np.ndarray, " N"], lengths: Lengths) -> Int[np.ndarray, " widths"]:
    """A lookup table whose entry k is the greatest of `lengths` among the examples with a key of at most k."""
    table = np.ones(keys.max(initial=0) + 1, lengths.dtype)
    np.maximum.at(table, keys, lengths)
    return np.maximum.accumulate(table)


def round_up(size: int, unit: int = 1) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, ... times `unit`: few shapes to compile, and under half wasted."""
    units = max(-(-int(size) // unit), 1)
    power = 1 << (units - 1).bit_length()
    return unit * (3 * power // 4 if 4 * units <= 3 * power else power)
