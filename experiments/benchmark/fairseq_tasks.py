"""One measurement of fairseq or SpeechLM on the smaller tasks. It is run like fairseq_side.py."""

import importlib
import json
import math
import sys
import types
from pathlib import Path

import numpy as np
import torch
from fairseq import checkpoint_utils, options, utils
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.trainer import Trainer
from fairseq_cli.train import main
from fairseq_side import now

# Attention dropout is off, as at fairseq's fastest.
COMMON = """--optimizer adam --adam-betas (0.9,0.98) --clip-norm 1 --lr 1e-6 --attention-dropout 0 --disable-validation
--num-workers 0 --distributed-world-size 1 --no-save-optimizer-state --no-epoch-checkpoints"""
SMOOTHED = "--criterion label_smoothed_cross_entropy --label-smoothing 0.1 --share-decoder-input-output-embed"
SIDE = "--{0}-layers 3 --{0}-embed-dim 256 --{0}-ffn-embed-dim 512 --{0}-attention-heads 4 --{0}-normalize-before"
RECIPES = {
    "translation": f"""pairs -s de -t en --arch transformer {SMOOTHED} {SIDE.format("encoder")} {SIDE.format("decoder")}
        --dropout 0.2 --max-tokens 2048""",
    "speech_to_text": f"speech --task speech_to_text --arch s2t_transformer_s {SMOOTHED} --max-tokens 8000",
    "speech_to_unit": """speech --task speech_to_speech --arch s2ut_transformer_fisher --criterion speech_to_unit
        --target-is-code --target-code-size 100 --label-smoothing 0.2 --share-decoder-input-output-embed
        --multitask-config-yaml multitask.yaml --max-tokens 8000 --required-batch-size-multiple 1""",
    "text_to_unit": """phones --task fast_text_to_unit --arch fasttext2unit_s --criterion fasttext2unit_criterion
        --dropout 0.1 --max-tokens 4000 --required-batch-size-multiple 1""",
}


def register_speechlm():
    """Only its text-to-unit modules: the others need an older fairseq. Today's loader passes one more argument."""
    for name in ("speechlm", *(f"speechlm.{part}" for part in ("data", "tasks", "models", "criterions"))):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(Path("speechlm", *name.split(".")))]
    for name in ("tasks.fast_text_to_unit", "models.fasttext2unit", "criterions.fasttext2unit_loss"):
        importlib.import_module(f"speechlm.{name}")
    creator = sys.modules["speechlm.data.text_to_unit_dataset"].Text2UnitDatasetCreator
    from_list = creator._from_list
    creator._from_list = lambda *arguments: from_list(*arguments[:9])


def train(name, precision, flags):
    words = f"{RECIPES[name]} {COMMON} {flags}".split()
    config = convert_namespace_to_omegaconf(options.parse_args_and_arch(options.get_training_parser(), words))
    config.common.bf16 = precision == "bfloat16"
    main(config)


def task_initialize(precision):
    register_speechlm()
    train("translation", precision, "--max-update 1 --save-dir first")
    Path("first/checkpoint_last.pt").rename("translation.pt")
    train("text_to_unit", precision, "--max-update 1 --max-tokens 1000 --save-dir second")
    state, head = (
        torch.load("second/checkpoint_last.pt", weights_only=False),
        "encoder.var_adaptor.duration_predictor.proj",
    )
    state["model"][f"{head}.weight"] *= 0.3  # about four frames a phone, as in the data
    state["model"][f"{head}.bias"][:] = math.log(5)
    torch.save(state, "speaker.pt")


def task_train(precision, name, steps):
    register_speechlm()
    step, marks = Trainer.train_step, []

    def timed_step(trainer, samples):
        result = step(trainer, samples)
        marks.append((now(), int(samples[0]["ntokens"])))
        return result

    Trainer.train_step = timed_step
    train(name, precision, f"--max-update {steps + 1} --no-save")
    return {"seconds": [(marks[-1][0] - marks[0][0]) * 10**4 / sum(tokens for _, tokens in marks[1:])]}


def time_generation(model, task, generator, split, precision, **budget):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model.to(device, getattr(torch, precision)).eval()
    task.load_dataset(split)
    batches = list(task.get_batch_iterator(task.dataset(split), **budget).next_epoch_itr(shuffle=False))
    marks = []
    for part in (batches[:1], batches):
        for batch in part:
            generator(utils.move_to_cuda(batch) if device == "cuda" else batch)
        marks.append(now())
    return {"seconds": [marks[1] - marks[0]]}


def task_translate(precision):
    (model,), config, task = checkpoint_utils.load_model_ensemble_and_task(["translation.pt"])
    model.load_state_dict({name: torch.tensor(x) for name, x in np.load("weights.npz").items()} | tied(model))
    model.prepare_for_inference_(config)
    generator = task.build_generator([model], config.generation)
    return time_generation(
        model, task, lambda batch: task.inference_step(generator, [model], batch), "test", precision, max_sentences=128
    )


def tied(model):
    """The rest of the model's state, with the output layer as the trained embeddings."""
    kept = {name: value for name, value in model.state_dict().items() if name.endswith(("version", "_float_tensor"))}
    return kept | {
        "decoder.output_projection.weight": torch.tensor(np.load("weights.npz")["decoder.embed_tokens.weight"])
    }


def task_speak(precision):
    register_speechlm()
    changes = {"config_yaml": "config_generate.yaml"}
    (model,), config, task = checkpoint_utils.load_model_ensemble_and_task(["speaker.pt"], changes)
    generator = task.build_generator([model], config)
    return time_generation(
        model, task, lambda batch: generator.generate(model, batch), "genset_examples", precision, max_tokens=4000
    )


def task_batches(precision):
    from fairseq.data import Dictionary, LanguagePairDataset

    sources, targets = np.random.default_rng(0).gamma(4, 7, (2, 5 * 10**6)).astype(np.int32) + 1
    dataset, start = LanguagePairDataset(sources, sources, Dictionary(), targets, targets, Dictionary()), now()
    indices, _ = dataset.filter_indices_by_size(dataset.ordered_indices(), (1024, 1024))
    np.random.shuffle(dataset.batch_by_size(indices, max_tokens=4096, required_batch_size_multiple=8))
    return {"seconds": [now() - start]}


if __name__ == "__main__":
    kind, precision, settings = sys.argv[1:]
    Path("result.json").write_text(json.dumps(globals()[kind](precision, **json.loads(settings)) or {}))
