"""Cuts a corpus into the blocks that a language model reads."""

import functools
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Int

from unitjax.core.options import BreakMode
from unitjax.data.corpus import Corpus
from unitjax.data.formats.dictionary import BOS, EOS, PAD, UNK
from unitjax.data.shapes import Frames, Indices

ShortenMethod = Literal["none", "truncate", "random_crop"]

_LOOK_AHEAD = 64


class BlockRows(NamedTuple):
    source: Frames  # the model's input
    target: Frames  # one frame later; PAD over context and padding


def cut(
    bounds: Int[np.ndarray, " N+1"], size: int, mode: BreakMode
) -> tuple[Int[np.ndarray, " blocks"], Int[np.ndarray, " blocks"]]:
    """The start and end of each block, in a stream whose line i spans `bounds[i]` to `bounds[i + 1]`."""
    if mode == "none":
        starts = np.arange(0, bounds[-1], size)
        return starts, np.minimum(starts + size, bounds[-1])
    if mode == "eos":
        return bounds[:-1], bounds[1:]
    lines = np.arange(len(bounds) - 1)
    following = np.maximum(np.searchsorted(bounds, bounds[:-1] + size, "right") - 1, lines + 1)
    separator = (np.diff(bounds) == 1) & (mode == "complete_doc")  # an empty line ends a document
    next_separator = np.minimum.accumulate(np.where(separator, lines, len(lines))[::-1])[::-1]
    following = np.where(separator, lines + 1, np.minimum(following, next_separator))
    starts_block, line = np.zeros(len(lines), bool), 0
    while line < len(lines):
        starts_block[line] = True
        line = following[line]
    starts_block &= ~separator
    return bounds[:-1][starts_block], bounds[following[starts_block]]


class Blocks:
    """Blocks of a corpus, each with up to `context` frames of the blocks before it, within `limit` in all."""

    def __init__(
        self,
        corpus: Corpus,
        size: int,
        mode: BreakMode = "none",
        *,
        add_bos: bool = False,
        shorten: ShortenMethod = "none",
        output_size: int | None = None,
        context: int = 0,
        limit: int | None = None,
        seed: int = 1,
    ):
        self._corpus, self._mode, self._bos, self._output_size = corpus, mode, int(add_bos), output_size
        self._shorten, self._seed = shorten, seed
        self._kept = corpus.sizes if shorten == "none" else np.minimum(corpus.sizes, size)
        self._bounds = np.concatenate([[0], np.cumsum(self._kept, dtype=np.int64)])
        self.starts, self.ends = cut(self._bounds, size, mode)
        self._starts_line = self._bounds[np.searchsorted(self._bounds, self.starts)] == self.starts
        self.lengths = (self.ends - self.starts + self._bos).astype(np.int32)
        self._context = None
        if context:
            self._offsets = np.cumsum(self.lengths, dtype=np.int64) - self.lengths
            room = np.clip(min(size + self._bos + context, limit or 2**31 - 1) - self.lengths, 0, context)
            self._context = np.minimum(room, self._offsets)
            self.lengths = self.lengths + self._context
        self._shifts = functools.lru_cache(maxsize=1)(self._line_shifts)

    def read(self, indices: Indices, width: int, epoch: int = 0) -> BlockRows:
        """Reads blocks as rows of `width` frames. A negative index gives a row of padding."""
        block, offset = indices[:, None], np.arange(width)[None]
        real = (offset < self.lengths[block]) & (block >= 0)
        scored = real
        if self._context is not None:
            scored = real & (offset >= self._context[block])
            place = self._offsets[block] - self._context[block] + offset
            block = np.searchsorted(self._offsets, place, "right") - 1
            offset = place - self._offsets[block]
        position = self.starts[block] + offset - self._bos
        at_bos = (offset < self._bos)[:, None]
        after_line = ((offset == self._bos) & self._starts_line[block])[:, None]
        source = np.where(at_bos, BOS, np.where(after_line, EOS, self._take(position - 1, epoch)))
        target = np.where(at_bos, BOS, self._targets(position, epoch))
        return BlockRows(np.where(real[:, None], source, PAD), np.where(scored[:, None], target, PAD))

    def read_on(self, indices: Indices, width: int, epoch: int = 0) -> Frames:
        """The frames that the targets of `read` are made of, going on past each block's end."""
        first = self.ends[indices] - self.lengths[indices]
        return self._take(first[:, None] + np.arange(width), epoch)

    def overrun(self, indices: Indices, limit: int | None, epoch: int = 0) -> Int[np.ndarray, "B C"]:
        """For how many frames each block's last unit continues past its end. Counting stops once it reaches `limit`."""
        ends = self.ends[indices][:, None]
        last = self._targets(ends - 1, epoch)
        extra = np.zeros(last.shape[:2], np.int32)
        continuing = np.full(extra.shape, self._mode == "none")  # other modes end their blocks with a line
        seen, ahead = 0, _LOOK_AHEAD
        while continuing.any() and (limit is None or seen < limit):
            position = ends + seen + np.arange(ahead)
            same = (self._targets(position, epoch) == last) & (position < self._bounds[-1])[:, None]
            unbroken = same.all(-1)
            extra += continuing * np.where(unbroken, ahead, same.argmin(-1))
            continuing &= unbroken
            seen, ahead = seen + ahead, min(4 * ahead, 2**14)
        return extra

    def _targets(self, position: Int[np.ndarray, "B T"], epoch: int) -> Frames:
        ids = self._take(position, epoch)
        return ids if self._output_size is None else np.where(ids < self._output_size, ids, UNK)

    def _take(self, position: Int[np.ndarray, "B T"], epoch: int) -> Frames:
        position = np.clip(position, 0, self._bounds[-1] - 1)
        if self._shorten != "none":
            shifts = self._shifts(epoch if self._shorten == "random_crop" else 0)
            position = position + shifts[np.searchsorted(self._bounds, position, "right") - 1]
        return self._corpus.take(position)

    def _line_shifts(self, epoch: int) -> Int[np.ndarray, " N"]:
        """How far each shortened line lies from its place in the corpus."""
        dropped = self._corpus.sizes - self._kept
        shifts = np.cumsum(dropped, dtype=np.int64) - dropped
        if self._shorten == "random_crop":
            shifts += np.random.default_rng([self._seed, epoch, 1]).integers(dropped, endpoint=True)
        return shifts
