import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unitjax import UserError
from unitjax.data.batching.collate import few_shapes, padded_batches, windows
from unitjax.data.batching.pipeline import Layout, Source, training_batches
from unitjax.data.batching.plan import BatchPlan

lengths = st.lists(st.integers(1, 300), min_size=1, max_size=200).map(np.array)


@dataclasses.dataclass
class Numbered:
    name: int = 0

    def read(self, indices, width, epoch):
        return {"index": indices, "epoch": np.full(len(indices), epoch), "source": np.full(len(indices), self.name)}


@given(lengths, st.integers(300, 2000), st.integers(1, 300), st.none() | st.integers(0, 9))
def test_an_epoch_has_each_fitting_example_once_within_the_budget_in_few_shapes(lengths, budget, limit, seed):
    plan = BatchPlan(lengths, budget, max_length=limit, buckets=4)
    batches = [plan.batch(index, seed) for index in range(len(plan))]
    assert sorted(index for batch in batches for index in batch.indices) == np.flatnonzero(lengths <= limit).tolist()
    assert len({(batch.rows, batch.width) for batch in batches}) <= 4
    for batch in batches:
        assert 0 < len(batch.indices) <= batch.rows and batch.rows * batch.width <= budget
        assert lengths[batch.indices].max() <= batch.width <= limit


def test_the_order_depends_on_the_seed_and_the_epoch_and_nothing_else():
    def order(seed, epoch):
        plan = BatchPlan(np.full(100, 8), 80)
        return tuple(np.concatenate([plan.batch(index, seed, epoch).indices for index in range(len(plan))]))

    assert order(1, 0) == order(1, 0)
    assert len({order(seed, epoch) for seed in range(3) for epoch in range(3)}) == 9


def test_a_short_last_block_adds_no_shape():
    assert BatchPlan(np.array([256] * 40 + [31]), 1024).widths.tolist() == [256]


@given(lengths, st.integers(64, 3000), st.integers(1, 4))
def test_padded_batches_hold_each_example_once_in_whole_units_of_width_and_devices(lengths, budget, devices):
    examples, seen = [{"ones": np.ones(length)} for length in lengths], []
    for indices, batch in padded_batches(examples, lengths, budget, devices, unit=64):
        rows, width = batch["ones"].shape
        assert rows % devices == 0 and width % 64 == 0
        assert batch["ones"].sum(1).tolist() == [*lengths[indices], *[0] * (rows - len(indices))]
        seen.extend(indices)
    assert sorted(seen) == list(range(len(lengths)))


@given(lengths, st.integers(64, 3000))
def test_each_width_compiles_once(lengths, budget):
    batches = list(few_shapes(lengths, budget, 1, unit=64))
    assert len({(batch.rows, batch.width) for batch in batches}) == len({batch.width for batch in batches})


@given(st.integers(1, 200), st.integers(1, 3000), st.integers(1, 4))
def test_any_number_of_rows_is_dealt_into_passes_near_the_best_length(rows, width, devices):
    numbers = Layout(devices, tuple(range(devices)), best_frames=2048).local_rows(rows, width)
    assert numbers.ravel().tolist() == list(range(numbers.size)) and rows <= numbers.size < rows + numbers.shape[1]
    assert numbers.shape[1] // devices * width <= 3 * 2048


def test_a_budget_under_one_row_is_refused():
    with pytest.raises(UserError, match="max_tokens is 100, too few for one row of 256"):
        BatchPlan(np.array([256]), 100)


@given(lengths, st.integers(1, 4), st.integers(1, 3), st.integers(1, 5))
def test_hosts_devices_and_accumulation_split_the_same_rows(lengths, devices_per_host, hosts, accumulation):
    sources = [Source(Numbered(), BatchPlan(lengths, 900))]

    def rows(layout):
        (batch,) = training_batches(sources, range(5, 6), layout, seed=1, prefetch=0)
        assert len(batch["row"]) <= layout.accumulation
        return [(row, index) for row, index in zip(batch["row"].flat, batch["index"].flat, strict=True) if index >= 0]

    devices = devices_per_host * hosts
    parts = [rows(Layout(devices, tuple(range(host, devices, hosts)), accumulation)) for host in range(hosts)]
    assert sorted(pair for part in parts for pair in part) == rows(Layout())


def test_folders_take_turns_by_epoch_and_any_step_is_reached_directly():
    sources = [Source(Numbered(name), BatchPlan(np.full(size, 8), 8)) for name, size in enumerate([2, 1])]

    def seen(steps):
        return [
            (batch["source"].item(), batch["epoch"].item()) for batch in training_batches(sources, steps, Layout(), 1)
        ]

    assert seen(range(7)) == [(0, 0), (0, 0), (1, 1), (0, 2), (0, 2), (1, 3), (0, 4)]
    assert seen(range(3 * 10**8 + 2, 3 * 10**8 + 3)) == [(1, 2 * 10**8 + 1)]


@given(st.integers(0, 200), st.integers(1, 40), st.integers(0, 200))
def test_windows_cover_each_new_frame_once_with_enough_context(total, context, first):
    spans = windows(total, context, first)
    assert [frame for _, new, end in spans for frame in range(new, end)] == list(range(first, total))
    assert all(end - start <= context and (start == 0 or new - start >= context // 2) for start, new, end in spans)
    assert len(spans) <= 1 or total > context
    starts = [start for start, new, end in windows(total + 7, context) for _ in range(new, end)]
    assert [start for start, new, end in spans for _ in range(new, end)] == starts[first:total]
