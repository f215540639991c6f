"""The dialogue task against fairseq's own outputs."""

import functools

import jax
import numpy as np
import pytest

from tests.support import DIALOGUE, REFERENCE_MODELS, read_json, reference_model
from unitjax.backend.runtime import choose_backend
from unitjax.backend.sharding import device_mesh, local_positions, place
from unitjax.data.batching.pipeline import Layout, read_batch
from unitjax.data.batching.plan import Batch
from unitjax.data.corpus import Corpus, open_split
from unitjax.interop import speech_dlm
from unitjax.interop.fairseq import FairseqCheckpoint
from unitjax.tasks.dialogue.task import Dialogue
from unitjax.tasks.loading import read_checkpoint
from unitjax.training.config import OptimizerConfig
from unitjax.training.optimizer import Optimizer
from unitjax.training.step import State, abstract_state, compile_update, to_devices

close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)


@functools.cache
def opened(name):
    """The task, its weights, the validation blocks, and all of those as one padded batch."""
    checkpoint = read_checkpoint(DIALOGUE / f"{name}.pt", DIALOGUE / "bin")
    task = Dialogue.restore(checkpoint, choose_backend("float32"))
    corpus = Corpus(open_split(DIALOGUE / "bin", "valid", task.channels), task.dictionaries, "")
    blocks = task.config.data.blocks(corpus, "valid", task.config.train.seed, 0, task.context)
    examples = task.block_source(blocks, "valid", 4096, task.context, skip=False).examples
    lengths = examples.blocks.lengths
    return task, checkpoint.params, examples, examples.read(np.arange(len(lengths)), lengths.max(), 0)


def pairs(task):
    """The fixtures' name of each (channel, head)."""
    names = task.channels
    return {
        (index, head): f"{name}-{names[(index + head) % len(names)]}"
        for index, name in enumerate(names)
        for head in range(task.criterion.heads)
    }


@pytest.mark.parametrize("name", REFERENCE_MODELS)
def test_targets(name):
    task, _, examples, batch = opened(name)
    expected = np.load(DIALOGUE / f"{name}.blocks.npz")
    checked = [key.split("/") for key in expected if "-" not in key]
    assert len({row for row, _, _ in checked}) == len(examples.blocks.lengths)
    for row, kind, channel in checked:
        length = examples.blocks.lengths[int(row)]
        ours = {name: array[int(row), task.channels.index(channel), :length] for name, array in batch.items()}
        edges = np.flatnonzero(ours["edge"])
        places = edges + examples.delayed
        places = places[places < length]
        theirs = expected[f"{row}/{kind}/{channel}"]
        if kind == "duration":
            assert np.flatnonzero(ours["duration"]).tolist() == places.tolist()
            theirs = theirs[: len(places)]
        values = {"source": ours["source"], "next": ours["target"], "edge": ours["target"][edges]}
        values |= {"edge_indices": edges, "duration": ours["duration"][places]}
        assert values[kind].tolist() == theirs.tolist()


@pytest.mark.parametrize("name", REFERENCE_MODELS)
def test_logits_and_losses_of_blocks_run_alone_are_reached_in_a_padded_batch(name):
    task, params, _, batch = opened(name)

    @jax.jit
    def compute(params):
        model = task.bind(params)
        outputs = model.predict(model(batch["source"])[0])
        return outputs, task.criterion.sums(outputs, batch), task.counts(batch)

    outputs, sums, counts = jax.device_get(compute(params))
    expected = np.load(DIALOGUE / f"{name}.blocks.npz")
    blocks = read_json(DIALOGUE / f"{name}.json")["blocks"]
    for (channel, head), pair in pairs(task).items():
        for row in (0, 1, len(blocks) - 1):
            logits = expected[f"{row}/logits/{pair}"]
            close(outputs.logits[row, channel, : len(logits), head], logits)
            if outputs.durations is not None:
                close(
                    outputs.durations[row, channel, : len(logits), head], expected[f"{row}/predicted_duration/{pair}"]
                )
        for row, block in enumerate(blocks):
            for target, theirs in block[pair].items():
                close(sums[f"{target}_{'mae' if target == 'duration' else 'nll'}"][row, channel, head], theirs["sum"])
                assert sums[f"{target}_accuracy"][row, channel, head] == theirs["correct"]
                assert counts[target][row, channel, head] == theirs["count"]
    for row, block in enumerate(blocks):
        close(task.loss(*jax.tree.map(lambda x, row=row: x[row], (sums, counts))), block["objective"])


