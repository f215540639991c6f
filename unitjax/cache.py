"""The user's cache folder."""

import os
from collections.abc import Callable
from pathlib import Path

import filelock
import platformdirs


def cached_folder(name: str, fill: Callable[[Path], None]) -> Path:
    """A folder in the cache, which the first process that needs it fills."""
    folder = cache_folder(name)
    with filelock.FileLock(folder / ".lock"):
        if not (folder / ".complete").exists():
            fill(folder)
            (folder / ".complete").touch()
    return folder


def cache_folder(name: str) -> Path:
    """A folder of things that can be rebuilt. It is private because some of them are executable."""
    folder = Path(os.environ.get("UNITJAX_CACHE") or platformdirs.user_cache_dir("unitjax")) / name
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
