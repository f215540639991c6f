"""What is timed. The model is always dgslm_base."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    title: str
    kind: str  # the function that each side runs
    settings: dict = dataclasses.field(default_factory=dict)
    fairseq_precisions: tuple[str, ...] = ("float32", "bfloat16")  # the first round finds the faster


def training(name, rows, block, *, steps=3, published=False):
    against = "fairseq's published recipe" if published else "fairseq without attention dropout"
    settings = {"rows": rows, "block": block, "steps": steps, "fairseq_attention_dropout": 0.1 if published else 0.0}
    return Case(name, f"Training {rows} x {block}, against {against}", "train", settings, ("bfloat16",))


def decoding(name, prompts, frames, beam=None):
    after = prompts[0] if len(prompts) == 1 else f"{len(prompts)} prompts of {min(prompts)} to {max(prompts)}"
    title = f"{f'Beam {beam}' if beam else 'Sampling'}, {frames} frames after {after}"
    return Case(name, title, "decode", {"prompts": prompts, "frames": frames, "beam": beam})


SAMPLING = decoding("sample", [250], 250)
SUITES = {
    "cpu": [
        training("train-published", 2, 1024, steps=2, published=True),
        training("train", 2, 1024),
        training("train-long", 1, 6144, steps=1),
        SAMPLING,
        decoding("sample-long", [1500], 500),
        decoding("sample-mixed", [40, 70, 100, 130, 160, 190, 220, 250], 250),
        decoding("beam", [250], 250, beam=5),
        Case("generate", "`generate` process, 250 after 250", "generate", {"prompt": 250, "frames": 250}),
        Case("evaluate", "`evaluate` process, 3 blocks of 6144", "evaluate"),
        Case("preprocess", "`preprocess` process", "preprocess", fairseq_precisions=("float32",)),
        Case("pipeline", "Input pipeline, 10 M frames on one core", "pipeline", fairseq_precisions=()),
        # Shapes that nothing was tuned on.
        training("train-other", 5, 400),
        decoding("sample-other", [30, 90, 330], 120),
        decoding("beam-other", [100, 140], 100, beam=3),
    ],
    "gpu": [training("train", 3, 6144, steps=20), SAMPLING],
}
