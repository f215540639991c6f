"""The user's cache folder. It holds only what can be rebuilt, and stays within a size.

The folder may be shared with other programs, so only files with names that unitjax gives are ever deleted.
"""

import atexit
import contextlib
import functools
import hashlib
import json
import logging
import math
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import platformdirs

from unitjax.core.errors import UserError

log = logging.getLogger(__name__)

Fill = Callable[[Path], None]

_DEFAULT_GB = 10
_COMPILED_SHARE = 0.2  # of the limit, so that one large corpus does not push out every program
_INVENTORY = ".complete"  # written last; its time is that of the entry's latest use
_ENTRY = re.compile(r"[0-9a-f]{32}(-[0-9a-f]{16})?")  # digests of a source's path and of its state


def cached_folder(name: str, fill: Fill) -> Path:
    """A named folder in the cache, which the first process to need it fills. These are small, and never evicted."""
    with _cache_errors():
        folder = cache_folder(name)
        with filelock.FileLock(folder.with_name(f"{name}.lock")):
            _ensure_filled(folder, fill)
    return folder


def derived_folder(source: Path, version: int, fill: Fill) -> Path:
    """A cache folder that `fill` makes from a file, anew when that changes. It is kept while this process runs."""
    status = source.stat()
    state = f"{version}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
    name = f"{_digest(bytes(source.resolve()))[:32]}-{_digest(state.encode())[:16]}"
    limit = _limit() * (1 - _COMPILED_SHARE)
    with _cache_errors(source):
        entry = cache_folder("text") / name
        lease = _lease(entry.parent, os.getpid())
        with _entry_lock(entry):
            lease.hold(entry)
            is_new = _ensure_filled(entry, fill)
        if is_new:
            for outdated in entry.parent.glob(f"{name[:32]}*"):
                _evict(outdated)
            lease.added += _size(entry)
            if lease.added > limit / 100:  # measuring the cache after each of a thousand small shards would be slow
                lease.added = 0
                _trim_entries(entry.parent, limit)
    return entry


def compiled_folder() -> Path | None:
    """The folder for JAX's compiled programs, trimmed to its share of the limit, or None if it cannot be written."""
    limit = _limit() * _COMPILED_SHARE
    try:
        with _cache_errors():
            folder = cache_folder("compiled")
            tempfile.TemporaryFile(dir=folder).close()
            _trim_programs(folder, limit)
    except UserError as error:
        log.warning("Compiled programs will not be kept. %s", error)
        return None
    return folder


def cache_folder(name: str) -> Path:
    """Creates a subfolder of the cache. Only its owner can open it, because compiled programs are executable."""
    folder = _root() / name
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def _root() -> Path:
    return Path(os.environ.get("UNITJAX_CACHE") or platformdirs.user_cache_dir("unitjax")).expanduser()


def _limit() -> float:
    """The cache's size limit in bytes."""
    text = os.environ.get("UNITJAX_CACHE_GB") or _DEFAULT_GB
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise UserError(f"UNITJAX_CACHE_GB must be a number of gigabytes, such as {_DEFAULT_GB}, not {text!r}.")


def _ensure_filled(folder: Path, fill: Fill) -> bool:
    """Fills the folder unless each of its files is as it was written, and says whether it did."""
    inventory = folder / _INVENTORY
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        listed = dict(json.loads(inventory.read_bytes()))
        if listed and all(_stamp(folder / name) == stamp for name, stamp in listed.items()):
            _mark_used(inventory)
            return False
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    try:
        fill(folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    stamps = {path.relative_to(folder).as_posix(): _stamp(path) for path in folder.rglob("*") if path.is_file()}
    inventory.write_text(json.dumps(stamps), encoding="utf-8")
    _mark_used(inventory)
    return True


def _mark_used(inventory: Path) -> None:
    """Sets the time itself, since the file system's clock is too coarse to order uses that follow each other."""
    now = time.time_ns()
    os.utime(inventory, ns=(now, now))


class _Lease:
    """The entries that one process uses: a folder with a file for each, and a lock that ends with the process."""

    def __init__(self, entries: Path):
        (entries / "leases").mkdir(exist_ok=True)
        _drop_ended_leases(entries)
        self._folder = entries / "leases" / uuid.uuid4().hex
        self._lock = filelock.FileLock(self._folder.with_suffix(".lock"), thread_local=False)
        self._lock.acquire()  # before the folder exists, so that no other process takes it for ended
        atexit.register(self._lock.release)
        self.added = math.inf  # bytes since this process last trimmed the cache

    def hold(self, entry: Path) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / entry.name).touch()


@functools.cache
def _lease(entries: Path, process: int) -> _Lease:
    """This process's lease. `process` is only a cache key, so that a forked process gets its own."""
    return _Lease(entries)


def _drop_ended_leases(entries: Path) -> None:
    for folder in entries.glob("leases/" + "[0-9a-f]" * 32):
        with contextlib.suppress(filelock.Timeout):
            with filelock.FileLock(folder.with_suffix(".lock"), blocking=False):
                shutil.rmtree(folder, ignore_errors=True)
            folder.with_suffix(".lock").unlink(missing_ok=True)


def _entry_lock(entry: Path, *, blocking: bool = True) -> filelock.BaseFileLock:
    """An entry's lock. Entries share 256 lock files, since one that a process may be waiting for cannot be deleted."""
    return filelock.FileLock(entry.with_name(f"{entry.name[:2]}.lock"), blocking=blocking)


def _evict(entry: Path) -> bool:
    """Deletes an entry unless a process uses it, and says whether it did."""
    with contextlib.suppress(filelock.Timeout), _entry_lock(entry, blocking=False):
        if not any(entry.parent.glob(f"leases/*/{entry.name}")):
            shutil.rmtree(entry, ignore_errors=True)
            return True
    return False


def _trim_entries(folder: Path, limit: float) -> None:
    """Evicts the least recently used entries until the rest fit within `limit` bytes."""
    _drop_ended_leases(folder)
    sizes = {entry: _size(entry) for entry in folder.iterdir() if _ENTRY.fullmatch(entry.name)}
    total = sum(sizes.values())
    for entry in sorted(sizes, key=lambda entry: _stamp(entry / _INVENTORY)[1]):
        if total > limit and _evict(entry):
            total -= sizes[entry]


def _trim_programs(folder: Path, limit: float) -> None:
    """Deletes the least recently read compiled programs. Running processes hold theirs in memory.

    JAX can bound the folder too, but then it stores nothing more once one of its own records of use is missing.
    """
    programs = []
    for path in (*folder.glob("*-cache"), *folder.glob("xla_gpu_per_fusion_autotune_cache_dir/*.textproto")):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            programs.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    total = sum(size for _, size, _ in programs)
    for _, size, path in sorted(programs):
        if total > limit:
            path.unlink(missing_ok=True)
            total -= size


def _stamp(path: Path) -> list[int]:
    """A file's size and modification time, or -1 for both if it is gone."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return [-1, -1]
    return [status.st_size, status.st_mtime_ns]


def _size(entry: Path) -> int:
    return sum(max(_stamp(Path(parent, name))[0], 0) for parent, _, names in os.walk(entry) for name in names)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@contextlib.contextmanager
def _cache_errors(source: Path | None = None) -> Iterator[None]:
    """Reports an `OSError`, such as a full disk, as a problem with the cache, unless it came from reading `source`."""
    try:
        yield
    except OSError as error:
        if source and str(error.filename) == str(source):
            raise
        raise UserError(
            f"Cannot write in the cache, {_root()}: {error.strerror or error}. Set UNITJAX_CACHE to another folder."
        ) from None
