"""Command-line flags from dataclasses, some of which depend on the task."""

import argparse
import dataclasses
import os
import sys
import types
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from unitjax.cli.arguments import DirectionArguments
from unitjax.cli.configs import import_task
from unitjax.cli.habits import refuse_habits
from unitjax.core.errors import UserError, suggestion
from unitjax.tasks import registry

_registry = ConstructorRegistry()


@_registry.primitive_rule
def _one_word(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec | None:
    """Every option takes one word, with commas in a list. The dataclass then converts and checks it."""
    kinds = _alternatives(info.type)
    if dataclasses.is_dataclass(info.type) or (info.type is bool and tyro.conf.FlagConversionOff not in info.markers):
        return None
    origins: list[Any] = [typing.get_origin(kind) or kind for kind in kinds]
    if not isinstance(origins[0], type) and origins[0] is not typing.Literal:
        return None  # tyro also asks about an annotation's constraints
    listed = tuple in origins

    def read(words: list[str]) -> Any:
        # The break mode "none" is not None.
        if type(None) in kinds and (words[0] == "None" if typing.Literal in origins else words[0].lower() == "none"):
            return None
        if Path in kinds and "://" in words[0]:
            raise ValueError("this must be a local path")
        if not listed:  # a shell leaves the ~ of --flag=~/x as it is
            return os.path.expanduser(words[0]) if Path in kinds else words[0]  # noqa: PTH111
        inner = words[0][1:-1] if words[0][:1] + words[0][-1:] in ("()", "[]") else words[0]
        return tuple(filter(None, map(str.strip, inner.split(","))))

    def show(value: Any) -> list[str]:
        return [",".join(map(str, value)) if isinstance(value, tuple) else str(value)]

    choices = typing.get_args(kinds[0]) if origins[0] is typing.Literal else ()
    metavar = f"{{{','.join(choices)}}}" if choices else "A,B" if listed else kinds[0].__name__.upper()
    return PrimitiveConstructorSpec(1, metavar, read, lambda value: True, show)


def _alternatives(annotation: Any) -> list[Any]:
    origin = typing.get_origin(annotation)
    if origin in (typing.Union, types.UnionType):
        return [kind for argument in typing.get_args(annotation) for kind in _alternatives(argument)]
    return _alternatives(typing.get_args(annotation)[0]) if origin is Annotated else [annotation]


def parse[T](arguments: type[T], command: str, words: Sequence[str] | None = None) -> T:
    refuse_habits(sys.argv[1:] if words is None else words, {"--task", *flag_names(arguments)})
    return tyro.cli(arguments, prog=f"python -m unitjax.{command}", args=words, registry=_registry)


def named_task() -> str:
    """The task that --task or --config names, for what is needed before any checkpoint is read."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--task")
    parser.add_argument("--config")
    named = parser.parse_known_args()[0]
    own = named.config and import_task(named.config)
    return named.task or own or registry.DEFAULT


def parse_common[T](arguments: type[T], command: str) -> T:
    """The flags that a command has for every task. The checkpoint decides what the others are."""
    task = named_task()
    if {"-h", "--help"} & set(sys.argv):
        parse_for_task(arguments, command, task)
    _refuse_unknown(sys.argv[1:], command, arguments)
    return tyro.cli(arguments, prog=f"python -m unitjax.{command}", registry=_registry, return_unknown_args=True)[0]


def _refuse_unknown(words: Sequence[str], command: str, common: type) -> None:
    """Refuses a flag that no task has, without waiting for the model."""
    given = {word.partition("=")[0].replace("_", "-") for word in words if word.startswith("--")}
    known = {"--task", *flag_names(common), *flag_names(DirectionArguments)}
    for task in registry.names():
        if given <= known:
            return
        known |= flag_names(getattr(registry.config_type(task).commands, command))
    if unknown := given - known:
        refuse_habits(words, known)
        raise UserError(f"{command} has no flag {min(unknown)}. {suggestion(min(unknown), known)}")


def flag_names(group: type | None) -> set[str]:
    names = set()
    for field in dataclasses.fields(group) if group else ():
        kind, name = _alternatives(field.type)[0], field.name.replace("_", "-")
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            names |= flag_names(kind)
        else:
            names |= {f"--{name}", f"--no-{name}"} if kind is bool else {f"--{name}"}
    return names


def parse_for_task(arguments: type, command: str, task: str) -> Any:
    """Parses all the flags, and returns the task's own."""
    commands = registry.config_type(task).commands
    own = getattr(commands, command)
    if own is None:
        raise UserError(f"The {task} task has nothing to {command}: train reads its files as they are.")
    named = Annotated[str, tyro.conf.arg(help=f"One of {', '.join(registry.names())}. A checkpoint knows its own.")]
    fields: list[Any] = [
        ("common", tyro.conf.OmitArgPrefixes[arguments]),  # type: ignore[misc, valid-type]
        ("options", tyro.conf.OmitArgPrefixes[own]),  # type: ignore[misc, valid-type]
        ("task", named, dataclasses.field(default=task)),
    ]
    if commands.has_direction and command != "preprocess":  # which has the languages among its own options
        fields.insert(1, ("direction", tyro.conf.OmitArgPrefixes[DirectionArguments]))
    parsed: Any = parse(dataclasses.make_dataclass("All", fields, namespace={"__doc__": arguments.__doc__}), command)
    if parsed.task != task:
        raise UserError(f"The checkpoint is of the task {task}, not {parsed.task}.")
    return parsed.options
