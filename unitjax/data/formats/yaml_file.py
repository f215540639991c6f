"""Plain YAML files as checked objects, and the paths in them."""

import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Self

import pydantic
import yaml

from unitjax.core.errors import UserError, suggestion
from unitjax.core.files import Json, in_any_case, read_lines

log = logging.getLogger(__name__)

MAX_BYTES = 2**20
MAX_NODES = 10**5  # with every alias expanded


class YamlFile:
    """A parsed YAML mapping that remembers the line of each key, for messages."""

    def __init__(self, path: Path):
        if not path.is_file():
            raise UserError(f"{path} does not exist.")
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is larger than {MAX_BYTES:,} bytes, too large for a configuration.")
        self.path, self._lines = path, dict[tuple[str, ...], int]()
        try:
            loader = yaml.SafeLoader("".join(read_lines(path)))
            node = loader.get_single_node()
            self._index(node)
            self.content = (node and loader.construct_document(node)) or {}
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            if isinstance(error, UserError):
                raise
            mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
            raise UserError(f"{path}{f', line {mark.line + 1}' if mark else ''}: not plain YAML: {problem}.") from None
        if not isinstance(self.content, dict):
            raise UserError(f"{path}, line 1: expected lines of the form 'key: value'.")

    def place(self, keys: Sequence[object]) -> str:
        """The file and line of a nested key, or of its nearest parent that the file has."""
        names = tuple(str(key).lower() for key in keys)
        lines = [self._lines[names[:depth]] for depth in range(len(names) + 1) if names[:depth] in self._lines]
        return f"{self.path}, line {lines[-1]}" if lines else str(self.path)

    def _index(self, root: yaml.Node | None) -> None:
        waiting: list[tuple[tuple[str, ...], yaml.Node | None]] = [((), root)]
        for count, (keys, node) in enumerate(waiting):
            if count > MAX_NODES or len(keys) > 20:
                raise UserError(f"{self.path} is too large or too deeply nested for a configuration.")
            if isinstance(node, yaml.SequenceNode):
                waiting += [((*keys, str(index)), item) for index, item in enumerate(node.value)]
            elif isinstance(node, yaml.MappingNode):
                for key, value in node.value:
                    name = (*keys, str(key.value).lower())
                    if name in self._lines:
                        raise UserError(f"{self.path}, line {key.start_mark.line + 1}: {key.value} stands twice.")
                    self._lines[name] = key.start_mark.line + 1
                    waiting.append((name, value))


class Section(pydantic.BaseModel):
    """A validated mapping in a YAML file. Keys may be in any letter case, and one with no value has its default."""

    model_config = pydantic.ConfigDict(frozen=True, extra="allow", allow_inf_nan=False, coerce_numbers_to_str=True)
    renamed: ClassVar[Mapping[str, str]] = {}
    unsupported: ClassVar[tuple[str, ...]] = ()  # fairseq's keys that would change the result, when they are set

    @pydantic.model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, values: Json) -> Json:
        if not isinstance(values, Mapping):
            return values
        names = {name.lower(): name for name in cls.model_fields} | dict(cls.renamed)
        normalized = {
            names.get(str(key).lower(), str(key)): value for key, value in values.items() if value is not None
        }
        for name in cls.unsupported:
            if normalized.pop(name, None):
                raise ValueError(f"{name} is not supported")
        return normalized

    @classmethod
    def parse(cls, file: YamlFile, content: Json, keys: tuple[str, ...] = ()) -> Self:
        """Validates the `content` that `file` has under `keys`, and warns of unknown keys."""
        try:
            section = cls.model_validate(content or {})
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            where, problem = (*keys, *first["loc"]), first["msg"].removeprefix("Value error, ")
            name = ".".join(map(str, first["loc"]))
            subject = f"{name} cannot be {str(first['input'])[:40]!r}: " if name else ""
            raise UserError(f"{file.place(where)}: {subject}{problem}.") from None
        section._report_unknown(file, keys)
        return section

    def _report_unknown(self, file: YamlFile, keys: tuple[str, ...]) -> None:
        known = type(self).model_fields
        for name in self.model_extra or {}:
            _warn_once(f"{file.place((*keys, name))}: {name} is not read. {suggestion(name, known):.80}")
        for name in known:
            if isinstance(inner := getattr(self, name), Section):
                inner._report_unknown(file, (*keys, name))


def beside(folder: Path, name: str, keep: int = 1) -> Path | None:
    """Finds a path that a YAML file names: relative to its folder, then as it stands, and then by its last parts.

    The last serves files that name their author's machine. At least `keep` parts must match, in any letter case.
    """
    path = Path(name).expanduser()
    tails = [Path(*path.parts[start:]) for start in range(1, len(path.parts) - keep + 1)] if path.is_absolute() else []
    return next(filter(None, map(in_any_case, [folder / path, path, *(folder / tail for tail in tails)])), None)


def needed(folder: Path, name: str, what: str) -> Path:
    """Like `beside`, but a missing path is an error. `what` describes it in the message."""
    if (path := beside(folder, name)) is None:
        raise UserError(f"{name}, {what}, is neither in {folder} nor where the YAML file says.")
    return path


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
