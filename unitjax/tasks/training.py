"""Trains any task: reads its data and earlier weights, and hands them to the training loop."""

from collections.abc import Callable, Sequence

import numpy as np

from unitjax.backend import runtime
from unitjax.core.errors import UserError, optional
from unitjax.core.files import PathLike
from unitjax.core.options import changed_values, refuse_set
from unitjax.models.losses import Metrics
from unitjax.models.parameters import Params, in_encoder
from unitjax.tasks import registry
from unitjax.tasks.base import Task
from unitjax.tasks.config import TaskConfig
from unitjax.tasks.pretrained import NOT_ARCHITECTURE, read_encoder, read_parent, with_saved_origins
from unitjax.training import loop
from unitjax.training.checkpoints import Checkpoint
from unitjax.training.metrics import Callback
from unitjax.training.run import Run, as_json
from unitjax.training.validation import HeldOut

MAY_CHANGE = (
    loop.MAY_CHANGE
    | {f"model.{name}" for name in NOT_ARCHITECTURE}
    | {f"data.{name}" for name in ("path", "max_tokens", "max_sentences", "dataset_impl", "data_buffer_size")}
    | {"data.side_channels"}
)


def fit(config: TaskConfig, workdir: PathLike, callbacks: Sequence[Callback] = ()) -> loop.Outcome:
    """Trains in `workdir`, resuming from its latest checkpoint if it has one.

    Each of `callbacks` is called as `callback(step, metrics)` for every line of metrics.jsonl, on the first host.
    """
    kind = _task_of(config)
    if config.train.wandb_project:
        optional("wandb", "wandb")
    runtime.use_compile_cache()
    backend = runtime.choose_backend(config.train.precision, config.train.attention_kernel)
    with Run(workdir) as run:
        config = with_saved_origins(config, run)
        run.check_config(config, MAY_CHANGE)
        parent = read_parent(kind, config, run)
        task, training, validation, example = kind.for_training(config, backend, run, parent)
        runtime.check_training_memory(sum(each.size for each in task.abstract_model.shapes.values()))
        example_file = run.path / config.commands.example
        job = loop.Job(
            abstract_model=task.abstract_model,
            objective=task,
            optimizer=task.optimizer,
            training=training,
            held_out=HeldOut(validation, _decoded_scores(task)),
            manifest=task.manifest(),
            before_training=lambda: (
                not example or example_file.exists() or example_file.write_text(example, encoding="utf-8")
            ),
            initial_params=_initial_params(task, parent, run),
            callbacks=callbacks,
            prefetch=config.data.data_buffer_size,
            pass_scale=task.pass_scale,
        )
        return loop.fit(job, run, config.train, config.optimizer)


def _initial_params(task: Task, parent: Checkpoint | None, run: Run) -> Params | None:
    train = task.config.train
    names = "load_pretrained_encoder_from", "encoder_freezing_updates"
    if getattr(task.config.model, "share_all_embeddings", False):
        refuse_set(train, names, "needs an encoder with its own embeddings: turn model.share_all_embeddings off")
    if not in_encoder(task.abstract_model.shapes):
        refuse_set(train, names, f"has no effect: a {task.config.task} model has no encoder")
    if parent:
        task.adapt(parent)
        task.abstract_model.check(parent.params, parent.origin)
        return parent.params
    if train.load_pretrained_encoder_from and not run.saved:
        return read_encoder(task, train.load_pretrained_encoder_from)
    return None


def _decoded_scores(task: Task) -> Callable[[Params, str], Metrics] | None:
    """If the best checkpoint is chosen by decoding, a function that scores weights on a split as `evaluate` does."""
    config, train = task.config, task.config.train
    if train.best_checkpoint_metric not in task.decoded_metrics:
        refuse_set(train, ["evaluate_options"], "applies only to a best_checkpoint_metric that needs decoding")
        return None
    given = {name.replace("-", "_"): value for name, _, value in (x.partition("=") for x in train.evaluate_options)}
    if hasattr(config.commands.evaluate, skip := "skip_invalid_size_inputs_valid_test"):
        given.setdefault(skip, getattr(config.data, skip))
    settings = config.commands.evaluate(**given)
    zeros = {name: np.zeros(each.shape, each.dtype) for name, each in task.abstract_model.shapes.items()}
    model = registry.find(config.task).model([task], [Checkpoint("The run", task.manifest(), zeros)])
    model.check_options(settings)

    def score(params: Params, split: str) -> Metrics:
        model.replace_params(params)
        scores = model.evaluate(None, split, **changed_values(settings))
        return {name: scores[name] for name in task.decoded_metrics}

    return score


def _task_of(config: TaskConfig) -> type[Task]:
    """Finds the config's task. It refuses a config whose checkpoints that task could not read again."""
    kind = registry.find(config.task).task
    try:
        kind.Config(**as_json(config))
    except UserError as error:
        raise UserError(f"{error} A Config with options of its own needs its own task, and unitjax.register.") from None
    return kind
