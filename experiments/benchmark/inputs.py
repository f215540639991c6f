"""The data and weights that both sides share, written into the working folder."""

import dataclasses
import json
from pathlib import Path

import numpy as np

UNITS, CHANNELS = 500, ("unitA", "unitB")
SPLIT_FRAMES = {"train": 72 * 6144, "valid": 3 * 6144}


def read_units(folder):
    """[channel, time] from a folder of 500-unit text, or else random runs of 2 or 3 frames."""
    if folder:
        return np.array([(folder / f"train.{channel}").read_text().split() for channel in CHANNELS], int)
    random = np.random.default_rng(0)
    return np.array(
        [np.repeat(random.integers(UNITS, size=20_000), random.integers(2, 4, 20_000))[:40_000] for _ in CHANNELS]
    )


def write_data(units):
    from unitjax.data.preparation.binaries import prepare

    Path("text").mkdir()
    Path("dict.txt").write_text("".join(f"{unit} 1\n" for unit in range(UNITS)))
    for split, frames in SPLIT_FRAMES.items():
        for channel, row in zip(CHANNELS, units, strict=True):
            np.savetxt(f"text/{split}.{channel}", np.resize(row, (1, frames - 1)), fmt="%d")
    prepare(Path("text"), Path("bin"), srcdict=Path("dict.txt"))


def write_prompts(units, lengths):
    starts = np.linspace(500, units.shape[1] - max(lengths), len(lengths), dtype=int)
    with Path("prompts.jsonl").open("w") as file:
        for start, length in zip(starts, lengths, strict=True):
            channels = {
                name: " ".join(map(str, row[start : start + length])) for name, row in zip(CHANNELS, units, strict=True)
            }
            print(json.dumps({"audio": str(start), **channels}), file=file)


def make_model():
    """Writes untrained weights that change unit every 2 or 3 frames, as trained ones do, and the changes for fairseq.

    With tied embeddings the model would otherwise pick its input again for ever; a negative norm turns that round.
    """
    import unitjax
    from unitjax.tasks.loading import read_checkpoint
    from unitjax.training import checkpoints, sharing

    untrained, data = "checkpoints/checkpoint_last.pt", "bin"  # fairseq's, if it takes part
    if not Path(untrained).exists():
        changes = {"data.tokens_per_sample": 64, "data.max_tokens": 64, "model.max_target_positions": 6144}
        changes |= {"data.path": "bin", "data.valid_subset": None, "train.max_update": 1, "train.update_freq": 1}
        untrained, data = unitjax.fit(unitjax.load_config("dgslm_base", changes), "untrained").workdir, None

    random = np.random.default_rng(0)
    dialogue = {channel: np.repeat(random.integers(UNITS, size=256), 2) for channel in CHANNELS}
    states = unitjax.load(untrained, data).features([dialogue])[0]["unitA"]
    normed = (states.mean(1, keepdims=True) - states) / states.std(1, keepdims=True)
    slope = np.pad(random.normal(size=32), (0, 480))  # the other features' sinusoids would make durations drift
    slope *= 0.3 / (normed @ slope).std()
    heads = {"norm": -np.ones(512), "slope": slope[None], "bias": 2.5 - (normed @ slope).mean(keepdims=True)}
    heads = {name: np.float32(value) for name, value in heads.items()}
    np.savez("heads.npz", **heads)

    model = read_checkpoint(untrained, data)
    params = {"final_norm.scale": heads["norm"], "duration_heads.kernel": heads["slope"].T}
    params["duration_heads.bias"] = heads["bias"]
    sharing.write_model(checkpoints.locate("model"), dataclasses.replace(model, params=model.params | params))
