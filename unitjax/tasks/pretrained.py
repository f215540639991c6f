"""The earlier weights that a new run starts from: a whole model to fine-tune, or only an encoder."""

from collections.abc import Callable

from unitjax.core.errors import UserError
from unitjax.core.options import flatten, override
from unitjax.models.parameters import Params, in_encoder
from unitjax.tasks import registry
from unitjax.tasks.base import Task, parse_dictionaries
from unitjax.tasks.config import TaskConfig
from unitjax.tasks.loading import ORIGINS, read_checkpoint
from unitjax.training.checkpoints import Checkpoint
from unitjax.training.run import Run, as_json

NOT_ARCHITECTURE = {"dropout", "attention_dropout", "activation_dropout", "var_pred_dropout", "checkpoint_activations"}
_FREE = NOT_ARCHITECTURE | {"max_source_positions", "max_target_positions"}
_NOT_OF_THE_ENCODER = ("decoder_", "share_decoder_", "n_frames_per_step", "speaker_")  # how such options begin
_SPEAKERS = "encoder.speaker."  # are mixed into the encoder's output, and are particular to a corpus


def with_saved_origins(config: TaskConfig, run: Run) -> TaskConfig:
    """A run remembers where it started, and cannot be given a start later."""
    if not run.saved:
        return config
    saved, given = flatten(run.saved["config"]), flatten(as_json(config))
    for name in ORIGINS:
        if given[name] and not saved.get(name):
            run.refuse(f"its checkpoint records no {name}")
    return override(config, {name: given[name] or saved.get(name) for name in ORIGINS})


def read_parent(kind: type[Task], config: TaskConfig, run: Run) -> Checkpoint | None:
    """The model that a new run fine-tunes, which the config must describe."""
    if run.saved or not config.train.finetune_from_model:
        return None
    parent = _read(config.train.finetune_from_model, kind, config)
    if (task := parent.manifest["task"]) != config.task:
        raise UserError(f"{parent.origin} is a {task} model, so {config.task} cannot start from it.")
    _check_architecture(parent, config, lambda name: name not in _FREE)
    return parent


def read_encoder(task: Task, path: str) -> Params:
    """The encoder's weights from another model, of any task whose encoder is like this one's."""
    source = _read(path, type(task), task.config)
    wanted, found = (
        {name: x for name, x in in_encoder(params).items() if not name.startswith(_SPEAKERS)}
        for params in (task.abstract_model.shapes, source.params)
    )
    if not found:
        raise UserError(f"{source.origin} is a {source.manifest['task']} model, which has no encoder.")
    _check_architecture(
        source, task.config, lambda name: name not in _FREE and not name.startswith(_NOT_OF_THE_ENCODER)
    )
    theirs = parse_dictionaries(source.manifest["assets"])
    if any(theirs.get(side) != task.dictionaries.get(side) for side in ("source", "phones")):
        raise UserError(f"The encoder of {source.origin} reads other symbols. Give the data its source dictionary.")
    task.abstract_model.check(
        {name: x for name, x in task.abstract_model.shapes.items() if name not in wanted} | found, source.origin
    )
    return found


def _read(path: str, kind: type[Task], config: TaskConfig) -> Checkpoint:
    languages = getattr(config.data, "source_lang", None), getattr(config.data, "target_lang", None)
    return read_checkpoint(path, kind.dictionary_folder(config.data), languages)


def _check_architecture(earlier: Checkpoint, config: TaskConfig, matters: Callable[[str], bool]) -> None:
    """Refuses options that differ, since some, such as the number of heads, do not show in the weights."""
    kind = registry.find(earlier.manifest["task"]).task
    theirs, ours = (kind.architecture(each.model) for each in (kind.Config(**earlier.manifest["config"]), config))
    if flags := [
        f"--config.model.{name}={','.join(map(str, value)) if isinstance(value, list) else value}"
        for name, value in theirs.items()
        if matters(name) and value != ours.get(name, value)
    ]:
        raise UserError(f"{earlier.origin} is another architecture. To start from it, add: {' '.join(flags)}")
