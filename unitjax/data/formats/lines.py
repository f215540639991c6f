"""Sequences of ids of many lengths, read as padded rows."""

from collections.abc import Callable, Iterable

import numpy as np

from unitjax.data.formats.dictionary import PAD


def locate(ends: np.ndarray, index: int) -> tuple[int, int]:
    """Of parts that are laid end to end: the one that holds an index, and the index within it."""
    part = int(np.searchsorted(ends, index, "right"))
    return part, int(index - (ends[part - 1] if part else 0))


class Lines:
    def __init__(self, sizes: np.ndarray, fetch: Callable[[np.ndarray], np.ndarray]):
        """`fetch` gives the values at positions [row, time] of all the lines laid end to end."""
        self.sizes, self._fetch = sizes, fetch
        self._starts = np.cumsum(sizes, dtype=np.int64) - sizes

    @classmethod
    def of(cls, sequences: Iterable[np.ndarray], dtype: type = np.int32) -> "Lines":
        held = list(sequences)
        values: np.ndarray = np.concatenate([*held, [0]], dtype=dtype, casting="unsafe")  # never empty
        return cls(np.array([len(sequence) for sequence in held], np.int32), values.__getitem__)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> np.ndarray:
        return self._fetch(self._starts[index] + np.arange(self.sizes[index])[None])[0]

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        """A negative index stands for an empty line."""
        return np.where(indices < 0, 0, self.sizes[indices]).astype(np.int32)

    def take(self, indices: np.ndarray, width: int, *, pad_left: bool = False, fill: int = PAD) -> np.ndarray:
        lengths = self.lengths(indices)[:, None]
        offsets = np.arange(width) - (width - lengths if pad_left else 0)
        inside = (offsets >= 0) & (offsets < lengths)
        return np.where(inside, self._fetch(np.where(inside, self._starts[indices, None] + offsets, 0)), fill)

    def ctc_frames(self) -> np.ndarray:
        """The fewest frames that CTC needs for each line: one for each value, and a blank between equal ones."""
        values = self._fetch(np.arange(self.sizes.sum())[None])[0]
        owners = np.repeat(np.arange(len(self)), self.sizes)
        doubled = (values[1:] == values[:-1]) & (owners[1:] == owners[:-1])
        return self.sizes + np.bincount(owners[1:][doubled], minlength=len(self))
