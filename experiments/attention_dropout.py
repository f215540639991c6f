"""python -m experiments.attention_dropout"""

import itertools
import json
import statistics
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import tyro

import unitjax
from unitjax.backend.arrays import product
from unitjax.models.layers import attention
from unitjax.models.layers.dropout import dropout


def attention_with_a_mask_per_query(queries, keys, values, backend, context, dropout_rate, cache):
    """Causal attention with fairseq's form of dropout, by the plain formula. Training has no cache and no lengths."""
    causal = jnp.tri(queries.shape[2], dtype=bool)
    queries, keys, values = (x.swapaxes(2, 3) for x in (queries * queries.shape[-1] ** -0.5, keys, values))
    scores = product("...qd,...kd->...qk", queries, keys, jnp.float32)
    weights = dropout(jax.nn.softmax(jnp.where(causal, scores, -jnp.inf)), dropout_rate, context.rng)
    return product("...qk,...kd->...qd", weights, values, jnp.float32).swapaxes(2, 3), None


FORMS = {
    "none": (attention.attend, 0.0),
    "a mask per key (ours)": (attention.attend, 0.1),
    "a mask per query and key": (attention_with_a_mask_per_query, 0.1),
}


def main(data: Path, lines: int = 2, updates: int = 400, seeds: tuple[int, ...] = (1, 2, 3)):
    """Compares forms of attention dropout by the best validation loss on a corpus small enough to overfit.

    Args:
        data: A folder of train and valid text.
        lines: How many lines of each split to use.
        updates: Updates in each run.
        seeds: One run of each form for each.
    """
    with tempfile.TemporaryDirectory() as folder:
        for name in (f"{split}.unit{channel}" for split in ("train", "valid") for channel in "AB"):
            with (data / name).open() as file:
                Path(folder, name).write_text("".join(itertools.islice(file, lines)))
        for form, (attend, rate) in FORMS.items():
            jax.clear_caches()
            runs = []
            for seed in seeds:
                changes = {"data.path": folder, "model.attention_dropout": rate, "train.seed": seed}
                changes |= {"train.max_update": updates, "train.save_interval_updates": 25}
                with mock.patch.object(attention, "attend", attend):
                    workdir = unitjax.fit(
                        unitjax.load_config("dgslm_small", changes), f"{folder}/{form}-{seed}"
                    ).workdir
                log = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
                curve = [line for line in log if "valid_loss" in line]
                best = min(curve, key=lambda line: line["valid_loss"])
                runs.append(best["valid_loss"])
                nll = min(line["valid_edge_nll"] for line in curve)
                print(f"  seed {seed}: {runs[-1]:.3f} at step {best['step']}", end=", ")
                print(f"{curve[-1]['valid_loss']:.3f} at the end; best edge NLL {nll:.3f}")
            print(f"{form}: mean {statistics.mean(runs):.3f}, from {min(runs):.3f} to {max(runs):.3f}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
