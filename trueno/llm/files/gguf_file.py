"""A GGUF model on disk, in one file or several, with its tensors memory-mapped."""

import mmap
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trueno.core.errors import InvalidValueError
from trueno.llm.files.gguf_header import check_formats, parse_header
from trueno.llm.files.reading import blaming, map_file, quoted, release_pages
from trueno.quant.array import QuantizedArray

_SPLIT_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf", re.DOTALL)


def split_names(name: str) -> list[str]:
    """The file names of all parts of a split model, given any one; otherwise just `name`."""
    if not (match := _SPLIT_NAME.fullmatch(name)) or not int(count := match["count"]):
        return [name]
    return [f"{match['stem']}-{part:05}-of-{count}.gguf" for part in range(1, int(count) + 1)]


class GgufFile:
    """Use `GgufFile.open`. A mapping lasts as long as any tensor in it, so nothing needs closing.

    `metadata` holds plain Python values and lists. `tensors` have shapes in NumPy's order.
    """

    def __init__(self, path: Path, metadata: dict[str, Any]) -> None:
        self.path = path
        self.metadata = metadata
        #: GGUF's type for each value of `metadata`; for a list, that of its items.
        self.types: dict[str, int] = {}
        self.tensors: dict[str, QuantizedArray] = {}
        self._places: dict[str, tuple[mmap.mmap, int]] = {}

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "GgufFile":
        """Open a model. For a split one, name any of its parts."""
        file = cls(Path(path), {})
        metadata = file._add_part(file.path)
        if metadata.get("split.count", 0) in (0, 1):
            file.metadata = metadata
            return file
        return cls._open_split(file.path, metadata["split.count"])

    @classmethod
    def _open_split(cls, path: Path, count: object) -> "GgufFile":
        parts = [path.with_name(name) for name in split_names(path.name)]
        if len(parts) != count:
            raise InvalidValueError(
                f"{path} is one of {quoted(count)} parts, "
                "so its name must end in -NNNNN-of-NNNNN.gguf with that count"
            )
        file = cls(parts[0], {})
        for number, part in enumerate(parts):
            metadata = file._add_part(part)
            if (metadata.get("split.no"), metadata.get("split.count")) != (number, count):
                raise InvalidValueError(f"{part} is not part {number + 1} of {count} inside")
            file.metadata = file.metadata or metadata  # Only the first part describes the model.
        if (declared := file.metadata.get("split.tensors.count")) != len(file.tensors):
            raise InvalidValueError(
                f"{file.path} declares {quoted(declared)} tensors, "
                f"but its parts hold {len(file.tensors)}"
            )
        return file

    def _add_part(self, path: Path) -> dict[str, Any]:
        """Map one file, add its tensors and return its metadata."""
        content = map_file(path)
        with blaming(path):
            header = parse_header(content)
            check_formats(header.tensors)
            for record in header.tensors:
                if record.name in self.tensors:
                    raise InvalidValueError(f"tensor {quoted(record.name)} appears twice")
                start, end = header.data_start + record.offset, header.data_start + record.end
                self.tensors[record.name] = QuantizedArray.from_bytes(
                    memoryview(content)[start:end], record.dtype, record.shape
                )
                self._places[record.name] = content, start
        self.types |= header.types
        return header.metadata

    def adopt(self, other: "GgufFile", names: Iterable[str], prefix: str = "") -> None:
        """Take in some tensors of a file that goes with this one, each under `prefix`."""
        for name in names:
            self.tensors[prefix + name] = other.tensors[name]
            if name in other._places:
                self._places[prefix + name] = other._places[name]

    def release(self, name: str) -> None:
        """Let the system take back the memory of a tensor that is now on a device.

        The tensor stays valid: using it again reads it from the file.
        """
        if name not in self.tensors:
            raise InvalidValueError(f"{self.path} has no tensor {name!r}")
        if name in self._places:  # An adapter's are in memory.
            release_pages(*self._places[name], self.tensors[name].nbytes)

    def __copy__(self) -> "GgufFile":
        """One that can `adopt` tensors and take further keys, while this one stays as it is."""
        file = GgufFile(self.path, dict(self.metadata))
        file.types = dict(self.types)
        file.adopt(self, self.tensors)
        return file

    def __repr__(self) -> str:
        return f"GgufFile({str(self.path)!r}, {len(self.tensors)} tensors)"
