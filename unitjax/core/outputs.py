"""Writing a command's results: whole or not at all, and never over an input or someone else's file."""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from unitjax.core.errors import UserError
from unitjax.core.files import JsonObject, PathLike

LEDGER = ".unitjax-files"  # in a folder of outputs: the command and the digest of each file that unitjax wrote
_CHECKPOINT_MARK = "_CHECKPOINT_METADATA"
_RUN_FILES = {"checkpoints", "latest", "tensorboard", "metrics.jsonl", "run.json", ".lock"}
_RUN_FILES |= {"inputs.txt", "prompts.jsonl", "sentences.txt", "utterances.tsv", "words.txt", "phones.tsv"}  # examples

_open_logs: list[set[str | bytes]] = []


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch file that takes the place of `path` only if the block succeeds.

    It does not check what it replaces: a path that the user names goes through `writing_file`.
    The scratch file is created at once, so that an unwritable folder fails before any work.
    """
    if path.is_dir():
        raise UserError(f"{path} is a folder; give a file name.")
    if path.exists() and not path.is_file():  # a pipe or a device must stay what it is
        yield path
        return
    target = path.resolve()
    scratch = _scratch_beside(target)
    with _write_errors(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch.touch()
    try:
        yield scratch
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def writing_file(path: Path, source: Path) -> Iterator[Path]:
    """Like `replacing`, for the file that the user named. It may not be `source`, or any file that the block opens."""
    _refuse_missing(source)
    refuse_run_file(path)
    old = [path] if path.is_file() else []
    _refuse_inputs(old, [os.fspath(source)])
    with replacing(path) as scratch, _logging_opens(bool(old)) as opened:
        yield scratch
        _refuse_inputs(old, opened)


@contextlib.contextmanager
def writing_lines(path: Path | None, source: Path) -> Iterator[Callable[[Iterable[str]], None]]:
    """Like `writing_file`, but yields a function that writes lines. With no path, they are discarded."""
    _refuse_missing(source)
    if path and path.is_file() and not _is_text(path):
        raise UserError(f"{path} is not a text file, and the output would replace it. Name another.")
    old = [path] if path and path.is_file() else []
    with (
        writing_file(path, source) if path else contextlib.nullcontext(Path(os.devnull)) as scratch,
        # A lone surrogate in a passed-through key goes back out as the JSON escape that it came from.
        scratch.open("w", encoding="utf-8", errors="backslashreplace") as file,
        _logging_opens(bool(old)) as opened,
    ):

        def write(lines: Iterable[str]) -> None:
            _refuse_inputs(old, opened)  # the model is loaded by now, and most of the work is still to come
            if not sum(file.write(line + "\n") for line in lines):
                raise UserError(f"{source} holds no inputs.")

        yield write


@contextlib.contextmanager
def writing_folder(
    folder: Path, command: str, *, expected: Collection[str] = (), own: Collection[str] = (), keep_earlier: bool = False
) -> Iterator[Path]:
    """Yields an empty scratch folder, whose files all move into `folder` if the block succeeds. Otherwise none do.

    They replace only files that `command` wrote there, which are unchanged and which the block did not open.
    Its other earlier files are deleted, unless `keep_earlier`. Everything else in the folder stays.

    `expected` names files that will be written, so that a clash is refused before the work.
    `own` names files that the caller knows to be its own, ledger or not. It may read and replace them.
    """
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file; give a folder.")
    refuse_run_file(folder)
    refuse_clash(folder, command, set(expected) - set(own))
    target = folder.resolve()
    # Within the folder if it exists, since it may be a file system of its own.
    scratch = _scratch_beside(next(x for x in (target, *target.parents) if x.exists()) / command)
    with _write_errors(folder):
        (scratch / "new").mkdir(parents=True)
    try:
        with _logging_opens(target.exists()) as opened:
            yield scratch / "new"
        _commit(scratch, folder, command, opened, set(own), keep_earlier)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def locked(path: PathLike, refusal: str) -> Iterator[None]:
    """Holds a lock file. If another process has it, `refusal` is raised as a `UserError`."""
    try:
        held = filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(refusal) from None
    with held:
        yield


def refuse_clash(folder: Path, command: str, names: Collection[str]) -> None:
    """Refuses those of the named files that exist, unless they are as `command` wrote them."""
    _refuse_existing(folder, command, set(names) - _unchanged(folder, command, names))


def refuse_run_file(path: Path) -> None:
    """Refuses a path in a checkpoint, or among the files that train keeps in a run's folder."""
    target = path.resolve()
    for part in (target, *target.parents):
        if (part / _CHECKPOINT_MARK).exists():
            raise UserError(f"{path} is part of the checkpoint {part}. Write somewhere else.")
        if part.name in _RUN_FILES and any(part.parent.glob(f"checkpoints/[0-9]*/{_CHECKPOINT_MARK}")):
            raise UserError(f"{path} belongs to the run in {part.parent}. Write somewhere else.")


