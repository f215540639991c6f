"""Options, length limits and batch plans for the tasks that have one example in each row of a batch."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
import pydantic
from jaxtyping import Bool, Int

from unitjax.core.errors import UserError
from unitjax.core.options import Count, Folder, Natural, options
from unitjax.data.batching.plan import BatchPlan, Order, longest_up_to
from unitjax.data.shapes import Lengths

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
    """The splits to validate on, with commas between them. The first chooses the best checkpoint."""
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
        """The data folder or, if none is named, the one that `generate` makes."""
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
        self, lengths: Lengths, faults: Mapping[str, Bool[np.ndarray, " N"]], place: Callable[[int], str], *, skip: bool
    ):
        """`faults` maps each reason for leaving examples out to a mask of them. Without `skip`, any is an error."""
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

    def follow(self, keys: Int[np.ndarray, " N"]) -> None:
        """Raises the lengths until they are monotonic in `keys`, so that the buckets too are sorted by those."""
        table = longest_up_to(keys[self.kept], self.lengths[self.kept])
        self.lengths = np.where(self.kept, table[np.where(self.kept, keys, 0)], _LEFT_OUT)

    def widths(self, other_lengths: Lengths) -> Int[np.ndarray, " widths"]:
        """A lookup table from a batch's width to the width that its other sequences, such as targets, need."""
        return longest_up_to(self.lengths[self.kept], other_lengths[self.kept])

    def plan(self, data: ExampleConfig, passes: int, order: Order, *, training: bool) -> BatchPlan:
        """The kept examples' batch plan. For validation, it has half the buckets and fits the longest example."""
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
