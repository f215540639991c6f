"""python -m experiments.turn_taking --data=DIR

Trains the default dialogue model on two-channel units, and prints how it takes and predicts turns on the valid split.
The same command resumes.
"""

from pathlib import Path
from typing import Literal

import tyro

import unitjax

RECIPES = {
    "short": {"train.max_update": 800},
    "long": {"train.max_update": 4500, "data.tokens_per_sample": 512, "optimizer.lr": 5e-3},
}


def main(
    data: str,
    recipe: Literal["short", "long"] = "short",
    seeds: tuple[int, ...] = (1, 2, 3),
    silent_units: tuple[int, ...] = (0, 1),
    prompts: int = 360,
    workdir: Path = Path("runs/turn_taking"),
):
    for seed in seeds:
        changes = {"data.path": data, "data.silent_units": silent_units, "data.max_tokens": 4096, "train.seed": seed}
        config = unitjax.load_config("dgslm", changes | {"train.save_interval_updates": 1000} | RECIPES[recipe])
        outcome = unitjax.fit(config, workdir / f"{recipe}-{seed}")
        model, scores = unitjax.load(outcome.workdir / "latest"), outcome.validation
        print(f"## Seed {seed}\n\nNLL given a change {scores['change_nll']:.3f}, of a frame {scores['next_nll']:.4f}")
        free = unitjax.compare_turns(model, temperatures=(1.0,), prompts=prompts, seed=seed)
        answering = unitjax.compare_turns(
            model, temperatures=(1.0,), prompts=prompts // 3, seed=seed, given=model.speakers[0]
        )
        shares = ", ".join(f"{name}: {share:.3f}" for name, share in answering.talking_over.items())
        print("", free, f"Talking over a given speaker: {shares}", sep="\n\n")
        print("", unitjax.score_turn_predictions(model), "", sep="\n", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
