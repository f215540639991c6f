"""Reads PyTorch's `.pt` files, zip or legacy, without PyTorch and without running anything in them."""

import io
import math
import mmap
import struct
import zipfile
from pathlib import Path
from typing import BinaryIO, NamedTuple

import ml_dtypes
import numpy as np

from unitjax.core.errors import UserError
from unitjax.core.files import refuse_pointer
from unitjax.interop.inert import InertUnpickler, Unpickled

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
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


class _Storage(NamedTuple):
    dtype: np.dtype
    key: str


class _Unpickler(InertUnpickler):
    def __init__(self, file: BinaryIO | mmap.mmap):
        super().__init__(file)
        self.storages: dict[str, _Storage] = {}

    def persistent_load(self, identity: Unpickled) -> _Storage:
        _, kind, key, *_ = identity
        self.storages[key] = _Storage(np.dtype(_STORAGE_TYPES[kind.__name__]), key)
        return self.storages[key]


class TorchFile:
    """A memory-mapped PyTorch file. `root` is its unpickled content, whose tensors `array` reads."""

    def __init__(self, path: Path):
        self.path = path
        refuse_pointer(path)
        with path.open("rb") as file:
            start = file.read(2)
            try:
                self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self.root, self._extents = self._read_zip(file) if start.startswith(b"PK") else self._read_legacy()
            except Exception as error:  # a damaged pickle can fail in any way
                raise UserError(f"{path} is damaged or is not a PyTorch checkpoint ({error!r:.80}).") from None

    def arrays(self, state: dict[Unpickled, Unpickled], skip: tuple[str, ...] = ()) -> dict[str, np.ndarray]:
        return {str(name): self.array(value) for name, value in state.items() if not str(name).endswith(skip)}

    def array(self, tensor: Unpickled) -> np.ndarray:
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

    def _read_zip(self, file: BinaryIO) -> tuple[Unpickled, dict[str, tuple[int, int]]]:
        extents = {}
        for member in zipfile.ZipFile(file).infolist():
            if member.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it is a compressed archive")
            name_size, extra_size = struct.unpack_from("<HH", self._bytes, member.header_offset + 26)
            start = member.header_offset + 30 + name_size + extra_size
            extents[member.filename.partition("/")[2].removeprefix("data/")] = self._extent(start, member.file_size)
        start, size = extents["data.pkl"]
        return _Unpickler(io.BytesIO(self._bytes[start : start + size])).load(), extents

    def _read_legacy(self) -> tuple[Unpickled, dict[str, tuple[int, int]]]:
        def next_pickle() -> Unpickled:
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
