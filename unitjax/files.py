"""Reading text, writing whole files, and the user's cache folder."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from unitjax.errors import UserError

MAX_LINE_CHARACTERS = 2**27  # a week of speech on one line


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a UTF-8 file, whatever their endings and with or without a byte-order mark."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
            if "\ufffd" in line or "\0" in line:
                raise UserError(f"{path}, line {number}: not UTF-8 text. Save the file as UTF-8.")
            if len(line) == MAX_LINE_CHARACTERS:
                raise UserError(f"{path}, line {number}: longer than {MAX_LINE_CHARACTERS:,} characters.")
            yield line


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch file that takes the place of `path` only if the block succeeds.

    The scratch file is created at once, so that an unwritable folder fails before any work.
    """
    if path.is_dir():
        raise UserError(f"{path} is a folder; give a file name.")
    if path.exists() and not path.is_file():  # a pipe or a device must stay what it is
        yield path
        return
    target = path.resolve()
    scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch.touch()
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
    try:
        yield scratch
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def cache_folder(name: str) -> Path:
    """A folder of things that can be rebuilt. It is private because some of them are executable."""
    folder = Path(os.environ.get("UNITJAX_CACHE") or platformdirs.user_cache_dir("unitjax")) / name
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
