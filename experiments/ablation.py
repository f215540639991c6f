"""python -m experiments.ablation --data=DIR

Trains DLM-1 to DLM-5 small on two-channel units, and prints a Markdown table. The same command resumes.
"""

import dataclasses
from pathlib import Path

import numpy as np
import tyro

import unitjax

VARIANTS = range(1, 6)


@dataclasses.dataclass
class Arguments:
    data: str
    """A folder of train and valid units."""
    workdir: Path = Path("runs/ablation")
    updates: int = 1600
    seeds: tuple[int, ...] = (1, 2)
    silent_units: tuple[int, ...] = (0, 1)
    prompts: int = 60
    """Validation excerpts to continue."""
    frames: int = 500
    """Frames in each continuation."""


def small(variant, seed, arguments):
    """The sizes of dgslm_small, with the variant's losses and, if it has any, cross-attention."""
    published = unitjax.load_config(f"dlm{variant}")
    changes = {
        "data.path": arguments.data,
        "loss": dataclasses.asdict(published.loss),
        "optimizer.lr_scheduler": "polynomial_decay",
        "train": {"seed": seed, "max_update": arguments.updates, "save_interval_updates": 800, "log_interval": 100},
    }
    return unitjax.load_config(
        "dgslm_small", changes | ({} if published.model.cross_layers else {"model.decoder_cross_layers": 0})
    )


def seconds_a_minute(turns):
    return [events.seconds_per_minute for events in turns.events.values()]


def main(arguments):
    results = {variant: [] for variant in VARIANTS}
    for seed in arguments.seeds:
        for variant in VARIANTS:
            outcome = unitjax.fit(small(variant, seed, arguments), arguments.workdir / f"dlm{variant}-{seed}")
            results[variant].append(outcome)

    print("| Model | Edge NLL | Edge accuracy, % | Duration MAE | IPU | Pause | Gap | Overlap |\n" + "|---" * 8 + "|")
    for variant, outcomes in results.items():
        rows = []
        for outcome in outcomes:
            scores, options = outcome.validation, {"prompts": arguments.prompts, "frames": arguments.frames}
            model = unitjax.load(outcome.workdir / "latest")  # the step that the scores are of
            turns = unitjax.compare_turns(
                model, silent_units=arguments.silent_units, temperatures=(1.0,), **options
            ).turns
            losses = [scores["edge_nll"], 100 * scores["edge_accuracy"], scores.get("duration_mae", np.nan)]
            rows.append(losses + seconds_a_minute(turns["T = 1"]))
        cells = (
            "-" if np.isnan(column).any() else f"{column.mean():.{digits}f} ± {np.ptp(column) / 2:.{digits}f}"
            for column, digits in zip(np.array(rows).T, (3, 1, 2, 1, 1, 1, 1), strict=True)
        )
        print(f"| DLM-{variant} | {' | '.join(cells)} |", flush=True)
    print(f"| Real | - | - | - | {' | '.join(f'{value:.1f}' for value in seconds_a_minute(turns['real']))} |")


if __name__ == "__main__":
    main(tyro.cli(Arguments))
