"""Ragged arrays: sequences of different lengths, read as padded rows."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from jaxtyping import Int, Shaped

from unitjax.data.formats.dictionary import PAD
from unitjax.data.shapes import Indices, Lengths


def locate(ends: Int[np.ndarray, " parts"], index: int) -> tuple[int, int]:
    """Maps an index into concatenated parts, which end at `ends`, to a part's number and the index within it."""
    part = int(np.searchsorted(ends, index, "right"))
    return part, int(index - (ends[part - 1] if part else 0))


class Lines:
    """Sequences stored end to end. `fetch` gives the values at positions of that concatenation."""

    def __init__(self, sizes: Lengths, fetch: Callable[[Int[np.ndarray, "B T"]], Shaped[np.ndarray, "B T"]]):
        self.sizes, self._fetch = sizes, fetch
        self._starts = np.cumsum(sizes, dtype=np.int64) - sizes

    @classmethod
    def of(cls, sequences: Iterable[Shaped[np.ndarray, " _"] | Sequence[int]], dtype: type = np.int32) -> "Lines":
        rows = list(sequences)
        values: np.ndarray = np.concatenate([*rows, [0]], dtype=dtype, casting="unsafe")  # never empty
        return cls(np.array([len(sequence) for sequence in rows], np.int32), values.__getitem__)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> Shaped[np.ndarray, " T"]:
        return self._fetch(self._starts[index] + np.arange(self.sizes[index])[None])[0]

    def lengths(self, indices: Indices) -> Int[np.ndarray, " B"]:
        """The lengths of these lines. A negative index stands for an empty line."""
        return np.where(indices < 0, 0, self.sizes[indices]).astype(np.int32)

    def take(
        self, indices: Indices, width: int, *, pad_left: bool = False, fill: int = PAD
    ) -> Shaped[np.ndarray, "B T"]:
        lengths = self.lengths(indices)[:, None]
        offsets = np.arange(width) - (width - lengths if pad_left else 0)
        inside = (offsets >= 0) & (offsets < lengths)
        return np.where(inside, self._fetch(np.where(inside, self._starts[indices, None] + offsets, 0)), fill)

    def truncated(self, limit: int) -> "Lines":
        """The lines cut to at most `limit` values. Each keeps its last, which is the end symbol."""
        sizes = np.minimum(self.sizes, limit)
        ends = np.cumsum(sizes, dtype=np.int64)

        def fetch(positions: Int[np.ndarray, "B T"]) -> Shaped[np.ndarray, "B T"]:
            line = np.searchsorted(ends, positions, "right")
            offset = positions - ends[line] + sizes[line]
            return self._fetch(self._starts[line] + np.where(offset == sizes[line] - 1, self.sizes[line] - 1, offset))

        return Lines(sizes, fetch)

    def ctc_frames(self) -> Lengths:
        """The fewest frames that CTC needs for each line: one for each value, and a blank between equal ones."""
        values = self._fetch(np.arange(self.sizes.sum())[None])[0]
        line_of = np.repeat(np.arange(len(self)), self.sizes)
        doubled = (values[1:] == values[:-1]) & (line_of[1:] == line_of[:-1])
        return self.sizes + np.bincount(line_of[1:][doubled], minlength=len(self))
