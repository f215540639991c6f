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
    from unitjax.data.prepare import prepare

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


def write_lifelike_heads():
    """Weights that make an untrained model change unit every 2 or 3 frames, as a trained one does.

    With tied embeddings it would otherwise pick its input again for ever; the negative norm turns that round.
    """
    # The slope leaves out the features whose sinusoids barely move, which would shift every duration alike.
    slope = np.zeros((1, 512))
    slope[0, :32] = np.random.default_rng(0).choice([-0.07, 0.07], 32)
    np.savez("heads.npz", norm=-np.ones(512, "f4"), slope=np.float32(slope), bias=np.float32([2.5]))


def make_model():
    """Stands in for the checkpoint that fairseq would make."""
    import unitjax
    from unitjax.training import checkpoints

    changes = {"data.tokens_per_sample": 64, "data.max_tokens": 64, "model.max_target_positions": 6144}
    changes |= {"data.path": "bin", "data.valid_subset": None, "train.max_update": 1, "train.update_freq": 1}
    model = checkpoints.read(unitjax.fit(unitjax.load_config("dgslm_base", changes), "untrained").workdir)
    heads = np.load("heads.npz")
    params = {
        "final_norm.scale": heads["norm"],
        "duration_heads.kernel": heads["slope"].T,
        "duration_heads.bias": heads["bias"],
    }
    checkpoints.write(checkpoints.locate("model"), dataclasses.replace(model, params=model.params | params))
