"""A shared model: a folder as the Hugging Face hub expects, with safetensors, a config, dictionaries and a card."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy
from etils import epath

from unitjax.core.errors import UserError
from unitjax.core.files import JsonObject, PathLike, read_lines
from unitjax.core.options import flatten
from unitjax.data.formats.units import RECORD_KEY, Units
from unitjax.interop import hub
from unitjax.training import checkpoints
from unitjax.training.checkpoints import Checkpoint

CARD = "README.md"


def read_model(name: PathLike) -> Checkpoint:
    """A shared model, here or on the hub as owner/name, or else the checkpoint that a run's path means."""
    if isinstance(name, str) and hub.is_hub_name(name):
        _read_config(hub.model_folder(name, [hub.CONFIG]), name)  # before another toolkit's weights are fetched
        return _read_folder(hub.model_folder(name, [hub.CONFIG, hub.WEIGHTS, "dict.*.txt"]), name)
    if not checkpoints.is_shared(path := checkpoints.locate(name)):
        return checkpoints.read(path)
    with _local_copy(path) as folder:
        return _read_folder(folder, str(path))


def write_model(path: epath.Path, model: Checkpoint) -> None:
    """Writes a new folder. A local one appears whole or not at all."""
    if path.exists():
        raise UserError(f"{path} already exists.")
    checkpoints.check_apart(path)
    dictionaries = model.manifest["assets"].get("dictionaries", {})
    files = {_dictionary_file(name, model.origin): text for name, text in dictionaries.items()}
    assets = model.manifest["assets"] | ({"dictionaries": list(dictionaries)} if dictionaries else {})
    config = model.manifest | {"format": checkpoints.FORMAT_VERSION, "assets": assets}
    files |= {hub.CONFIG: json.dumps(config, indent=2) + "\n", CARD: _card(model, path.name)}
    with _staging(path) as folder:
        for name, text in files.items():
            (folder / name).write_bytes(text.encode())
        weights = {name: np.ascontiguousarray(value).reshape(value.shape) for name, value in model.params.items()}
        (folder / hub.WEIGHTS).write_bytes(safetensors.numpy.save(weights))  # last, as it marks the folder


def _read_config(folder: Path, origin: str) -> JsonObject:
    try:
        config = json.loads((folder / hub.CONFIG).read_bytes())
    except (FileNotFoundError, ValueError, RecursionError):
        config = None
    return checkpoints.checked_manifest(config, origin)


def _read_folder(folder: Path, origin: str) -> Checkpoint:
    config = _read_config(folder, origin)
    if names := config["assets"].get("dictionaries"):
        paths = {name: folder / _dictionary_file(name, origin) for name in names}
        if missing := [path.name for path in paths.values() if not path.is_file()]:
            raise UserError(f"{origin} lacks its {missing[0]}.")
        config["assets"]["dictionaries"] = {name: "".join(read_lines(x, keep_marks=True)) for name, x in paths.items()}
    return Checkpoint(origin, config, dict(hub.SafeTensors(folder / hub.WEIGHTS)))


def _dictionary_file(name: str, origin: str) -> str:
    if Path(file := f"dict.{name}.txt").name != file:
        raise UserError(f"{origin} has a dictionary named {name!r}, which cannot be part of a file's name.")
    return file


def _card(model: Checkpoint, name: str) -> str:
    """The model card. What comes from users stands in indented blocks, where it stays text."""
    units = Units.of_assets(model.manifest["assets"]).record_entry().get(RECORD_KEY, {})
    scores = {key: round(x, 4) for key, x in flatten(model.manifest.get("validation", {})).items()}
    loader = "load_vocoder" if model.manifest["task"] == "voice" else "load"
    sections = {
        "Model": {"task": model.manifest["task"], "parameters": sum(x.size for x in model.params.values())},
        "Units": {key: value for key, value in units.items() if key != "silent_units"},
        "Validation scores": scores,
    }
    lines = ["---", "library_name: unitjax", "---", "", "# A unitjax model", ""]
    lines += ["    import unitjax", "", f"    model = unitjax.{loader}({f'OWNER/{name}'!r})"]
    for title, facts in sections.items():
        rows = [f"    {json.dumps(key)[1:-1]}: {json.dumps(value)}" for key, value in facts.items()]
        lines += ["", f"## {title}", "", *rows] if rows else []
    return "\n".join(lines) + "\n"


@contextlib.contextmanager
def _staging(path: epath.Path) -> Iterator[epath.Path]:
    if checkpoints.is_remote(path):  # an object store cannot rename
        path.mkdir(parents=True)
        yield path
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".tmp", ".convert.", path.parent) as scratch:
        (staged := epath.Path(scratch) / "model").mkdir()
        yield staged
        staged.rename(path)


@contextlib.contextmanager
def _local_copy(path: epath.Path) -> Iterator[Path]:
    if not checkpoints.is_remote(path):
        yield Path(path)
        return
    with tempfile.TemporaryDirectory() as scratch:
        for file in (path / hub.CONFIG, path / hub.WEIGHTS, *path.glob("dict.*.txt")):
            file.copy(epath.Path(scratch) / file.name)
        yield Path(scratch)
