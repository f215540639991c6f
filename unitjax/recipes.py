"""Finds a config file, runs it, and changes options in what it returns."""

import dataclasses
import runpy
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unitjax.errors import UserError, suggestion
from unitjax.files import PathLike
from unitjax.options import flatten


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parent
    # A wheel has them inside the package, and a checkout beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def load_config(name: PathLike, overrides: Mapping[str, Any] | None = None) -> Any:
    """The config of a Python file or a shipped recipe, with `overrides` such as `{"data.path": "units"}`."""
    shipped, path = shipped_configs(), Path(name).expanduser()
    if not path.is_file():
        if str(name) not in shipped:
            raise UserError(f"There is no config {name}. {suggestion(path.stem, shipped)}")
        path = shipped[str(name)]
    try:
        config = runpy.run_path(str(path)).get("get_config", lambda: None)()
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise UserError(f"{path}{f', line {lines[-1]}' if lines else ''}: {error}") from error
    if not hasattr(config, "task"):
        raise UserError(f"{path} must define get_config(), which returns a task's Config.")
    return override(config, overrides or {})


def override(config: Any, changes: Mapping[str, Any]) -> Any:
    """A copy with options changed by their dotted names."""
    groups = dataclasses.asdict(config)
    known = flatten(groups)
    for name, value in flatten(changes).items():
        if name not in known:
            raise UserError(f"There is no option {name}. {suggestion(name, known)}")
        group, option = name.split(".")
        groups[group][option] = value
    return type(config)(**groups)
