"""The error for anything that the user can put right."""

import difflib
import importlib
import shlex
from collections.abc import Iterable
from types import ModuleType


class UserError(ValueError):
    """Bad input or settings. Commands print the message without a traceback."""


class Unreadable(UserError):
    """A recording that cannot be used. A command that has others to read may skip it."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that proposes the known name nearest to a mistyped one."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean {by_lower_case[nearest[0]]}?"
    return f"Choose from: {', '.join(by_lower_case.values())}."


def optional(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or raises a `UserError` that says how to install its `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        from importlib import metadata

        # By their own names, since the way to name unitjax depends on where it was installed from.
        declared = (line for found in metadata.distributions(name="unitjax") for line in found.requires or ())
        libraries = sorted({line.partition(";")[0] for line in declared if line.endswith(f'"{extra}"')})
        libraries = [name for name in libraries if not name.startswith("unitjax")]  # another extra speaks for itself
        command = shlex.join(["pip", "install", *(libraries or ["-e", f".[{extra}]"])])
        raise UserError(f"This needs {module}, from the {extra} extra. Run: {command}") from None
