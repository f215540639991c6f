"""What the tasks with one example a row share: their options, their limits, and their batch plans."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
import pydantic

from unitjax.core.errors import UserError
from unitjax.core.options import Count, Folder, Natural, options
from unitjax.data.batching.plan import BatchPlan, Order, longest_up_to

log = logging.getLogger(__name__)

_LEFT_OUT = np.iinfo(np.int32).max
_ROW_MULTIPLE = 8


@options
class DataOptions:
    """The options of any task's data."""

    path: Folder = None
    """The data folder. None is a small generated corpus."""
    train_subset: str = "train"
    """The split to train on."""
    valid_subset: str | None = "valid"
    """The split to validate on."""
    max_tokens: Count = 4096
    """Rows times their width in one pass, over all devices."""
    data_buffer_size: Natural = 4
    """Batches to read ahead."""


@options
class ExampleConfig(DataOptions):
    """The options of data with one example a row."""

    max_sentences: Count | None = None
    """Rows in one pass, over all devices."""
    num_batch_buckets: Annotated[Count, pydantic.Field(le=250)] = 6
    """Widths that batches come in. More of them pad less, and each is compiled once."""
    skip_invalid_size_inputs_valid_test: bool = False
    """Skip and count validation examples over the limits, instead of refusing them."""

    def folder(self, generate: Callable[[], Path]) -> Path:
        if self.path is None:
            return generate()
        folder = local_folder(self.path)
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder.")
        return folder


def local_folder(path: str) -> Path:
    if not path:
        raise UserError("No data folder is named. Give one with --data, or in training with --config.data.path.")
    if "://" in path:
        raise UserError(f"Data is read from local files, so {path} must be copied or mounted to a folder.")
    return Path(path).expanduser()


class NothingLeft(UserError):
    """Every example is outside the limits."""


class Selection:
    """The examples that are within the limits, each with the length that decides its bucket."""

    def __init__(
        self, lengths: np.ndarray, faults: Mapping[str, np.ndarray], place: Callable[[int], str], *, skip: bool
    ):
        """`faults` has, for each reason to leave examples out, which ones it applies to."""
        self.kept = np.ones(len(lengths), bool)
        self.dropped: dict[str, int] = {}
        for reason, faulty in faults.items():
            if count := int((faulty & self.kept).sum()):
                problem = f"{place(int((faulty & self.kept).argmax()))}: {reason} ({count} of {len(lengths)} examples)."
                self.dropped[reason], self.kept = count, self.kept & ~faulty
                if not self.kept.any():
                    raise NothingLeft(f"{problem} No example is left.")
                if not skip:
                    raise UserError(f"{problem} To leave them out, set skip_invalid_size_inputs_valid_test.")
                log.warning("%s They are left out.", problem)
        self.lengths = np.where(self.kept, lengths, _LEFT_OUT) if self.dropped else lengths
        self.longest = int(lengths.max(initial=1, where=self.kept))

    def follow(self, keys: np.ndarray) -> None:
        """Raises lengths until they never fall as `keys` rise, so that the buckets too are sorted by those."""
        table = longest_up_to(keys[self.kept], self.lengths[self.kept])
        self.lengths = np.where(self.kept, table[np.where(self.kept, keys, 0)], _LEFT_OUT)

    def widths(self, other_lengths: np.ndarray) -> np.ndarray:
        """A table from a batch's width to that of its other arrays."""
        return longest_up_to(self.lengths[self.kept], other_lengths[self.kept])

    def plan(self, data: ExampleConfig, passes: int, order: Order, *, training: bool) -> BatchPlan:
        """Validation is not worth a refusal over its budget, nor as many compilations."""
        return BatchPlan(
            self.lengths,
            data.max_tokens * passes if training else max(data.max_tokens, self.longest),
            max_rows=data.max_sentences and data.max_sentences * (passes if training else 1),
            max_length=self.longest,
            buckets=data.num_batch_buckets if training else -(-data.num_batch_buckets // 2),
            widths=np.arange(1, self.longest + 1) if self.longest <= 256 else None,
            row_multiple=_ROW_MULTIPLE,
            order=order,
        )
