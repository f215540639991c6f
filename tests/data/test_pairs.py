import lzma
import shutil

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import unitjax
from tests.support import FIXTURES, read_json
from unitjax import UserError
from unitjax.backend.plain import Backend
from unitjax.data import pairs
from unitjax.data.batching.pipeline import Layout, read_batch
from unitjax.data.batching.plan import BatchPlan, Order
from unitjax.data.batching.sequences import decoder_arrays
from unitjax.data.preparation.binaries import prepare_pair
from unitjax.tasks.translation.task import Translation

PAIRS = FIXTURES / "pairs"
DATASET = read_json(PAIRS / "dataset.json")


def task_for(folder, **changes):
    model = {name: changes.pop(name) for name in list(changes) if name.endswith("_positions")}
    config = unitjax.load_config(
        "translation", {"data": {"path": folder, "num_batch_buckets": 6, **changes}, "model": model}
    )
    return Translation(config, Translation.gather_assets(config, None), Backend())


def ids(task, split):
    opened = task.open(task.config.data, split, training=split == "train")
    return {
        side: [x[i].tolist() for i in range(len(x))]
        for side, x in (("source", opened.sources.lines), ("target", opened.targets))
    }


@pytest.mark.parametrize("form", ["raw", "bin"])
def test_text_and_binaries_give_fairseqs_ids_with_shards_joined_and_in_either_direction(form):
    task, splits = task_for(PAIRS / form), DATASET["splits"]
    assert task.assets["languages"] == DATASET["inferred_pair"] and ids(task, "test") == splits["test"]
    assert ids(task, "train") == {side: splits["train"][side] + splits["train1"][side] for side in ("source", "target")}
    assert ids(task_for(PAIRS / form, source_lang="en"), "test") == DATASET["reversed_test"]


def test_preprocessing_gives_the_same_ids_also_for_a_source_alone(tmp_path):
    raw = shutil.copytree(PAIRS / "raw", tmp_path / "raw")
    (raw / "test.en").unlink()
    prepare_pair(raw, tmp_path / "bin", srcdict=raw / "dict.de.txt", tgtdict=raw / "dict.en.txt")
    assert ids(task_for(tmp_path / "bin"), "train") == ids(task_for(PAIRS / "bin"), "train")
    assert next(pairs.input_lines(tmp_path / "bin/test.de-en.de.idx")) == "du ke bo"
    prepare_pair(raw, tmp_path / "joined", joined_dictionary=True)
    assert (tmp_path / "joined/dict.de.txt").read_text() == (tmp_path / "joined/dict.en.txt").read_text()


def test_given_rows_are_collated_as_the_original_does():
    task, recorded = task_for(PAIRS / "bin"), read_json(PAIRS / "collate.json")
    cases = [(case["split"], case["batch"]) for case in recorded["collate"]]
    cases += [
        (recorded[key]["split"], x) for key in ("train_dataloader", "eval_dataloader") for x in recorded[key]["batches"]
    ]
    for split, batch in (case for case in cases if case[1]):
        opened, rows, inputs = (
            task.open(task.config.data, split, training=False),
            np.array(batch["id"]),
            batch["net_input"],
        )
        ours = opened.sources.read(rows, len(inputs["src_tokens"][0]), 0)
        assert (ours["source"].tolist(), ours["source_lengths"].tolist()) == (
            inputs["src_tokens"],
            inputs["src_lengths"],
        )
        if batch["target"]:
            ours = decoder_arrays(opened.targets, rows, len(batch["target"][0]))
            assert ours["target"][:, 0].tolist() == batch["target"]
            assert ours["previous"][:, 0].tolist() == inputs["prev_output_tokens"]


