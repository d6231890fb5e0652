"""Parses the header of one GGUF file, in time and memory that no declared count can inflate.

The `gguf` package's reader takes seconds on a large vocabulary and believes whatever it reads.
"""

import mmap
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import Any

from gguf.constants import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from trueno.core.errors import InvalidValueError, UnsupportedError
from trueno.llm.files.reading import name_failed_download, quoted
from trueno.quant.formats import FORMATS
from trueno.quant.host import Shape

# Each is several times what the largest real models need.
_MAX_HEADER_BYTES = 1 << 27
_MAX_ENTRIES = 1 << 16
_MAX_ARRAY_ITEMS = 1 << 22  # Over all arrays.
_MAX_RANK = 4

_STRUCT_CODES: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
_TYPE_NAMES = {int(kind): kind.name.lower() for kind in GGML_QUANT_SIZES}
_BLOCKS = {kind.name.lower(): sizes for kind, sizes in GGML_QUANT_SIZES.items()}
_LENGTH = struct.Struct("<Q")


class WideIntegers(list[int]):
    """The value of a key whose items llama.cpp wants as uint64."""


@dataclass(frozen=True)
class TensorRecord:
    name: str
    dtype: str  # Any of ggml's, so that a file can be described even if it cannot be run.
    shape: Shape  # In NumPy's order, the reverse of the file's.
    offset: int  # From the start of the tensor data.

    @property
    def end(self) -> int:
        return self.offset + stored_bytes(self.dtype, self.shape)


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    #: The type of each value; for an array, that of its items.
    types: dict[str, int]
    tensors: list[TensorRecord]
    data_start: int


class MoreNeeded(InvalidValueError):
    """The header goes on past the part of the file that was given."""


def stored_bytes(dtype: str, shape: Shape) -> int:
    values, nbytes = _BLOCKS[dtype]
    return prod(shape) // values * nbytes


def check_formats(tensors: Iterable[TensorRecord]) -> None:
    if lacking := {t.dtype: t.name for t in tensors if t.dtype not in FORMATS}:
        found = (
            f"tensor {quoted(n)} has the weight format {t.upper()}" for t, n in lacking.items()
        )
        raise UnsupportedError(f"{', '.join(found)}; trueno reads {', '.join(FORMATS).upper()}")


