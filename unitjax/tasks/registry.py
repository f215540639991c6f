"""The tasks by name: those that are built in, and those that users register."""

import importlib
import importlib.metadata
import pkgutil
from typing import TYPE_CHECKING, NamedTuple

from unitjax.core.errors import UserError
from unitjax.tasks.config import TaskConfig

if TYPE_CHECKING:  # these import JAX
    from unitjax.tasks.base import Task
    from unitjax.tasks.trained_model import TrainedModel

DEFAULT = "dialogue"
ENTRY_POINTS = "unitjax.tasks"

# Each task's class and its model's, which are imported when they are needed.
BUILT_IN = {
    "dialogue": ("dialogue.task:Dialogue", "dialogue.model:DialogueModel"),
    "translation": ("translation.task:Translation", "translation.model:TranslationModel"),
    "speech_to_text": ("speech_to_text.task:SpeechToText", "speech_model:SpeechModel"),
    "speech_to_unit": ("speech_to_unit.task:SpeechToUnit", "speech_model:SpeechModel"),
    "g2p": ("g2p.task:GraphemeToPhoneme", "g2p.model:PhonemeModel"),
    "text_to_unit": ("text_to_unit.task:TextToUnit", "text_to_unit.model:UnitModel"),
    "voice": ("voice.task:VoiceTask", "voice.task:VoiceModel"),
}


class Registration(NamedTuple):
    """A task, and the class that `load` returns for its checkpoints."""

    task: type["Task"]
    model: type["TrainedModel"]


_registered: dict[str, Registration] = {}


def register(task: type["Task"], model: type["TrainedModel"]) -> None:
    """Makes `fit`, `load` and the commands know a task, under the name in its `Config.task`.

    `model` is what `load` returns for its checkpoints. Running the same file or notebook cell again replaces the task.
    """
    name = getattr(task.Config, "task", None)
    if name is None or name in BUILT_IN:
        raise UserError(
            f'{task.__name__} needs a name of its own, for its checkpoints: set task = "..." in its Config.'
        )
    if name in _registered and (other := _registered[name].task.__name__) != task.__name__:
        raise UserError(f"The name {name!r} is taken by the task {other}.")
    _registered[name] = Registration(task, model)


def names() -> list[str]:
    installed = importlib.metadata.entry_points(group=ENTRY_POINTS).names
    return [*BUILT_IN, *sorted({*_registered, *installed})]


def find(name: str) -> Registration:
    """A built-in or registered task, or one that an installed package announces by an entry point."""
    if name in BUILT_IN:
        return Registration(*(pkgutil.resolve_name(f"unitjax.tasks.{path}") for path in BUILT_IN[name]))
    if name not in _registered:
        for entry in importlib.metadata.entry_points(group=ENTRY_POINTS, name=name):
            entry.load()
    if name not in _registered:
        raise UserError(
            f"There is no task {name!r}, only {', '.join(names())}. If it is your own, import the file that calls "
            "unitjax.register for it, or give a command that file with --config."
        )
    return _registered[name]


def config_type(name: str) -> type[TaskConfig]:
    """A task's `Config`. For a built-in task this imports no JAX."""
    return importlib.import_module(f"unitjax.tasks.{name}").Config if name in BUILT_IN else find(name).task.Config