def test_batches_hold_the_rows_that_the_originals_do_within_the_same_budgets():
    recorded = read_json(PAIRS / "batches.json")
    for case in recorded["batches_by_size"] + recorded["shuffled_batches_by_size"]:
        settings = case["settings"]
        if case.get("source_only") or "sample" in settings or "error" in case:
            continue
        source_limit, target_limit = np.broadcast_to(settings.get("max_positions", 1024), 2).tolist()
        budget, rows = settings.get("max_tokens", 10**4), settings.get("max_sentences")
        limits = {"max_source_positions": source_limit, "max_target_positions": target_limit}
        task = task_for(PAIRS / "bin", max_tokens=budget, max_sentences=rows, **limits)
        if budget == 12:
            with pytest.raises(UserError, match="too few for one row"):
                task.source(task.config.data, case["split"], training=True)
            continue
        batches = list(task.source(task.config.data, case["split"], training=True).plan)
        own = len(DATASET["splits"][case["split"]]["source"])
        assert sorted(i for x in batches for i in x.indices if i < own) == sorted(i for x in case["batches"] for i in x)
        assert all(batch.rows * batch.width <= budget and batch.rows <= (rows or budget) for batch in batches)


@hypothesis.given(st.integers(1, 30), st.booleans(), st.integers(0, 9))
def test_short_epochs_use_every_row_before_any_twice(size, in_order, seed):
    lengths = np.random.default_rng(seed).integers(1, 20, 100)
    plan = BatchPlan(lengths, 40, order=Order(epoch_batches=size, mix_batches=not in_order))
    whole = len(BatchPlan(lengths, 40))
    epochs = [[plan.batch(index, seed, epoch) for index in range(size)] for epoch in range(whole)]
    assert (np.bincount(np.concatenate([batch.indices for epoch in epochs for batch in epoch])) == size).all()
    early = [index for epoch in epochs[: whole // size] for batch in epoch for index in batch.indices]
    assert len(set(early)) == len(early)
    assert not in_order or all(np.diff([batch.width for batch in epoch]).min(initial=0) >= 0 for epoch in epochs)


def test_sorting_by_source_size_holds_across_buckets_and_every_host_takes_every_step():
    task = task_for(PAIRS / "bin", max_tokens=40, sort_by_source_size=True)
    source = task.source(task.config.data, "train", training=True)
    batches = [source.plan.batch(index, seed=3) for index in range(len(source.plan))]
    hosts = [[read_batch(source.examples, x, Layout(3, (host,))) for host in range(3)] for x in batches]
    sizes = [n for step in hosts for part in step for n in part["source_lengths"].ravel() if n]
    assert len(sizes) == 85 and sizes == sorted(sizes)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["train.pt-BR-en.pt-BR.idx", "train.pt-BR-en.en.idx"], ("pt-BR", "en")),
        (["train.fr", "train.en", "train.ids"], ("en", "fr")),
        (["train.de-en.de.idx", "train.fr-en.fr.idx"], "give de-en and fr-en"),
        (["valid.de"], "no pair"),
    ],
)
def test_the_pair_is_inferred_or_the_ambiguity_named(tmp_path, names, expected):
    for name in names:
        (tmp_path / name).touch()
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            pairs.infer_pair(tmp_path, "train")
    else:
        assert pairs.infer_pair(tmp_path, "train") == expected


def test_sides_of_different_length_are_refused(tmp_path):
    (tmp_path / "train.de").write_text("a\nb\n")
    (tmp_path / "train.en").write_text("a\n")
    with pytest.raises(UserError, match=r"Line 2 .*train\.de has 2 lines, .*train\.en has 1"):
        task_for(tmp_path)


def test_multi30k_needs_few_shapes_and_little_padding(real_data, tmp_path):
    for path in (real_data / "multi30k").glob("*.xz"):
        (tmp_path / path.stem).write_bytes(lzma.decompress(path.read_bytes()))
    task = task_for(tmp_path, max_tokens=2048)
    sources = [task.source(task.config.data, split, training=split == "train") for split in ("train", "valid")]
    batches = [read_batch(source.examples, batch, Layout()) for source in sources for batch in source.plan]
    assert len({(batch["source"].shape, batch["target"].shape) for batch in batches}) <= 16
    tokens = np.concatenate([batch[side].ravel() for batch in batches for side in ("source", "target")])
    assert (tokens == 1).mean() <= 0.2
