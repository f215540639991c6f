"""One measurement of unitjax's smaller tasks, and the inputs that both sides share. It is run like unitjax_side.py."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
from unitjax_side import timed

import unitjax

MULTI30K = Path(__file__).parents[1] / "multi30k.py"
RECIPES = {
    "translation": (MULTI30K, {"data.path": "pairs", "data.threshold": 0}),
    "speech_to_text": ("speech_to_text_s", {"data.path": "speech", "data.max_tokens": 8000}),
    "speech_to_unit": (
        "speech_to_unit_fisher",
        {"data.path": "speech", "data.max_tokens": 8000, "data.multitask_config_yaml": "multitask.yaml"},
    ),
    "text_to_unit": ("text_to_unit_s", {"data.path": "phones", "data.max_tokens": 4000, "loss.label_smoothing": 0}),
}


def task_data(precision):
    from unitjax.data.preparation.binaries import prepare_pair
    from unitjax.tasks.loading import read_checkpoint

    manifest = read_checkpoint("multi30k").manifest
    for side, text in manifest["assets"]["dictionaries"].items():
        Path(side).write_text(text, encoding="utf-8")
    Path("text").symlink_to(manifest["config"]["data"]["path"])
    prepare_pair(Path("text"), Path("pairs"), source_lang="de", srcdict=Path("source"), tgtdict=Path("target"))

    # The sample's rows ten times over, so that buckets fill as in a real corpus. The original reads only codes.
    phones = Path(shutil.copytree("phone2unit", "phones", copy_function=shutil.copyfile))
    phones.chmod(0o755)
    header, *rows = (phones / "train_exmples.tsv").read_text().splitlines(keepends=True)
    (phones / "train.tsv").write_text(header + "".join(rows) * 10)
    shutil.copy(phones / "dict.phn.txt", phones / "dict.PHN.txt")
    (phones / "config.yaml").write_text((phones / "config.yaml").read_text().replace("dict.phn.txt", "codes.txt"))
    (phones / "codes.txt").write_text("".join(f"{code} 1\n" for code in range(42)))
    write_speech(Path("speech"), np.random.default_rng(0))


def write_speech(folder, random):
    """Noise of 2 to 12 seconds, with about 3 words, 35 units and 12 letters a second."""

    def symbols(count, rate):
        return " ".join(map(str, random.integers(count, size=int(frames * rate * random.uniform(0.008, 0.012)))))

    (folder / "letters").mkdir(parents=True)
    rows = ["id\taudio\tn_frames\ttgt_text\tsrc_audio\tsrc_n_frames\ttgt_audio\ttgt_n_frames"]
    letters = ["id\ttgt_text"]
    for index, frames in enumerate(random.integers(200, 1200, 2000)):
        path, units = folder.absolute() / f"{frames}.npy", symbols(100, 35)
        if not path.exists():
            np.save(path, random.standard_normal((frames, 80), np.float32))
        rows.append(f"{index}\t{path}\t{frames}\t{symbols(5000, 3)}\t{path}\t{frames}\t{units}\t{len(units.split())}")
        letters.append(f"{index}\t{symbols(30, 12)}")
    (folder / "train.tsv").write_text("\n".join(rows))
    (folder / "letters/train.tsv").write_text("\n".join(letters))
    for name, count in (("dict.txt", 5000), ("letters/dict.txt", 30)):
        (folder / name).write_text("".join(f"{symbol} 1\n" for symbol in range(count)))
    (folder / "config.yaml").write_text("transforms: {'*': [utterance_cmvn]}")
    where = folder.absolute() / "letters"
    (folder / "multitask.yaml").write_text(f"letters: {{decoder_type: ctc, dict: {where}/dict.txt, data: {where}}}")


def task_weights(precision):
    """Our trained translation weights under fairseq's names. Converting their indices shows where each belongs."""
    from unitjax.interop.fairseq import FairseqCheckpoint
    from unitjax.tasks.loading import read_checkpoint
    from unitjax.tasks.registry import find

    if not Path("translation.pt").exists():
        return
    checkpoint, total = FairseqCheckpoint(Path("translation.pt")), 0
    del checkpoint.weights["decoder.output_projection.weight"]  # tied
    checkpoint.discard("decoder.output_projection")
    for name, value in checkpoint.weights.items():
        checkpoint.weights[name], total = total + np.arange(value.size).reshape(value.shape), total + value.size
    flat, trained = np.zeros(total, np.float32), read_checkpoint("multi30k").params
    for name, indices in find("translation").task.from_fairseq(checkpoint, Path("pairs")).params.items():
        flat[indices.astype(int)] = trained[name]
    np.savez("weights.npz", **{name: flat[indices] for name, indices in checkpoint.weights.items()})