@pytest.mark.parametrize("name", ["dlm5", "options"])
def test_gradients(name):
    task, params, _, batch = opened(name)
    block = {key: array[:1] for key, array in batch.items()}

    def objective(params):
        return task.loss(*jax.tree.map(lambda x: x[0], (task.sums(params, block, None), task.counts(block))))

    theirs = FairseqCheckpoint(DIALOGUE / f"{name}.pt")
    theirs.weights |= np.load(DIALOGUE / f"{name}.grads.npz")
    if task.config.model.share_decoder_input_output_embed:  # a tied weight's gradient is recorded under one name
        theirs.weights["decoder.output_projection.0.weight"] = theirs.weights["decoder.embed_tokens.weight"]
    expected = speech_dlm.read_params(theirs, task.config.model)
    for parameter, gradient in jax.jit(jax.grad(objective))(params).items():
        close(gradient, expected[parameter], atol=1e-5, err_msg=parameter)


def test_forty_updates():
    task, params, examples, _ = opened("dlm5")
    mesh, optimizer = device_mesh(), Optimizer(OptimizerConfig(lr=0.01, warmup_updates=30), 40)
    update = compile_update(task, optimizer, abstract_state(task.abstract_model.shapes, optimizer, mesh, sharded=False))
    state, layout = place(State.fresh(params, optimizer), mesh), Layout(mesh.size, local_positions(mesh))
    late = []
    for step, expected in enumerate(read_json(DIALOGUE / "dlm5.json")["updates"]):
        batch = read_batch(examples, Batch(np.array([expected["block"]]), 1, 64), layout)
        state, stats = update(state, to_devices(batch, mesh), np.uint32(1))
        np.testing.assert_allclose(stats["lr"], expected["lr"], rtol=1e-5)
        if step < 28:
            close(stats["loss"], expected["objective"], rtol=1e-4 if step < 18 else 1e-2)
            close(stats["grad_norm"], expected["grad_norm"], rtol=1e-4 if step < 18 else 1e-2)
        else:
            late.append((stats["loss"], expected["objective"]))
    # Rounding grows about tenfold in four updates once the rate is high, so single late losses depend on the processor.
    close(*np.mean(late, 0), rtol=0.05)


def new_frames(case):
    return case["total_frames"] - len(next(iter(case["prompt"].values())).split())


@pytest.mark.parametrize("name", REFERENCE_MODELS)
def test_greedy_continuations(name):
    for case in read_json(DIALOGUE / f"{name}.json")["generation"]:
        options = {"frames": new_frames(case), "duration_temperature": case["duration_temperature"]}
        assert reference_model(name).sample([case["prompt"]], top_k=1, **options) == [case["greedy"]]


@pytest.mark.parametrize("name", ["dlm5", "dlm3", "dlm1", "mono"])
def test_beams_of_mixed_prompts_in_one_batch(name):
    cases = [case for case in read_json(DIALOGUE / f"{name}.json")["generation"] if "beam4" in case]
    (frames,) = {new_frames(case) for case in cases}
    results = reference_model(name).beam_search([case["prompt"] for case in cases], frames=frames, beam=4)
    for case, hypotheses in zip(cases, results, strict=True):
        for ours, theirs in zip(hypotheses, case["beam4"], strict=True):
            assert ours.units == theirs["units"]
            close(ours.score, theirs["score"])
            close(np.transpose(list(ours.frame_scores.values())), theirs["frame_scores"], atol=2e-4)


@pytest.mark.parametrize("folder", ["bin", "text"])
def test_evaluate_reports_the_mean_over_all_edges(folder):
    blocks = read_json(DIALOGUE / "dlm5.json")["blocks"]

    def mean(target, field, channels):
        parts = [block[f"{channel}-{channel}"][target] for block in blocks for channel in channels]
        return sum(part[field] for part in parts) / sum(part["count"] for part in parts)

    report = reference_model("dlm5").evaluate(DIALOGUE / folder)
    for ours, channels in [(report, ["unitA", "unitB"]), (report["channels"]["unitB"], ["unitB"])]:
        close(ours["edge_nll"], mean("edge", "sum", channels))
        close(ours["edge_accuracy"], mean("edge", "correct", channels))
        close(ours["duration_mae"], mean("duration", "sum", channels))
        close(ours["duration_accuracy"], mean("duration", "correct", channels))
