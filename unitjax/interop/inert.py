"""Reads pickles without running anything in them.

The unpickler imports nothing. Whatever class or function the file names becomes an `Inert` that only
records what it was given.
"""

import pickle
from typing import Any, ClassVar

Unpickled = Any  # whatever a pickle holds

_MAX_NESTING = 32


class Inert:
    """Stands in for any object. Its class has the original's name."""

    def __new__(cls, *args: Unpickled, **kwargs: Unpickled) -> "Inert":
        self = super().__new__(cls)
        self.args, self.state, self.entries = args, None, {}
        return self

    args: tuple[Unpickled, ...]
    state: Unpickled
    entries: dict[Unpickled, Unpickled]

    def __setstate__(self, state: Unpickled) -> None:
        self.state = state

    def __setitem__(self, key: Unpickled, value: Unpickled) -> None:
        self.entries[key] = value

    def append(self, value: Unpickled) -> None:
        self.entries[len(self.entries)] = value


class InertUnpickler(pickle._Unpickler):  # the C one allocates whatever memo size a file claims
    """An unpickler that puts an `Inert` in place of every class and function."""

    # This operation too allocates before it reads. No file that we read needs it.
    dispatch: ClassVar[dict[int, Any]] = {
        code: load for code, load in pickle._Unpickler.dispatch.items() if code != pickle.BYTEARRAY8[0]
    }

    def __init__(self, file: Any):
        super().__init__(file, encoding="utf-8")

    def find_class(self, module: str, name: str) -> type:
        return type(name, (Inert,), {})


def plain(value: Unpickled) -> Unpickled:
    """Unwraps one level: ordered dicts, namespaces and OmegaConf nodes to dicts, lists or their value."""
    for _ in range(_MAX_NESTING):
        if not isinstance(value, Inert):
            return value
        value = _contents(value)
    return None


def _contents(value: Inert) -> Unpickled:
    if value.entries:
        return value.entries
    if isinstance(value.state, dict):
        return next((value.state[key] for key in ("_content", "_val") if key in value.state), value.state)
    return value.args[0] if len(value.args) == 1 else None  # an enum
