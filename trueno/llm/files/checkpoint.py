"""Reads a model folder as transformers saves it: JSON settings and safetensors files."""

import json
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueno.core.errors import InvalidValueError, MissingFileError, TruenoError, UnsupportedError
from trueno.core.files import file_errors
from trueno.llm.files.reading import blaming, map_file, name_failed_download, quoted, release_pages
from trueno.quant.array import QuantizedArray

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
SETTINGS_FILES = (
    *("config.json", "generation_config.json", WEIGHTS_INDEX),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "added_tokens.json"),
    "chat_template.jinja",
)
"""Every file that conversion may read, apart from the weights."""

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_CHUNK_VALUES = 1 << 22


@dataclass(frozen=True)
class StoredTensor:
    array: QuantizedArray
    content: mmap.mmap
    start: int

    def chunks(self) -> Iterator[NDArray[np.float32]]:
        """Whole rows as float32 matrices, a few megabytes at a time."""
        columns = self.array.shape[-1]
        rows = self.array.data.reshape(-1, self.array.data.shape[-1])
        step = max(_CHUNK_VALUES // columns, 1)
        for first in range(0, len(rows), step):
            raw = rows[first : first + step]
            yield QuantizedArray.from_bytes(raw, self.array.dtype, (len(raw), columns)).dequantize()
            release_pages(self.content, self.start + first * rows.shape[1], raw.nbytes)


@contextmanager
def well_formed(what: str) -> Iterator[None]:
    """For code that walks parsed data, where any field may be absent or of another type."""
    try:
        yield
    except TruenoError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)[:200]
        raise InvalidValueError(f"{what} is malformed: {cause}") from None


def read_bytes(path: Path) -> bytes:
    with file_errors("read", path):
        content = path.read_bytes()
    with blaming(path.name):
        name_failed_download(content[:256])
    return content


def read_json(path: Path, required: bool = False) -> dict[str, Any]:
    """A JSON object. An optional file that is absent reads as an empty one."""
    if not required and not path.exists():
        return {}
    with well_formed(path.name):
        return dict(json.loads(read_bytes(path)).items())


def weight_files(folder: Path) -> list[str]:
    """The names of the files that hold the weights. Only the index needs to be present."""
    if not (index := read_json(folder / WEIGHTS_INDEX)):
        return [WEIGHTS]
    with well_formed(WEIGHTS_INDEX):
        names = sorted(set(index["weight_map"].values()))
        for name in names:
            if Path(name).name != name or not name.isprintable():
                raise InvalidValueError(f"{WEIGHTS_INDEX} names {quoted(name)}, outside its folder")
    return names


def read_tensors(folder: Path) -> dict[str, StoredTensor]:
    if not (folder / WEIGHTS).exists() and not (folder / WEIGHTS_INDEX).exists():
        raise MissingFileError(f"{folder} has no {WEIGHTS} or {WEIGHTS_INDEX}")
    tensors: dict[str, StoredTensor] = {}
    for name in weight_files(folder):
        content = map_file(folder / name)
        with blaming(name), well_formed("the header"):
            tensors.update(_parse_safetensors(content))
    return tensors


def _parse_safetensors(content: mmap.mmap) -> Iterator[tuple[str, StoredTensor]]:
    data_start = 8 + int.from_bytes(content[:8], "little")
    if data_start > min(len(content), _MAX_HEADER_BYTES):
        name_failed_download(content[:256])
        raise InvalidValueError(
            f"not a safetensors file, or cut short: its header would take {data_start:,} bytes"
        )
    for name, entry in json.loads(content[8:data_start]).items():
        if name == "__metadata__":
            continue
        if entry["dtype"] not in ("F32", "F16", "BF16"):
            raise UnsupportedError(
                f"tensor {quoted(name)} holds {quoted(entry['dtype'])}, not F32, F16 or BF16"
            )
        start, end = (data_start + offset for offset in entry["data_offsets"])
        if not data_start <= start <= end <= len(content):
            raise InvalidValueError(
                f"the file is cut short or damaged: it has {len(content):,} bytes, "
                f"but tensor {quoted(name)} runs from {start:,} to {end:,}"
            )
        raw = memoryview(content)[start:end]
        array = QuantizedArray.from_bytes(raw, entry["dtype"], entry["shape"])
        yield name, StoredTensor(array, content, start)
