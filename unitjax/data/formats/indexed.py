"""fairseq's indexed files: PREFIX.bin holds every line's ids end to end, and PREFIX.idx their sizes."""

import dataclasses
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Int
from numpy.typing import DTypeLike

from unitjax.core.errors import UserError
from unitjax.core.files import refuse_pointer
from unitjax.core.outputs import replacing
from unitjax.data.shapes import Ids, Lengths

_MMAP_MAGIC, _LEGACY_MAGIC, _HUFFMAN_MAGIC = b"MMIDIDX\0\0", b"TNTIDX\0\0", b"HUFFIDX\0\0"
_MMAP_HEADER = struct.Struct("<9sQBQ")  # magic, version, type code, lines
_LEGACY_HEADER = struct.Struct("<8s5Q")  # magic, version, type code, item size, lines, sizes
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_CHUNK = 2**20


@dataclasses.dataclass(frozen=True)
class IndexedFile:
    """A memory-mapped corpus."""

    prefix: Path
    stored: Int[np.ndarray, " tokens"]
    sizes: Lengths
    legacy: bool = False  # that format stores every id plus 1

    def ids(self, positions: Int[np.ndarray, "..."] | slice) -> Int[np.ndarray, "..."]:
        return np.subtract(self.stored[positions], self.legacy, dtype=np.intp, casting="unsafe")


def bin_path(prefix: Path) -> Path:
    return prefix.with_name(prefix.name + ".bin")


def idx_path(prefix: Path) -> Path:
    return prefix.with_name(prefix.name + ".idx")


def chunks(length: int) -> Iterator[slice]:
    """Slices that cover an array in constant memory."""
    return (slice(start, start + _CHUNK) for start in range(0, length, _CHUNK))


def map_array(path: Path, dtype: DTypeLike, count: int, offset: int = 0) -> Int[np.ndarray, " count"]:
    """Memory-maps `count` values of a file, from byte `offset` on."""
    if path.stat().st_size < offset + count * np.dtype(dtype).itemsize:
        raise UserError(f"{path} is cut short: it is smaller than its index says.")
    return np.asarray(np.memmap(path, dtype, "r", offset, (count,))) if count else np.empty(0, dtype)


def open_indexed(prefix: Path) -> IndexedFile:
    """Opens and checks an indexed file, in the mmap format or the legacy one (fairseq's lazy and cached)."""
    index = idx_path(prefix)
    refuse_pointer(index)
    refuse_pointer(bin_path(prefix))
    with index.open("rb") as file:
        header = file.read(_LEGACY_HEADER.size)
    legacy = header.startswith(_LEGACY_MAGIC) and len(header) == _LEGACY_HEADER.size
    if legacy:
        _, version, code, _, lines, _ = _LEGACY_HEADER.unpack(header)
        offsets = _LEGACY_HEADER.size + 8 * (lines + 1)
        starts = map_array(index, "<i8", lines, offsets)
        sizes = map_array(index, "<i8", lines, offsets + 8 * (lines + 1))
    elif header.startswith(_MMAP_MAGIC) and len(header) >= _MMAP_HEADER.size:
        _, version, code, lines = _MMAP_HEADER.unpack_from(header)
        sizes = map_array(index, "<i4", lines, _MMAP_HEADER.size)
        starts = map_array(index, "<i8", lines, _MMAP_HEADER.size + 4 * lines)
    elif header.startswith(_HUFFMAN_MAGIC):
        raise UserError(f"{index} is in the huffman format, which is not supported. Binarise the text as mmap.")
    else:
        raise UserError(f"{index} is not a fairseq index: it starts with {header[:24]!r}.")
    if version != 1 or code not in _TYPES:
        raise UserError(f"{index} has version {version} and type code {code}, which are not those of token ids.")

    dtype = np.dtype(_TYPES[code])
    unit, total = 1 if legacy else dtype.itemsize, 0
    for part in chunks(lines):
        ends = total + np.cumsum(sizes[part], dtype=np.int64)
        if sizes[part].min() < 0 or not np.array_equal(starts[part], (ends - sizes[part]) * unit):
            raise UserError(f"{index} is damaged: its sizes and offsets disagree.")
        total = int(ends[-1])
    if bin_path(prefix).stat().st_size > total * dtype.itemsize:
        raise UserError(f"{bin_path(prefix)} is larger than {index} says: they are not a pair.")
    return IndexedFile(prefix, map_array(bin_path(prefix), dtype, total), sizes, legacy)


def write_indexed(prefix: Path, ids: Iterable[Ids], sizes: Lengths, vocabulary: int) -> None:
    """Writes the mmap format from successive pieces of the id stream, in the type that fairseq would pick."""
    code = 8 if vocabulary < 65500 else 9
    dtype = np.dtype(_TYPES[code])
    with replacing(idx_path(prefix)) as index, replacing(bin_path(prefix)) as data:
        with data.open("wb") as file:
            for piece in ids:
                if len(piece) and not 0 <= piece.min() <= piece.max() < vocabulary:
                    raise UserError(f"{prefix}: an id lies outside the dictionary of {vocabulary} symbols.")
                file.write(piece.astype(dtype).data)
        with index.open("wb") as file:
            file.write(_MMAP_HEADER.pack(_MMAP_MAGIC, 1, code, len(sizes)))
            for part in chunks(len(sizes)):
                file.write(sizes[part].astype("<i4").data)
            total = 0
            for part in chunks(len(sizes)):
                ends = total + np.cumsum(sizes[part], dtype=np.int64)
                file.write(((ends - sizes[part]) * dtype.itemsize).astype("<i8").data)
                total = int(ends[-1])
