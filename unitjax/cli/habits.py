"""fairseq's flags, for those who type them by habit: each is answered with its name here."""

from collections.abc import Iterable, Mapping

from unitjax.core.errors import UserError

# Options that have another name here. The first of each that the command has is suggested.
_RENAMED = {
    "arch": ("config",),
    "batch_size": ("max_sentences", "max_tokens"),
    "beam_size": ("beam",),
    "bf16": ("precision",),
    "bpe": ("bpe_codes",),
    "ckpt": ("checkpoint",),
    "criterion": ("config",),
    "ddp_backend": ("fully_sharded",),
    "dur_temperature": ("duration_temperature",),
    "eval_bleu": ("best_checkpoint_metric",),
    "eval_bleu_args": ("evaluate_options",),
    "eval_bleu_detok": ("evaluate_options",),
    "eval_bleu_remove_bpe": ("post_process",),
    "fp16": ("precision",),
    "gen_subset": ("split", "input"),
    "in_file": ("input",),
    "inputs": ("checkpoint",),
    "keep_last_epochs": ("keep_interval_updates",),
    "max_positions": ("max_target_positions",),
    "memory_efficient_fp16": ("precision",),
    "num_epoch_checkpoints": ("average",),
    "num_update_checkpoints": ("average",),
    "nwordssrc": ("nwords",),
    "nwordstgt": ("nwords",),
    "optimizer": ("algorithm",),
    "out_file": ("output",),
    "path": ("checkpoint",),
    "relu_dropout": ("activation_dropout",),
    "remove_bpe": ("post_process",),
    "restore_file": ("finetune_from_model",),
    "results_path": ("output",),
    "sampling_topk": ("top_k",),
    "sampling_topp": ("top_p",),
    "save_dir": ("workdir",),
    "save_interval": ("save_interval_updates",),
    "task": ("config",),
    "tensorboard_logdir": ("workdir",),
    "testpref": ("data",),
    "thresholdsrc": ("threshold",),
    "thresholdtgt": ("threshold",),
    "trainpref": ("data",),
    "valid_subset": ("split",),
    "validate_interval_updates": ("save_interval_updates",),
    "validpref": ("data",),
}


def refuse_habits(words: Iterable[str], own: Iterable[str], in_config: Mapping[str, str] | None = None) -> None:
    """Refuses the flags among `words` that are fairseq's, and names ours.

    `own` are the command's flags. `in_config` has the flag of each of a config's options, by the option's name.
    """
    direct = {_name(flag): flag for flag in own}
    flags, answers = dict(in_config or {}) | direct, []
    for typed in (word.partition("=")[0] for word in words if word.startswith("--")):
        candidates = () if (name := _name(typed)) in direct else (name, *_RENAMED.get(name, ()))
        answers += [f"{typed} is {flags[each]}" for each in candidates if each in flags][:1]
    if answers:
        raise UserError(f"In unitjax, {', and '.join(answers)}.")


def _name(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")
