"""Trains any task: reads its data and earlier weights, and hands them to the training loop."""

from unitjax.backend import runtime
from unitjax.core.errors import UserError
from unitjax.core.files import PathLike
from unitjax.core.options import flatten, override
from unitjax.tasks import registry
from unitjax.tasks.base import Task
from unitjax.tasks.config import TaskConfig
from unitjax.tasks.loading import PARENT, read_checkpoint
from unitjax.training import loop
from unitjax.training.checkpoints import Checkpoint
from unitjax.training.run import Run, as_json

NOT_ARCHITECTURE = {"dropout", "attention_dropout", "activation_dropout", "var_pred_dropout", "checkpoint_activations"}
MAY_CHANGE = (
    loop.MAY_CHANGE
    | {f"model.{name}" for name in NOT_ARCHITECTURE}
    | {f"data.{name}" for name in ("path", "max_tokens", "max_sentences", "dataset_impl", "data_buffer_size")}
    | {"data.side_channels"}
)


def fit(config: TaskConfig, workdir: PathLike) -> loop.Outcome:
    """Trains in `workdir`, resuming from its latest checkpoint if it has one."""
    kind = _task_of(config)
    runtime.use_compile_cache()
    backend = runtime.choose_backend(config.train.precision, config.train.attention_kernel)
    with Run(workdir) as run:
        if run.saved and not config.train.finetune_from_model:  # a run remembers where it started
            config = override(config, {PARENT: flatten(run.saved["config"])[PARENT]})
        run.check_config(config, MAY_CHANGE)
        parent = _read_parent(kind, config, run)
        task, training, validation, example = kind.for_training(config, backend, run, parent)
        runtime.check_training_memory(sum(each.size for each in task.abstract_model.shapes.values()))
        if parent:
            task.adapt(parent)
            task.abstract_model.check(parent.params, parent.origin)
        example_file = run.path / config.commands.example
        job = loop.Job(
            abstract_model=task.abstract_model,
            objective=task,
            optimizer=task.optimizer,
            training=training,
            validation=validation,
            manifest=task.manifest(),
            before_training=lambda: (
                not example or example_file.exists() or example_file.write_text(example, encoding="utf-8")
            ),
            initial_params=parent.params if parent else None,
            prefetch=config.data.data_buffer_size,
            pass_scale=task.pass_scale,
        )
        return loop.fit(job, run, config.train, config.optimizer)


def _read_parent(kind: type[Task], config: TaskConfig, run: Run) -> Checkpoint | None:
    """The model that a new run fine-tunes, which the config must describe."""
    if run.saved and config.train.finetune_from_model and not flatten(run.saved["config"])[PARENT]:
        run.refuse(f"its checkpoint records no {PARENT}")
    if run.saved or not config.train.finetune_from_model:
        return None
    languages = getattr(config.data, "source_lang", None), getattr(config.data, "target_lang", None)
    parent = read_checkpoint(config.train.finetune_from_model, kind.dictionary_folder(config.data), languages)
    if (task := parent.manifest["task"]) != config.task:
        raise UserError(f"{parent.origin} is a {task} model, so {config.task} cannot start from it.")
    theirs, ours = (kind.architecture(each.model) for each in (kind.Config(**parent.manifest["config"]), config))
    free = NOT_ARCHITECTURE | {"max_source_positions", "max_target_positions"}
    if flags := [
        f"--config.model.{name}={','.join(map(str, value)) if isinstance(value, list) else value}"
        for name, value in theirs.items()
        if name not in free and value != ours[name]
    ]:
        raise UserError(f"{parent.origin} is another architecture. To start from it, add: {' '.join(flags)}")
    return parent


def _task_of(config: TaskConfig) -> type[Task]:
    """Finds the config's task. It refuses a config whose checkpoints that task could not read again."""
    kind = registry.find(config.task).task
    try:
        kind.Config(**as_json(config))
    except UserError as error:
        raise UserError(f"{error} A Config with options of its own needs its own task, and unitjax.register.") from None
    return kind
