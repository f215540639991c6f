"""python -m experiments.compile_check"""

import re
import sys
import tempfile
import time
from typing import Literal

import jax
import numpy as np
import tyro

import unitjax
from experiments.abstract import shaped, update_and_arguments
from experiments.compiling import BACKENDS, pretending, use_gpu_compiler
from unitjax.backend.sharding import device_mesh
from unitjax.data.batching.pipeline import Layout, read_batch
from unitjax.tasks import registry
from unitjax.training.checkpoints import Checkpoint
from unitjax.training.optimizer import Optimizer
from unitjax.training.run import Run
from unitjax.training.step import BATCH, Evaluator, abstract_state, compile_update

Hardware = Literal["H100", "V100", "TPU"]
KERNEL_BUDGET = 160  # in a sampling pass of dgslm_base on an H100
PROMPT = [{"unitA": "7 7 12", "unitB": "0 0 0"}]
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?\S+ = .*? ([a-z][a-z-]*)\((.*)$", re.M)


def pass_operations(program):
    """The kinds of operation that one pass of a decoding loop launches, or None if the program has no such loop."""
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) \([^\n]*\{\n(.*?)^\}", program, re.M | re.S))

    def launched(name):
        for kind, rest in _INSTRUCTION.findall(bodies[name]):
            if kind == "call":
                yield from launched(re.search(r"to_apply=(%[\w.-]+)", rest)[1])
            elif kind not in _FREE:
                yield kind

    loops = re.findall(r" while\(.*body=(%[\w.-]+).*op_name=\"[^\"]*/passes/while\"", program)
    return list(launched(loops[0])) if loops else None


def training(task, source, hardware):
    """Compiles the update and the evaluation, at an odd and an even width if the data has both."""
    mesh, config = device_mesh(), task.config
    optimizer = Optimizer(config.optimizer, config.train.max_update, task.optimizer)
    state = abstract_state(task.abstract_model.shapes, optimizer, mesh, sharded=False)
    update = compile_update(task, optimizer, state, scale_loss=BACKENDS[hardware].scales_loss)
    batches = {
        batch.width % 2: shaped(read_batch(source.examples, batch, Layout()), mesh, BATCH) for batch in source.plan
    }
    for batch in batches.values():
        update(state, batch, np.uint32(0))
    Evaluator(task, mesh).statistics(state.params, batch)


def decoding(model):
    """The model's ways of decoding, by name."""
    if (name := model.config.task) == "dialogue":
        return {
            "sampling": lambda: model.sample(PROMPT, frames=250, top_k=20),
            "beam search": lambda: model.beam_search(PROMPT, frames=250),
            "stream": model.stream,
        }
    if name == "g2p":
        return {"beam search": lambda: model.beam_search(["ab"])}
    if name == "text_to_unit":
        return {"generation": lambda: model.generate([model.dictionaries["phones"].rows[0][0]])}
    inputs = [
        model.dictionaries["source"].rows[0][0] if name == "translation" else np.ones((9, model.task.frontend.width))
    ]
    return {"sampling": lambda: model.sample(inputs), "beam search": lambda: model.beam_search(inputs)}


def cases(hardware):
    """Each case's name, its number of devices, and the call that compiles it."""

    def of_config(name, changes):
        config = unitjax.load_config(name, changes)
        kind, model_type = registry.find(config.task)
        with tempfile.TemporaryDirectory() as folder, Run(folder) as run:
            task, (source, *_), *_ = kind.for_training(config, BACKENDS[hardware], run, None)
        yield f"{name}: training", 1, lambda: training(task, source, hardware)
        params = {key: np.zeros(x.shape, x.dtype) for key, x in task.abstract_model.shapes.items()}
        with pretending(hardware):
            model = model_type([task], [Checkpoint(name, {}, params)])
        for way in decoding(model):
            yield (
                f"{name}: {way}",
                1,
                lambda way=way: decoding(model_type([task], [Checkpoint(name, {}, params)]))[way](),
            )

    def sharded():
        config = unitjax.load_config("dgslm_big", {"train.fully_sharded": True, "data.max_tokens": 8 * 6144})
        update, arguments = update_and_arguments(config, device_mesh(), BACKENDS[hardware])
        update(*arguments)

    yield from of_config("dgslm_base", {"data.add_bos_token": True, "train.update_freq": 1})
    yield from of_config("dgslm", {})
    for name in list(registry.BUILT_IN)[1:-1]:  # a voice needs recordings
        yield from of_config(name, {"model.encoder_layers": 1, "data.num_batch_buckets": 12})
    if hardware == "H100":
        yield "dgslm_big: fully sharded training", 8, sharded


def faults(name, hardware, program):
    if hardware == "TPU":
        return
    if re.search(r"\b614[456],614[456]\]", program.text):
        yield "it holds an array of time by time"
    if hardware == "H100" and name.startswith("dgslm") and "training" in name and "fmha" not in program.text:
        yield "it does not use cuDNN attention"
    operations = pass_operations(program.text) or []
    if "while" in operations:
        yield "a decoding pass has an inner loop"
    if (name, hardware) == ("dgslm_base: sampling", "H100") and not 0 < len(operations) <= KERNEL_BUDGET:
        yield f"a pass has {len(operations)} kernels, and the budget is {KERNEL_BUDGET}"


def main(hardware: tuple[Hardware, ...] = ("H100", "V100", "TPU"), only: str = ""):
    """Compiles every task's programs for GPUs, and lowers them for a TPU, on a machine that has neither.

    Args:
        hardware: What to compile for. GPUs need JAX's CUDA plugin: pip install ".[cuda]".
        only: Take only the cases with this in their name.
    """
    if set(hardware) != {"TPU"}:
        use_gpu_compiler()
    failed = False
    for each in hardware:
        for name, devices, call in cases(each):
            if only not in name:
                continue
            start = time.perf_counter()
            with pretending(each, devices, only_first=name.endswith(("sampling", "search"))) as programs:
                call()
            problems = sorted({fault for program in programs for fault in faults(name, each, program)})
            failed |= bool(problems) or not programs
            kernels = [
                f", {len(found)} kernels a pass" for program in programs if (found := pass_operations(program.text))
            ]
            report = f"{len(programs)} program(s){''.join(kernels[:1])}, {time.perf_counter() - start:.0f} s"
            print(f"{each}, {name}: {report}", *(f"FAILED: {problem}" for problem in problems), sep=". ", flush=True)
            jax.clear_caches()
    sys.exit(failed)


if __name__ == "__main__":
    tyro.cli(main)