def _commit(
    scratch: Path, folder: Path, command: str, opened: Iterable[str | bytes], own: set[str], keep_earlier: bool
) -> None:
    """Moves the scratch folder's new files into `folder` and updates its ledger. A failure undoes the moves."""
    new, ledger = scratch / "new", _read_ledger(folder)
    digests = {path.name: _digest(path) for path in new.iterdir()}
    same = {name for name, digest in digests.items() if _digest(folder / name) == digest} - own
    outgoing = (digests.keys() if keep_earlier else digests.keys() | ledger.keys() | own) - same
    earlier = _unchanged(folder, command, outgoing - own)
    _refuse_existing(folder, command, digests.keys() - same - earlier - own)
    _refuse_inputs([folder / name for name in earlier], opened)

    outgoing = earlier | (outgoing & own)
    for name in same:  # the one that is there stays, and stays whose it was
        (new / name).unlink()
    ledger = {name: entry for name, entry in ledger.items() if name not in outgoing}
    ledger |= {name: [command, digests[name]] for name in digests.keys() - same}
    (new / LEDGER).write_text(json.dumps(ledger, sort_keys=True) + "\n", encoding="utf-8")
    if not folder.exists():
        folder.resolve().parent.mkdir(parents=True, exist_ok=True)
        new.rename(folder.resolve())
        return
    # All the old files leave before a new one comes, so that not even a kill can mix them.
    moves = [(folder / name, scratch / f"old-{name}") for name in [*outgoing, LEDGER] if (folder / name).exists()]
    with contextlib.ExitStack() as undo:
        for start, end in moves + [(path, folder / path.name) for path in sorted(new.iterdir())]:
            start.replace(end)
            undo.callback(end.replace, start)
        undo.pop_all()


def _read_ledger(folder: Path) -> JsonObject:
    """The ledger's entries for files that are directly in the folder. A damaged ledger counts as empty."""
    try:
        entries = dict(json.loads((folder / LEDGER).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
    return {name: entries[name] for name in entries.keys() & {path.name for path in folder.iterdir()}}


def _unchanged(folder: Path, command: str, names: Iterable[str]) -> set[str]:
    """Those of the named files that are still as `command` wrote them."""
    ledger = _read_ledger(folder)
    return {name for name in ledger.keys() & set(names) if ledger[name] == [command, _digest(folder / name)]}


def _digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def _refuse_existing(folder: Path, command: str, names: Iterable[str]) -> None:
    if taken := sorted(name for name in names if os.path.lexists(folder / name)):
        raise UserError(
            f"{folder / taken[0]} is in the way, and is not known to be as {command} wrote it. "
            "Remove it, or choose another folder."
        )


def _refuse_missing(source: Path) -> None:
    if not source.exists():
        raise UserError(f"{source} does not exist.")


def _refuse_inputs(outputs: Collection[Path], inputs: Iterable[str | bytes]) -> None:
    """Refuses an output that is also an input. It compares inodes, since a file may have several paths."""
    by_identity = {_file_id(path): path for path in outputs}
    for name in list(inputs) if outputs else ():
        if (identity := _file_id(name)) and identity in by_identity:
            raise UserError(f"The output would replace an input, {by_identity[identity]}. Write somewhere else.")


def _file_id(path: PathLike | bytes) -> tuple[int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


@contextlib.contextmanager
def _logging_opens(needed: bool) -> Iterator[set[str | bytes]]:
    """Collects the files that Python opens meanwhile, in any thread.

    Dictionaries, tokenizers and recordings are named inside other files, so the flags cannot say what is an input.
    """
    opened: set[str | bytes] = set()
    if needed:
        _install_hook()
    _open_logs.append(opened)
    try:
        yield opened
    finally:
        _open_logs[:] = [other for other in _open_logs if other is not opened]


@functools.cache
def _install_hook() -> None:
    """Adds the audit hook that logs opens. It is permanent and runs often, so it waits until a file is at risk."""

    def log_open(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            for opened in _open_logs:
                opened.add(os.fspath(arguments[0]))

    sys.addaudithook(log_open)


def _is_text(path: Path) -> bool:
    with path.open("rb") as file:
        return b"\0" not in file.read(8000)  # Git's test


def _scratch_beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")


@contextlib.contextmanager
def _write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
