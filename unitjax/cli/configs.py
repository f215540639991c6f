"""Finds a config file, runs it, and changes options in what it returns."""

import functools
import sys
import traceback
import types
import zlib
from collections.abc import Mapping
from pathlib import Path

from unitjax.core.errors import UserError, suggestion
from unitjax.core.files import PathLike
from unitjax.core.options import override
from unitjax.tasks import registry
from unitjax.tasks.config import TaskConfig


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel has them inside the package, and a checkout beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def load_config(name: PathLike, overrides: Mapping[str, object] | None = None) -> TaskConfig:
    """The config of a Python file or a shipped recipe, with `overrides` such as `{"data.path": "units"}`."""
    shipped, path = shipped_configs(), Path(name).expanduser()
    if not path.is_file():
        if str(name) not in shipped:
            raise UserError(f"There is no config {name}. {suggestion(path.stem, shipped)}")
        path = shipped[str(name)]
    try:
        config = getattr(_run(path), "get_config", lambda: None)()
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise UserError(f"{path}{f', line {lines[-1]}' if lines else ''}: {error}") from error
    if not isinstance(config, TaskConfig):
        raise UserError(f"{path} must define get_config(), which returns a task's Config.")
    return override(config, overrides or {})


@functools.cache
def import_task(name: str) -> str:
    """Runs the config file that registers a user's own task, and gives the task's name."""
    if (task := load_config(name).task) in registry.BUILT_IN:
        raise UserError(f"--config has no effect: {name} defines no task of its own, and a checkpoint has its options.")
    return task


def _run(path: Path) -> types.ModuleType:
    """Runs a file as a module that stays, since --help and checkpoints look up where its classes were defined."""
    module = types.ModuleType(f"unitjax_config_{zlib.crc32(bytes(path.resolve())):x}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
