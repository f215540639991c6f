"""One measurement of fairseq, through its own commands and hub interface. It runs in fairseq's interpreter.

Usage: python fairseq_side.py KIND PRECISION SETTINGS_JSON, in the benchmark's working folder.
"""

import json
import os
import runpy
import shutil
import sys
import time
from pathlib import Path

RECIPE = """bin --task speech_dlm_task --criterion speech_dlm_criterion --arch speech_dlm --decoder-cross-layers 4
--share-decoder-input-output-embed --dropout 0.1 --optimizer adam --adam-betas (0.9,0.98) --clip-norm 1 --lr 0.0005
--lr-scheduler inverse_sqrt --warmup-updates 20000 --warmup-init-lr 1e-7 --max-target-positions 6144
--disable-validation --num-workers 0 --distributed-world-size 1 --required-batch-size-multiple 1"""


def command(module, flags):
    sys.argv = [module, *flags.split()]
    runpy.run_module(f"fairseq_cli.{module}", run_name="__main__")


def now():
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def load_models_in(precision):
    """fairseq's commands offer bfloat16 only on a TPU, so the models are cast as they are loaded."""
    import torch
    from fairseq import checkpoint_utils

    load = checkpoint_utils.load_model_ensemble_and_task

    def load_and_cast(*arguments, **options):
        models, *rest = load(*arguments, **options)
        return [model.to(getattr(torch, precision)) for model in models], *rest

    checkpoint_utils.load_model_ensemble_and_task = load_and_cast


def initialize(precision):
    command("train", f"{RECIPE} --tokens-per-sample 64 --max-tokens 64 --max-update 1 --no-save-optimizer-state")


def make_model(precision):
    import numpy as np
    import torch

    state, heads = torch.load("checkpoints/checkpoint_last.pt", weights_only=False), np.load("heads.npz")
    names = {
        "norm": "layer_norm.weight",
        "slope": "output_duration_prediction.0.weight",
        "bias": "output_duration_prediction.0.bias",
    }
    state["model"].update({f"decoder.{name}": torch.tensor(heads[key]) for key, name in names.items()})
    state["cfg"]["task"]["tokens_per_sample"] = 6144
    torch.save(state, "model.pt")


def train(precision, rows, block, steps, fairseq_attention_dropout):
    from fairseq import options
    from fairseq.dataclass.utils import convert_namespace_to_omegaconf
    from fairseq.trainer import Trainer
    from fairseq_cli.train import main

    flags = f"{RECIPE} --tokens-per-sample {block} --max-tokens {rows * block} --max-update {steps + 1} --no-save"
    flags += f" --attention-dropout {fairseq_attention_dropout} --restore-file model.pt --reset-optimizer"
    flags += " --reset-dataloader --reset-meters --reset-lr-scheduler"
    config = convert_namespace_to_omegaconf(options.parse_args_and_arch(options.get_training_parser(), flags.split()))
    config.common.bf16, config.common.fp16 = precision == "bfloat16", precision == "float16"
    step, times = Trainer.train_step, []

    def timed_step(trainer, samples):
        start = now()
        result = step(trainer, samples)
        if samples[0]["ntokens"] == 2 * rows * block:  # not the corpus's last, short batch
            times.append(now() - start)
        return result

    Trainer.train_step = timed_step
    main(config)
    return {"seconds": times[1:]}


def decode(precision, prompts, frames, beam):
    import torch
    from fairseq.models.speech_dlm import SpeechDLM

    load_models_in(precision)
    model = SpeechDLM.from_pretrained(".", "model.pt", str(Path("bin").resolve())).eval()
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    model.cfg.dataset.max_tokens, model.max_positions = 10**6, 6144
    records = map(json.loads, Path("prompts.jsonl").read_text().splitlines())
    units = [{channel: record[channel] for channel in ("unitA", "unitB")} for record in records]
    search = {"beam": beam} if beam else {"sampling": True, "sampling_topk": 20}
    model.sample(units, max_len_a=0, max_len_b=5, **search)
    start = now()
    model.sample(units, max_len_a=0, max_len_b=max(prompts) + frames, **search)
    return {"seconds": [now() - start]}


def generate(precision, prompt, frames):
    import fairseq

    load_models_in(precision)
    script = Path(fairseq.__file__).parents[1] / "examples/textless_nlp/dgslm/sample_speech_dlm.py"
    flags = f"--in-file prompts.jsonl --out-file ./theirs.txt --ckpt ./model.pt --data {Path('bin').resolve()}"
    sys.argv = [str(script), *f"{flags} --beam-size 1 --sampling-topk 20 --max-len-b {prompt + frames}".split()]
    runpy.run_path(str(script), run_name="__main__")


def evaluate(precision):
    load_models_in(precision)
    command("validate", "bin --task speech_dlm_task --path model.pt --max-tokens 6144 --num-workers 0")


def preprocess(precision):
    """Both channels in one process, which spares fairseq a second start."""
    shutil.rmtree("theirs", ignore_errors=True)
    common = (
        f"--only-source --trainpref corpus/train --validpref corpus/valid --destdir theirs --workers {os.cpu_count()}"
    )
    command("preprocess", f"{common} --source-lang unitA")
    command("preprocess", f"{common} --source-lang unitB --srcdict theirs/dict.unitA.txt")


if __name__ == "__main__":
    kind, precision, settings = sys.argv[1:]
    result = globals()[kind](precision, **json.loads(settings)) or {}
    if (torch := sys.modules["torch"]).cuda.is_available():
        result["device_bytes"] = torch.cuda.max_memory_allocated()
    Path("result.json").write_text(json.dumps(result))
