"""Writes checkpoints that fairseq loads, without PyTorch."""

import argparse
import dataclasses
import io
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unitjax.core.errors import UserError
from unitjax.core.files import JsonObject
from unitjax.core.outputs import writing_folder

_OURS_ALONE = ("rotary_positions", "qk_norm", "rms_norm", "gated_feed_forward", "embedded_runs", "speaker_embed_dim")
# What its tasks and criteria read of a run's other arguments.
_RUN_ARGUMENTS: JsonObject = {
    **{"data": ".", "seed": 1, "data_buffer_size": 10, "plasma_path": ""},
    **dict.fromkeys(("sentence_avg", "tpu", "use_plasma_view"), False),
    **dict.fromkeys(("batch_size", "batch_size_valid", "dataset_impl"), None),
}
_LAYOUT_VERSION = 3  # of fairseq's transformers; without it they would drop their final norms


class FairseqExport(NamedTuple):
    """A model in fairseq's terms, with the files that it needs beside it."""

    arguments: JsonObject
    weights: Mapping[str, np.ndarray]
    files: Mapping[str, str | bytes]


def as_arguments(options: Any) -> JsonObject:
    """A group of options as fairseq's flags hold them. One that fairseq lacks is refused if it is set."""
    values = dataclasses.asdict(options)
    for name in filter(values.get, _OURS_ALONE):
        raise UserError(f"fairseq cannot express this model: it has no {name}.")
    if values.get("activation_fn") == "swish":
        raise UserError("fairseq cannot express this model: its transformer fails on swish.")
    known = ((name, value) for name, value in values.items() if name not in _OURS_ALONE)
    return {name: ",".join(map(str, value)) if isinstance(value, tuple) else value for name, value in known}


def write(path: Path, export: FairseqExport) -> None:
    """Writes a new .pt file and the files beside it, all or none. Other files of those names must be the same."""
    if path.exists():
        raise UserError(f"{path} already exists.")
    files = {name: content.encode() if isinstance(content, str) else content for name, content in export.files.items()}
    for name, content in files.items():
        if Path(name).name != name:
            raise UserError(f"{name!r} cannot be the name of a file.")
        if (other := path.with_name(name)).is_file() and other.read_bytes() != content:
            raise UserError(f"{other} is in the way, and another model may need it. Choose another folder.")
    with writing_folder(path.parent, "convert", keep_earlier=True) as staged:
        for name, content in files.items():
            (staged / name).write_bytes(content)
        _write_torch_file(staged / path.name, _state(export))


def _state(export: FairseqExport) -> JsonObject:
    """A checkpoint with flat arguments, which every version of fairseq reads, and with no optimizer state."""
    with_tokens = {name.removesuffix(".embed_tokens.weight") for name in export.weights} & {"encoder", "decoder"}
    versions = {f"{side}.version": np.float32([_LAYOUT_VERSION]) for side in sorted(with_tokens)}
    history = {"criterion_name": "", "optimizer_name": "", "lr_scheduler_state": {"best": None}, "num_updates": 0}
    return {
        "args": argparse.Namespace(**_RUN_ARGUMENTS | export.arguments),
        "model": OrderedDict({**export.weights, **versions}),
        "optimizer_history": [history],
        "extra_state": {"train_iterator": {"epoch": 1, "iterations_in_epoch": 0}},
    }


class _TorchName(NamedTuple):
    """One of PyTorch's classes or functions, which the pickle names and which need not be installed here."""

    module: str
    name: str

    def __call__(self) -> None:
        """Pickle accepts only callables as functions."""


@dataclasses.dataclass
class _Storage:
    values: np.ndarray


class _TorchPickler(pickle._Pickler):  # the C one imports every name that it writes
    """Pickles arrays as float32 tensors, whose bytes go into the archive beside the pickle."""

    def __init__(self, file: io.BytesIO, archive: zipfile.ZipFile):
        super().__init__(file, protocol=2)
        self._file, self._archive = file, archive

    def save(self, value: object, save_persistent_id: bool = True) -> None:
        if isinstance(value, _TorchName):
            self._file.write(pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode())
        else:
            super().save(value, save_persistent_id)  # type: ignore[misc]

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, np.ndarray):
            return NotImplemented
        values = np.ascontiguousarray(value, "<f4")
        strides = tuple(step // values.itemsize for step in values.strides)
        rebuild = _TorchName("torch._utils", "_rebuild_tensor_v2")
        return rebuild, (_Storage(values), 0, values.shape, strides, False, OrderedDict())

    def persistent_id(self, value: object) -> object:
        if not isinstance(value, _Storage):
            return None
        key = str(len(self._archive.filelist))
        self._archive.writestr(f"archive/data/{key}", value.values.tobytes())
        return "storage", _TorchName("torch", "FloatStorage"), key, "cpu", value.values.size


def _write_torch_file(path: Path, state: JsonObject) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        _TorchPickler(pickled := io.BytesIO(), archive).dump(state)
        archive.writestr("archive/data.pkl", pickled.getvalue())
        archive.writestr("archive/version", "3\n")
