"""The options of the optimizer and of the training loop."""

from typing import Annotated, Literal

import pydantic

from unitjax.core.options import Count, Folder, Kernel, Natural, Positive, Precision, Rate, Weight, options, refuse_set


@options
class OptimizerConfig:
    algorithm: Literal["adam", "muon"] = "adam"
    """muon trains the blocks' matrices with Muon, and everything else with Adam."""
    lr: Weight = 5e-4
    """The peak learning rate."""
    muon_lr_scale: Positive = 2.0
    """Muon's learning rate as a multiple of lr, for updates of the same size as Adam's."""
    lr_scheduler: Literal["inverse_sqrt", "fixed", "cosine", "polynomial_decay", "tri_stage"] = "inverse_sqrt"
    """The rate after warm-up. Cosine and (linear) polynomial decay end at 0. tri_stage holds, and then decays."""
    warmup_updates: Natural = 4000
    """Updates over which the rate rises linearly."""
    warmup_init_lr: Weight = 1e-7
    """The rate of the first update."""
    hold_steps: Natural = 0
    """For tri_stage: updates at the peak, after the warm-up."""
    decay_steps: Count | None = None
    """For tri_stage: updates over which the rate then falls exponentially; by default all that are left."""
    final_lr_scale: Annotated[Positive, pydantic.Field(le=1)] = 0.01
    """For tri_stage: the last rate, as a share of lr."""
    adam_betas: tuple[Rate, Rate] = (0.9, 0.98)
    """Decay of Adam's two moments."""
    adam_eps: Positive = 1e-8
    """Added to the root of the second moment."""
    weight_decay: Weight = 0.0
    """Decoupled weight decay, on every parameter."""
    clip_norm: Weight = 1.0
    """The gradient's largest norm; 0 for no clipping."""

    def __post_init__(self) -> None:
        if self.algorithm != "muon":
            refuse_set(self, ["muon_lr_scale"], "applies only to the muon algorithm")
        if self.lr_scheduler != "tri_stage":
            refuse_set(self, ["hold_steps", "decay_steps", "final_lr_scale"], "applies only to tri_stage")


@options
class TrainConfig:
    max_update: Count = 1000
    """Updates in the whole run."""
    max_epoch: Count | None = None
    """Stop after this many epochs, if that comes before max_update."""
    update_freq: Count = 1
    """Passes of data.max_tokens frames that make one update."""
    seed: Natural = 1
    """Seed for the weights, the order of the data and dropout."""
    log_interval: Count = 50
    """Updates between lines of metrics.jsonl."""
    save_interval_updates: Count = 1000
    """Updates between checkpoints; each is validated first."""
    keep_interval_updates: Count = 1
    """How many of the latest checkpoints to keep, besides the best."""
    finetune_from_model: Folder = None
    """Start from the weights of this run (its best step; RUN/latest for its latest), checkpoint or fairseq .pt file."""
    load_pretrained_encoder_from: Folder = None
    """Start only the encoder from the weights of this run, checkpoint or fairseq .pt file."""
    encoder_freezing_updates: Natural = 0
    """Leave the encoder as it is for this many updates."""
    best_checkpoint_metric: str = "loss"
    """The validation metric that chooses the best checkpoint. For one such as bleu or wer, validation decodes."""
    maximize_best_checkpoint_metric: bool | None = None
    """Whether more of it is better; by default for BLEU, accuracies and exact matches."""
    evaluate_options: tuple[Annotated[str, pydantic.Field(pattern=r"^[\w-]+=")], ...] = ()
    """Options of evaluate for that decoding, such as beam=1,max_len_b=10."""
    patience: Count | None = None
    """Stop once this many validations in a row have not improved on the best."""
    wandb_project: str | None = None
    """Also send the config and the metrics to this project of Weights & Biases."""
    precision: Precision = "auto"
    """The type of matrix products' operands; auto is the fastest that the hardware has."""
    attention_kernel: Kernel = "auto"
    """auto is cudnn on a GPU, splash on a TPU, and otherwise blockwise."""
    fully_sharded: bool = False
    """Split the parameters and the optimizer state over all devices."""
    profile_steps: tuple[Count, Count] | None = None
    """The first and last step of a profiler trace, which is written beside the TensorBoard logs."""

    def __post_init__(self) -> None:
        if self.profile_steps and not self.profile_steps[0] <= self.profile_steps[1] <= self.max_update:
            raise ValueError("profile_steps must be FIRST,LAST, in order and within max_update.")
        if self.finetune_from_model and self.load_pretrained_encoder_from:
            raise ValueError("finetune_from_model and load_pretrained_encoder_from exclude each other.")
