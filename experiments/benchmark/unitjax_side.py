"""One measurement of unitjax, through its commands and `unitjax.load`.

Usage: python unitjax_side.py KIND PRECISION SETTINGS_JSON, in the benchmark's working folder.
"""

import importlib
import itertools
import json
import os
import shutil
import sys
import time
from pathlib import Path

import unitjax


def command(name, flags):
    sys.argv = [name, *flags.split()]
    importlib.import_module(f"unitjax.{name}").main()


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def timed(function, repeats):
    marks = [time.perf_counter()]
    for index in range(repeats):
        function(index)
        marks.append(time.perf_counter())
    return [end - start for start, end in itertools.pairwise(marks)]


def make_model(precision):
    importlib.import_module("inputs").make_model()


def product_rate(precision):
    """The best rate of a large matrix product, in operations a second."""
    import jax

    from unitjax.backend.arrays import product
    from unitjax.backend.runtime import choose_backend

    dtype, size = choose_backend(precision).dtype, 4096 if jax.default_backend() == "cpu" else 16384
    left, right = (
        jax.random.normal(jax.random.key(0), shape, dtype) for shape in ((size // 2, size), (size, size // 4))
    )
    multiply = jax.jit(lambda left, right: product("mk,kn->mn", left, right, dtype))
    best = min(timed(lambda _: multiply(left, right).block_until_ready(), 20))
    return {"rate": size**3 / 4 / best, "device": f"{jax.devices()[0].device_kind}, {dtype}"}


def train(precision, rows, block, steps, fairseq_attention_dropout):
    """Always the published recipe: our attention dropout costs next to nothing."""
    shutil.rmtree("run", ignore_errors=True)
    changes = {
        "data.path": "bin",
        "data.valid_subset": None,
        "data.tokens_per_sample": block,
        "data.max_tokens": rows * block,
    }
    changes |= {"train.update_freq": 1, "train.max_update": steps + 1, "train.log_interval": 1}
    changes |= {"train.finetune_from_model": "model", "train.precision": precision}
    command("train", "--config=dgslm_base --workdir=run " + " ".join(f"--config.{k}={v}" for k, v in changes.items()))
    marks = [line["seconds"] for line in read_jsonl("run/metrics.jsonl")]
    return {"first": marks[0], "seconds": [end - start for start, end in itertools.pairwise(marks)]}


def decode(precision, prompts, frames, beam):
    model, records, outputs = unitjax.load("model", precision=precision), read_jsonl("prompts.jsonl"), []

    def call(seed):
        if beam:
            outputs.extend(best.units for best, *_ in model.beam_search(records, frames=frames, beam=beam))
        else:
            outputs.extend(model.sample(records, frames=frames, top_k=20, seed=seed))

    first, *seconds = timed(call, 4)
    runs = [
        len(list(run))
        for units in outputs
        for text in units.values()
        for _, run in itertools.groupby(text.split()[-frames:])
    ]
    return {"first": first, "seconds": seconds, "mean_run": sum(runs) / len(runs)}


def stream(precision):
    """3,200 frames change window three times."""
    user = Path("text/train.unitA").read_text().split()[:3200]
    model, start = unitjax.load("model", precision=precision), time.perf_counter()
    live = model.stream(context=1500, top_k=20)
    first = time.perf_counter() - start
    seconds = timed(lambda index: live.step(user[4 * index : 4 * index + 4]), len(user) // 4)
    return {"first": first, "seconds": seconds[1500 // 4 :], "worst": max(seconds)}


def generate(precision, prompt, frames):
    flags = f"--checkpoint=model --input=prompts.jsonl --output=ours.jsonl --frames={frames} --top-k=20"
    command("generate", f"{flags} --precision={precision}")


def evaluate(precision):
    command("evaluate", f"--checkpoint=model --data=bin --tokens-per-sample=6144 --precision={precision}")


def preprocess(precision):
    shutil.rmtree("ours", ignore_errors=True)
    command("preprocess", "--data=corpus --destdir=ours")


def pipeline(precision):
    from unitjax.data.batching.pipeline import Layout, Source, training_batches
    from unitjax.data.batching.plan import BatchPlan
    from unitjax.data.corpus import Corpus
    from unitjax.data.dialogue import DataConfig, DialogueExamples

    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    data = DataConfig(tokens_per_sample=6144)
    split = data.open(Path("bin"), "train", ["unitA", "unitB"])
    blocks = data.blocks(Corpus(split, {name: shards[0].dictionary for name, shards in split.items()}, ""), "train", 1)
    source = Source(DialogueExamples(blocks, True, 256), BatchPlan(blocks.lengths, 72 * 6144))
    steps = range(-(-(10**7) // (72 * 6144)))
    return {"seconds": timed(lambda _: sum(1 for _ in training_batches([source], steps, Layout(), 1)), 3)}


if __name__ == "__main__":
    kind, precision, settings = sys.argv[1:]
    result = globals()[kind](precision, **json.loads(settings)) or {}
    if "jax" in sys.modules and (stats := sys.modules["jax"].devices()[0].memory_stats()):
        result["device_bytes"] = stats["peak_bytes_in_use"]
    Path("result.json").write_text(json.dumps(result))