def parse_header(content: mmap.mmap | bytes, file_size: int | None = None) -> Header:
    """Read the header, and check that the tensors lie within the file.

    `content` is the whole file, or the start of one that has `file_size` bytes.
    """
    file_size = file_size or len(content)
    _check_signature(content[:256])
    cursor = _Cursor(content, file_size)
    _, version, tensor_count, key_count = cursor.unpack("4sIQQ")
    if version not in (2, 3):
        found = "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
        raise UnsupportedError(f"{found} is not supported; use little-endian version 2 or 3")
    for count, things in ((tensor_count, "tensors"), (key_count, "metadata keys")):
        if count > _MAX_ENTRIES:
            raise InvalidValueError(
                f"the header declares {count:,} {things}; the limit is {_MAX_ENTRIES:,}"
            )

    metadata: dict[str, Any] = {}
    types: dict[str, int] = {}
    for _ in range(key_count):
        (key,) = cursor.strings(1)
        if key in metadata:
            raise InvalidValueError(f"metadata key {quoted(key)} appears twice")
        types[key], metadata[key] = cursor.value(key)
    tensors = [cursor.tensor() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise InvalidValueError(f"general.alignment is {quoted(alignment)}, not a power of two")
    header = Header(metadata, types, tensors, cursor.position + -cursor.position % alignment)
    _check_placement(header, alignment, file_size)
    return header


def _check_signature(start: bytes) -> None:
    if start.startswith(b"GGUF"):
        return
    name_failed_download(start)
    if start[8:10] == b'{"':
        raise InvalidValueError("this is a safetensors file, not GGUF; name its folder instead")
    raise InvalidValueError(f"not a GGUF file: it starts with {start[:4]!r}")


def _check_placement(header: Header, alignment: int, file_size: int) -> None:
    ordered = sorted(header.tensors, key=lambda tensor: tensor.offset)
    for tensor in ordered:
        if tensor.offset % alignment:
            raise InvalidValueError(
                f"tensor {quoted(tensor.name)} is misaligned: "
                f"its offset {tensor.offset:,} is not a multiple of {alignment}"
            )
        if (end := header.data_start + tensor.end) > file_size:
            raise InvalidValueError(
                f"the file is cut short: it has {file_size:,} bytes, "
                f"but tensor {quoted(tensor.name)} ends at {end:,}"
            )
    for first, second in pairwise(ordered):
        if first.end > second.offset:
            raise InvalidValueError(
                f"tensors {quoted(first.name)} and {quoted(second.name)} overlap"
            )


class _Cursor:
    def __init__(self, content: mmap.mmap | bytes, file_size: int) -> None:
        self.position = 0
        self._content, self._file_size = content, file_size
        self._limit = min(len(content), _MAX_HEADER_BYTES)
        self._items_left = _MAX_ARRAY_ITEMS

    def unpack(self, codes: str) -> tuple[Any, ...]:
        start = self.position
        self.position += struct.calcsize("<" + codes)
        if self.position > self._limit:
            raise self._overrun(self.position)
        return struct.unpack_from("<" + codes, self._content, start)

    def strings(self, count: int) -> list[str]:
        # A vocabulary spends its whole loading time here, hence the local names.
        content, limit, length_at = self._content, self._limit, _LENGTH.unpack_from
        strings, end = [], self.position
        for _ in range(count):
            if (start := end + 8) > limit:
                raise self._overrun(start)
            if (end := start + length_at(content, end)[0]) > limit:
                raise self._overrun(end)
            strings.append(content[start:end].decode("utf-8", "replace"))
        self.position = end
        return strings

    def value(self, key: str) -> tuple[int, Any]:
        (kind,) = self.unpack("I")
        if kind != GGUFValueType.ARRAY:
            return kind, self._items(key, kind, 1)[0]
        kind, count = self.unpack("IQ")
        self._items_left -= count
        if self._items_left < 0:
            raise InvalidValueError(
                f"{quoted(key)} declares {count:,} items; "
                f"the limit is {_MAX_ARRAY_ITEMS:,} for all arrays together"
            )
        items = self._items(key, kind, count)
        return kind, WideIntegers(items) if kind == GGUFValueType.UINT64 else items

    def tensor(self) -> TensorRecord:
        (name,), (rank,) = self.strings(1), self.unpack("I")
        if rank > _MAX_RANK:
            raise InvalidValueError(
                f"tensor {quoted(name)} declares {rank:,} dimensions; the limit is {_MAX_RANK}"
            )
        *sizes, kind, offset = self.unpack(f"{rank}QIQ")
        shape = tuple(reversed(sizes))
        if (dtype := _TYPE_NAMES.get(kind)) is None:
            raise UnsupportedError(f"tensor {quoted(name)} has the unknown weight format {kind}")
        if 0 in shape or (sizes[0] if sizes else 1) % _BLOCKS[dtype][0]:
            raise InvalidValueError(
                f"tensor {quoted(name)} has shape {shape}, "
                f"which is not made of whole {dtype} blocks of {_BLOCKS[dtype][0]}"
            )
        return TensorRecord(name, dtype, shape, offset)

    def _items(self, key: str, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return self.strings(count)
        if kind == GGUFValueType.ARRAY:
            raise UnsupportedError(f"{quoted(key)} holds nested arrays, which are not supported")
        if kind not in _STRUCT_CODES:
            raise InvalidValueError(f"{quoted(key)} has the unknown value type {kind}")
        return list(self.unpack(f"{count}{_STRUCT_CODES[kind]}"))

    def _overrun(self, end: int) -> InvalidValueError:
        if end > self._file_size:
            return InvalidValueError(
                f"the file is cut short or damaged: it has {self._file_size:,} bytes, "
                f"but its header runs to {end:,}"
            )
        return (InvalidValueError if end > _MAX_HEADER_BYTES else MoreNeeded)(
            f"the header runs to {end:,} bytes; the limit is {_MAX_HEADER_BYTES:,}"
        )
