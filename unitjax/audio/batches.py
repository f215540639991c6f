"""Batches of windows, from any channels and recordings, that give every device the same work."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from unitjax.data.batching.plan import Batch, round_up

_MAX_ROWS_PER_DEVICE = 64


def full_batches(widths: Sequence[int], device_frames: int, devices: int) -> Iterator[Batch]:
    """Batches of one width, with about `device_frames` on each device. Only the last of a width has spare rows."""
    for width in sorted(set(widths)):
        indices = np.flatnonzero(np.array(widths) == width)
        full = min(max(device_frames // width, 1), _MAX_ROWS_PER_DEVICE) * devices
        for own in np.split(indices, range(full, len(indices), full)):
            yield Batch(indices=own, rows=min(round_up(len(own), devices), full), width=width)


def groups_of_size[T](items: Iterable[T], size: Callable[[T], float], enough: float) -> Iterator[list[T]]:
    """Splits a stream into lists, each of which ends as soon as its items' sizes add up to `enough`."""
    group, total = [], 0.0
    for item in items:
        group.append(item)
        if (total := total + size(item)) >= enough:
            yield group
            group, total = [], 0.0
    if group:
        yield group
