"""Frozen dataclasses that check their values, for configs and for the options of commands."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, dataclass_transform, get_args, get_origin

import pydantic

from unitjax.core.errors import UserError, suggestion

Count = Annotated[int, pydantic.Field(ge=1, lt=2**31)]
Natural = Annotated[int, pydantic.Field(ge=0, lt=2**31)]
Depth = Annotated[int, pydantic.Field(ge=1, le=1000)]
Positive = Annotated[float, pydantic.Field(gt=0)]
Weight = Annotated[float, pydantic.Field(ge=0)]
Rate = Annotated[float, pydantic.Field(ge=0, lt=1)]

Folder = Annotated[str | None, pydantic.BeforeValidator(lambda x: os.fspath(x) if isinstance(x, os.PathLike) else x)]
EncoderWindow = Annotated[int, pydantic.Field(ge=64, le=8192)]  # frames that an audio encoder reads at once
Marks = tuple[Annotated[str, pydantic.Field(min_length=1)], ...]  # in file names, one for each speaker
BreakMode = Literal["none", "complete", "complete_doc", "eos"]
Activation = Literal["relu", "gelu", "gelu_accurate", "gelu_fast", "swish", "tanh", "linear"]
Subwords = Literal["subword_nmt", "sentencepiece"]
WordTokenizer = Literal["none", "13a", "intl", "zh", "char"]  # of sacreBLEU
SampleRate = Annotated[int, pydantic.Field(ge=1000, le=384_000)]

Precision = Literal["auto", "float32", "bfloat16", "float16"]
Kernel = Literal["auto", "blockwise", "cudnn", "splash"]


@dataclass_transform(frozen_default=True, kw_only_default=True)
def options[T](cls: type[T]) -> type[T]:
    """Makes a frozen dataclass that answers an unknown name or a bad value with a `UserError`."""
    settings = pydantic.ConfigDict(allow_inf_nan=False)
    checked: Any = pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=settings)
    types = {field.name: field.type for field in dataclasses.fields(checked)}
    initialize = checked.__init__

    @functools.wraps(initialize)
    def explain_mistakes(self: T, **values: object) -> None:
        for name, value in values.items():
            if name not in types:
                raise UserError(f"{cls.__name__} has no option {name}. {suggestion(name, types)}")
            group = types[name]
            if isinstance(group, type) and dataclasses.is_dataclass(group) and isinstance(value, Mapping):
                values[name] = group(**value)
        try:
            initialize(self, **values)
        except pydantic.ValidationError as error:
            raise UserError(_describe(error, types)) from None

    checked.__init__ = explain_mistakes
    return checked


def _describe(error: pydantic.ValidationError, types: Mapping[str, object]) -> str:
    first = error.errors()[0]
    problem = first["msg"].removeprefix("Value error, ")
    if not first["loc"]:
        return problem
    name = str(first["loc"][0])
    if first["type"] == "missing" and len(first["loc"]) == 1:
        return f"{name} is required."
    if get_origin(types[name]) is Literal:
        return f"{name} cannot be {first['input']!r}. {suggestion(str(first['input']), get_args(types[name]))}"
    return f"{name} cannot be {first['input']!r}: {problem[0].lower()}{problem[1:]}."


def known_options[T](kind: type[T], values: Mapping[str, object], origin: object) -> T:
    """Builds options from another toolkit's settings. Unknown names, mostly about its training, are ignored."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    try:
        return kind(**{name: value for name, value in values.items() if name in names and value is not None})
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens nested dicts to dotted names: `{"data": {"path": 1}}` becomes `{"data.path": 1}`."""
    flat = {}
    for name, value in tree.items():
        flat.update(flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value})
    return flat


def changed_values(settings: Any) -> dict[str, Any]:
    """The options that differ from their defaults."""
    values = ((field, getattr(settings, field.name)) for field in dataclasses.fields(settings))
    return {field.name: value for field, value in values if value != field.default}


def refuse_set(settings: Any, names: Iterable[str], reason: str) -> None:
    """Raises a `UserError` if any of the named options differs from its default, as it would have no effect."""
    if given := changed_values(settings).keys() & names:
        raise UserError(f"{min(given)} {reason}.")


def override[T](config: T, changes: Mapping[str, object]) -> T:
    """A copy with options changed by their dotted names."""
    groups = dataclasses.asdict(config)  # type: ignore[call-overload]
    known = flatten(groups)
    for name, value in flatten(changes).items():
        if name not in known:
            raise UserError(f"There is no option {name}. {suggestion(name, known)}")
        group, option = name.split(".")
        groups[group][option] = value
    return type(config)(**groups)
