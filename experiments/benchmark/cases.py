"""What is timed. In the cpu and gpu suites, the model is dgslm_base."""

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


def task_training(name, title, steps):
    title = f"Training {title}, 10,000 target tokens"
    return Case(f"train-{name}", title, "task_train", {"name": name, "steps": steps})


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
        Case("stream", "Streaming, a chunk of 80 ms with 30 s of context", "stream", fairseq_precisions=()),
        Case("generate", "`generate` process, 250 after 250", "generate", {"prompt": 250, "frames": 250}),
        Case("evaluate", "`evaluate` process, 3 blocks of 6144", "evaluate"),
        Case("preprocess", "`preprocess` process", "preprocess", fairseq_precisions=("float32",)),
        Case("pipeline", "Input pipeline, 10 M frames on one core", "pipeline", fairseq_precisions=()),
        # Shapes that nothing was tuned on.
        training("train-other", 5, 400),
        decoding("sample-other", [30, 90, 330], 120),
        decoding("beam-other", [100, 140], 100, beam=3),
    ],
    "tasks": [
        task_training("translation", "on Multi30k", 24),
        task_training("speech_to_text", "`speech_to_text_s`", 4),
        task_training("speech_to_unit", "`speech_to_unit_fisher` with a CTC task", 4),
        task_training("text_to_unit", "`text_to_unit_s`", 3),
        Case("translate", "Beam 5 over Multi30k's 1,000 test sentences", "task_translate"),
        Case("batches", "An epoch's batches for 5 M pairs", "task_batches", fairseq_precisions=("float32",)),
        Case("speak", "Units for SpeechLM's 100 sample sentences", "task_speak"),
        Case("g2p", "Pronouncing 10,000 words", "task_g2p", fairseq_precisions=()),
    ],
    "audio": [
        Case("encode", "Layer 6 of wav2vec 2.0 base, for a minute of stereo, against transformers", "audio_encode"),
        Case("mimi-encode", "Mimi's units for 20 s of stereo, against transformers", "audio_mimi_encode"),
        Case("mimi-decode", "Mimi's decoder for 20 s of stereo, against transformers", "audio_mimi_decode"),
        Case("vocode", "Vocoding 20 s of stereo", "audio_vocode", fairseq_precisions=("float32",)),
    ],
    "gpu": [training("train", 3, 6144, steps=20), SAMPLING],
}
