"""Reads PyTorch's `.pt` files, zip or legacy, without PyTorch and without running anything in them.

The unpickler imports nothing. Whatever class or function the file names becomes an `Inert` that only
records what it was given.
"""

import io
import math
import mmap
import pickle
import struct
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from unitjax.errors import UserError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_NESTING = 32
_STORAGE_TYPES = {
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "DoubleStorage": np.float64,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}


class Inert:
    """Stands in for any object. Its class has the original's name."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "Inert":
        self = super().__new__(cls)
        self.args, self.state, self.entries = args, None, {}
        return self

    args: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.entries[len(self.entries)] = value


class _Storage(NamedTuple):
    dtype: np.dtype
    key: str


class _Unpickler(pickle._Unpickler):  # the C one allocates whatever memo size a file claims
    def __init__(self, file: Any):
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> type:
        return type(name, (Inert,), {})

    def persistent_load(self, identity: Any) -> _Storage:
        _, kind, key, *_ = identity
        self.storages[key] = _Storage(np.dtype(_STORAGE_TYPES[kind.__name__]), key)
        return self.storages[key]


class TorchFile:
    def __init__(self, path: Path):
        self.path = path
        with path.open("rb") as file:
            start = file.read(64)
            if start.startswith(b"version https://git-lfs"):
                raise UserError(f"{path} is a Git LFS pointer, not the checkpoint. Run `git lfs pull`.")
            try:
                self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self.root, self._extents = self._read_zip(file) if start.startswith(b"PK") else self._read_legacy()
            except Exception as error:  # a damaged pickle can fail in any way
                raise UserError(f"{path} is damaged or is not a PyTorch checkpoint ({error!r:.80}).") from None

    def array(self, tensor: Any) -> np.ndarray:
        """The values of a tensor found under `root`, as a read-only view of the file."""
        try:
            if type(tensor).__name__ == "_rebuild_parameter":
                tensor = tensor.args[0]
            storage, offset, shape, strides = tensor.args[:4]
            start, size = self._extents[storage.key]
            item = storage.dtype.itemsize
            if math.prod(shape) * item > size:
                raise ValueError("it is larger than its storage")
            # NumPy checks the offset and strides against the buffer.
            buffer = memoryview(self._bytes)[start : start + size]
            return np.ndarray(shape, storage.dtype, buffer, offset * item, [step * item for step in strides])
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
            raise UserError(f"{self.path} has a damaged tensor: {error}") from None

    def _read_zip(self, file: Any) -> tuple[Any, dict[str, tuple[int, int]]]:
        extents = {}
        for member in zipfile.ZipFile(file).infolist():
            if member.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it is a compressed archive")
            name_size, extra_size = struct.unpack_from("<HH", self._bytes, member.header_offset + 26)
            start = member.header_offset + 30 + name_size + extra_size
            extents[member.filename.partition("/")[2].removeprefix("data/")] = self._extent(start, member.file_size)
        start, size = extents["data.pkl"]
        return _Unpickler(io.BytesIO(self._bytes[start : start + size])).load(), extents

    def _read_legacy(self) -> tuple[Any, dict[str, tuple[int, int]]]:
        def next_pickle() -> Any:
            return _Unpickler(self._bytes).load()

        if next_pickle() != _LEGACY_MAGIC:
            raise ValueError("no PyTorch header")
        next_pickle(), next_pickle()  # the format's version and the author's machine
        unpickler = _Unpickler(self._bytes)
        root, extents = unpickler.load(), {}
        keys, start = next_pickle(), self._bytes.tell()
        for key in keys:
            size = struct.unpack_from("<Q", self._bytes, start)[0] * unpickler.storages[key].dtype.itemsize
            extents[key] = self._extent(start + 8, size)
            start += 8 + size
        return root, extents

    def _extent(self, start: int, size: int) -> tuple[int, int]:
        if start + size > len(self._bytes):
            raise ValueError("it is cut short")
        return start, size


def plain(value: Any) -> Any:
    """Unwraps one level: ordered dicts, namespaces and OmegaConf nodes to dicts, lists or their value."""
    for _ in range(_MAX_NESTING):
        if not isinstance(value, Inert):
            return value
        value = _contents(value)
    return None


def _contents(value: Inert) -> Any:
    if value.entries:
        return value.entries
    if isinstance(value.state, dict):
        return next((value.state[key] for key in ("_content", "_val") if key in value.state), value.state)
    return value.args[0] if len(value.args) == 1 else None  # an enum
