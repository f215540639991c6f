"""Writing a command's results: whole or not at all."""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import filelock

from unitjax.errors import UserError
from unitjax.files import PathLike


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


@contextlib.contextmanager
def locked(path: PathLike, refusal: str) -> Iterator[None]:
    """Holds a lock file, unless another process does."""
    try:
        held = filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(refusal) from None
    with held:
        yield


def check_output(path: Path | None, source: Path) -> None:
    if not source.exists():
        raise UserError(f"{source} does not exist.")
    if path and path.is_file() and path.samefile(source):
        raise UserError(f"The output would replace the input, {source}.")


@contextlib.contextmanager
def writing_lines(path: Path | None, source: Path) -> Iterator[Callable[[Iterable[str]], None]]:
    """Yields a function that writes what was made from `source`, whole or not at all. Without a path it is dropped."""
    check_output(path, source)
    destination = replacing(path) if path else contextlib.nullcontext(Path(os.devnull))
    # A lone surrogate in a passed-through key goes back out as the JSON escape that it came from.
    with destination as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace") as file:

        def write(lines: Iterable[str]) -> None:
            if not sum(file.write(line + "\n") for line in lines):
                raise UserError(f"{source} holds no inputs.")

        yield write