def task_train(precision, name, steps):
    """The trainer's input pipeline and update. The same steps run twice, since the first time compiles."""
    import jax

    from unitjax.backend import runtime, sharding
    from unitjax.data.batching.pipeline import Layout, training_batches
    from unitjax.tasks import registry
    from unitjax.training import step
    from unitjax.training.optimizer import Optimizer

    runtime.use_compile_cache()
    recipe, changes = RECIPES[name]
    config, kind = unitjax.load_config(recipe, changes | {"train.update_freq": 1}), registry.find(name).task
    task = kind(config, kind.gather_assets(config, None), runtime.choose_backend(precision))
    source, mesh = task.source(config.data, "train", training=True), sharding.device_mesh()
    optimizer = Optimizer(config.optimizer, 10**5)
    abstract = step.abstract_state(task.abstract_model.shapes, optimizer, mesh, sharded=False)
    update = step.compile_update(task, optimizer, abstract, scale_loss=task.backend.scales_loss)
    seed = sharding.place(np.uint32(1), mesh)
    fresh = jax.jit(
        lambda key: step.State.fresh(task.abstract_model.initialize(key), optimizer),
        out_shardings=step.shardings(abstract),
    )
    layout = Layout(mesh.size, sharding.local_positions(mesh), 1, (runtime.pass_frames() or 0) * task.pass_scale)
    state, results = fresh(jax.random.key(0)), []

    def run(again):
        nonlocal state
        results.clear()
        for batch in training_batches([source], range(steps), layout, 1):
            state, stats = update(state, step.to_devices(batch, mesh), seed)
            results.append(jax.device_get(stats))
            if not again:
                runtime.release_free_memory()

    first, seconds = timed(run, 2)
    total = step.add_up(results)
    return {"first": first, "seconds": [seconds * 10**4 / task.metrics(total["sums"], total["counts"])["frames"]]}


def task_translate(precision):
    model, lines = unitjax.load("multi30k", precision=precision), Path("text/test.de").read_text("utf-8").splitlines()
    first, *seconds = timed(lambda _: model.generate(lines, beam=5), 3)
    return {"first": first, "seconds": seconds}


def task_batches(precision):
    from unitjax.data.batching.examples import ExampleConfig, Selection
    from unitjax.data.batching.plan import Order

    sources, targets = np.random.default_rng(0).gamma(4, 7, (2, 5 * 10**6)).astype(np.int32) + 1

    def build(epoch):
        faults = {"long source": sources > 1024, "long target": targets > 1024}
        selection = Selection(np.maximum(sources, targets), faults, str, skip=True)
        plan = selection.plan(ExampleConfig(num_batch_buckets=12), 1, Order(), training=True)
        return [plan.batch(index, 1, epoch) for index in range(len(plan))], *map(selection.widths, (sources, targets))

    return {"seconds": timed(build, 2)}


def task_speak(precision):
    from unitjax.tasks.text_to_unit.flags import Prosody

    model, options = (
        unitjax.load("speaker.pt", "phones", precision=precision),
        Prosody(phone_names="phones/dict.phn.txt"),
    )
    first, *seconds = timed(lambda _: list(model.output_lines(Path("phones/genset_examples.tsv"), options)), 2)
    return {"first": first, "seconds": seconds}


def task_g2p(precision):
    model = unitjax.load("cmudict", precision=precision)
    words = [entry.graphemes for entry in model.config.data.entries("test")][: 10**4]
    first, *seconds = timed(lambda _: model.generate(words), 3)
    return {"first": first, "seconds": seconds}


if __name__ == "__main__":
    kind, precision, settings = sys.argv[1:]
    Path("result.json").write_text(json.dumps(globals()[kind](precision, **json.loads(settings)) or {}))
