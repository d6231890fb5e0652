"""Finds a model's file, and reads tensors from it and from the files beside it."""

import math
import os
import re
from collections.abc import Callable
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import numpy_helper

from trueno.core.errors import (
    FileAccessError,
    InvalidTypeError,
    InvalidValueError,
    MissingFileError,
    UnsupportedError,
)
from trueno.core.optional import require
from trueno.graph.op import Array
from trueno.onnx.elements import Element, Stored, Typed, held_as, is_supported, widened

_HUB_FILE = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)/(?P<file>[^\\]+\.onnx)", re.ASCII)
# Protocol Buffers end there, which is why larger models have external data.
_MOST_BYTES = 2**31


class ModelFile:
    def __init__(self, source: object) -> None:
        self.name = "the model"
        self._beside: Callable[[str], Path] | None = None
        if isinstance(source, str | os.PathLike):
            self.name = os.fsdecode(source)
            self._path, self._beside = _find(self.name, may_fetch=isinstance(source, str))
            if _size(self._path) >= _MOST_BYTES:
                raise self.damaged("it has 2 GiB or more, which only external data can")
            source = _read(self._path)
        if isinstance(source, bytes | bytearray | memoryview):
            try:
                source = onnx.ModelProto.FromString(bytes(source))
            except DecodeError:
                raise self.damaged("it does not parse") from None
        if not isinstance(source, onnx.ModelProto):
            raise InvalidTypeError(
                f"a model is a path, bytes or a ModelProto, not {type(source).__name__}"
            )
        if not (source.graph.output and source.opset_import):
            raise self.damaged("it has no outputs, or names no opset")
        self.model = source
        #: The model's own, by domain, name and overload.
        self.functions = {(plain_domain(x.domain), x.name, x.overload): x for x in source.functions}
        #: In all the tensors that have been read.
        self.stored_values = 0

    def damaged(self, why: str) -> InvalidValueError:
        return InvalidValueError(f"{self.name} is damaged, cut short or no ONNX model: {why}")

    def element(self, code: int) -> Element:
        try:
            return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
        except KeyError:
            raise self.damaged(f"{code} is no element type") from None

    def tensor(self, proto: onnx.TensorProto | onnx.SparseTensorProto) -> Typed:
        if isinstance(proto, onnx.SparseTensorProto):
            raise UnsupportedError("sparse tensors")
        if not is_supported(element := self.element(proto.data_type)):
            raise UnsupportedError(f"tensors of {onnx.TensorProto.DataType.Name(proto.data_type)}")
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            content = self._external(proto, math.prod(proto.dims) * element.itemsize)
            proto = onnx.TensorProto(
                name=proto.name, data_type=proto.data_type, dims=proto.dims, raw_data=content
            )
        try:
            array: Array = numpy_helper.to_array(proto)
        except (ValueError, TypeError) as error:
            raise self.damaged(f"tensor {proto.name!r}: {error}") from None
        if array.shape != tuple(proto.dims):
            raise self.damaged(f"tensor {proto.name!r} has the shape {tuple(proto.dims)}")
        self.stored_values += array.size
        if widened(element) != element:
            return Stored(array.astype(element, copy=False))
        return Typed(held_as(array, element), element, is_constant=True)

    def _external(self, proto: onnx.TensorProto, most: int) -> bytes:
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = entries.get("location", "")
        if self._beside is None:
            raise InvalidValueError(
                f"tensor {proto.name!r} is in the file {location!r}; load the model by its path"
            )
        outside = InvalidValueError(
            f"{self.name}: tensor {proto.name!r} is in {location!r}, outside the model's folder"
        )
        # Both kinds of slash and drive letters count, so that a file means the same everywhere.
        relative = PureWindowsPath(location)
        if relative.anchor or ".." in relative.parts or not relative.parts or "\0" in location:
            raise outside
        path = self._beside(relative.as_posix()).resolve()
        # In the hub's cache, both files are links into one other folder.
        if not any(
            map(path.is_relative_to, (self._path.parent.resolve(), self._path.resolve().parent))
        ):
            raise outside
        try:
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", most))
        except ValueError as error:
            raise self.damaged(f"tensor {proto.name!r}: {error}") from None
        size = _size(path)
        if min(offset, length) < 0 or ("length" in entries and offset + length > size):
            raise self.damaged(
                f"tensor {proto.name!r} is {length:,} bytes from {offset:,} on in {location}, "
                f"which has {size:,}"
            )
        return _read(path, min(offset, size), min(length, size))


def plain_domain(domain: str) -> str:
    """The default domain has two names."""
    return "" if domain == "ai.onnx" else domain


def _find(name: str, may_fetch: bool) -> tuple[Path, Callable[[str], Path]]:
    """The model's file, and the way to those beside it."""
    path, remote = Path(os.path.expanduser(name)), _HUB_FILE.fullmatch(name)
    # Whatever looks more like a mistyped path never leaves the machine.
    if not (may_fetch and remote) or os.path.exists(path.parts[0]):
        return path, path.parent.joinpath
    folder = Path(remote["file"]).parent
    return (
        _fetch(remote["repo"], remote["file"]),
        lambda location: _fetch(remote["repo"], (folder / location).as_posix()),
    )


def _fetch(repo: str, file: str) -> Path:
    hub = require("huggingface_hub", f"fetching {repo}", "onnx")
    if isinstance(cached := hub.try_to_load_from_cache(repo, file), str):
        return Path(cached)
    try:
        return Path(hub.hf_hub_download(repo, file))
    except Exception as error:  # Their classes depend on the version and its HTTP library.
        status = getattr(getattr(error, "response", None), "status_code", None)
        kind = MissingFileError if status in (401, 403, 404) else FileAccessError
        cause = " ".join(str(error).split())[:200]
        raise kind(f"{repo}/{file} is no local file, and the hub gave: {cause}") from error


def _size(path: Path) -> int:
    if not os.path.isfile(path):
        raise MissingFileError(f"no such file: {str(path)!r}")
    return path.stat().st_size


def _read(path: Path, offset: int = 0, length: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length)
    except OSError as error:
        raise FileAccessError(f"cannot read {path}: {error.strerror}") from None
