"""The error for anything that the user can put right."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input or settings. Commands print the message without a traceback."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that proposes the known name nearest to a mistyped one."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean {by_lower_case[nearest[0]]}?"
    return f"Choose from: {', '.join(by_lower_case.values())}."
