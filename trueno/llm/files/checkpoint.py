"""Reads a model folder as transformers saves it: JSON settings and safetensors files."""

import json
import mmap
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from trueno.core.errors import InvalidValueError, MissingFileError, TruenoError, UnsupportedError
from trueno.core.files import file_errors
from trueno.llm.files.reading import blaming, map_file, name_failed_download, quoted, release_pages
from trueno.llm.files.small_floats import fp8_tensor, nvfp4_tensor
from trueno.llm.files.tensors import Floats, Tensor
from trueno.quant.array import QuantizedArray
from trueno.quant.host import Shape, as_shape

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
SETTINGS_FILES = (
    *("config.json", "generation_config.json", WEIGHTS_INDEX),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "added_tokens.json"),
    *("special_tokens_map.json", "vocab.txt", "chat_template.jinja", "chat_template.json"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    "1_Pooling/config.json",
)
"""Every file that conversion may read, apart from the weights."""
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
"""Those that say how pictures are prepared."""
DENSE_FOLDERS = ("2_Dense", "3_Dense", "4_Dense")
DENSE_FILES = tuple(
    f"{folder}/{name}" for folder in DENSE_FOLDERS for name in ("config.json", WEIGHTS)
)
"""Those of the small layers that sentence-transformers may put after a model."""

_MOST_INTEGER_BYTES = 4096
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_FLOATS = ("F32", "F16", "BF16")
_MXFP4_BLOCK_BYTES = 16
#: These are for libraries that round the activations and the cache to small floats too.
_ACTIVATION_SCALE = re.compile(r"[._](input|input_global|activation|[kv])_scale$")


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
    """The names of the files that hold the weights. Of shards, only the index needs to be present.

    As in transformers, a single file wins: an index beside it is left over from an earlier save.
    """
    if (folder / WEIGHTS).exists() or not (index := read_json(folder / WEIGHTS_INDEX)):
        return [WEIGHTS]
    with well_formed(WEIGHTS_INDEX):
        names = sorted(set(index["weight_map"].values()))
        for name in names:
            if Path(name).name != name or not name.isprintable():
                raise InvalidValueError(f"{WEIGHTS_INDEX} names {quoted(name)}, outside its folder")
    return names


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """All tensors by name. One of a type that trueno lacks is refused when it is read."""
    if not (folder / WEIGHTS).exists() and not (folder / WEIGHTS_INDEX).exists():
        raise MissingFileError(f"{folder} has no {WEIGHTS} or {WEIGHTS_INDEX}")
    return read_safetensors(folder, weight_files(folder))


def read_safetensors(folder: Path, files: list[str]) -> dict[str, Tensor]:
    entries: dict[str, _Entry] = {}
    for name in files:
        content = map_file(folder / name)
        with blaming(name), well_formed("the header"):
            entries.update(_parse_safetensors(content))
    tensors = {}
    with well_formed("the checkpoint"):
        for name in [name for name, entry in entries.items() if entry.dtype == "U8"]:
            if (stem := name.removesuffix("_blocks")) != name:
                tensors[stem] = _mxfp4(stem, entries.pop(name), entries.pop(f"{stem}_scales"))
        tensors |= _widened(entries, _fp8_block(folder))
    return tensors | {name: _floats(name, entry) for name, entry in entries.items()}


@dataclass(frozen=True)
class _Entry:
    dtype: str
    shape: Shape
    data: NDArray[np.uint8]
    release: Callable[[], None]


def _parse_safetensors(content: mmap.mmap) -> Iterator[tuple[str, _Entry]]:
    data_start = 8 + int.from_bytes(content[:8], "little")
    if data_start > min(len(content), _MAX_HEADER_BYTES):
        name_failed_download(content[:256])
        raise InvalidValueError(
            f"not a safetensors file, or cut short: its header would take {data_start:,} bytes"
        )
    for name, entry in json.loads(content[8:data_start]).items():
        if name == "__metadata__":
            continue
        start, end = (data_start + offset for offset in entry["data_offsets"])
        if not data_start <= start <= end <= len(content):
            raise InvalidValueError(
                f"the file is cut short or damaged: it has {len(content):,} bytes, "
                f"but tensor {quoted(name)} runs from {start:,} to {end:,}"
            )
        data = np.frombuffer(content, np.uint8, end - start, start)
        release = partial(release_pages, content, start, end - start)
        yield name, _Entry(str(entry["dtype"]), as_shape(entry["shape"]), data, release)


def _fp8_block(folder: Path) -> list[int]:
    """The rows and the columns that share a scale, where FP8 comes in blocks."""
    settings = read_json(folder / "config.json").get("quantization_config") or {}
    groups = (settings.get("config_groups") or {}).values()
    blocks = [group["weights"].get("block_structure") for group in groups]
    return next(filter(None, [settings.get("weight_block_size"), *blocks]), [128, 128])


def _widened(entries: dict[str, _Entry], block: list[int]) -> dict[str, Tensor]:
    """Takes the FP8 and NVFP4 matrices and their scales out of `entries`."""

    def take_floats(name: str) -> Floats:
        entry = entries.pop(name)
        flat = replace(entry, shape=(prod(entry.shape),))
        return _floats(name, flat).array.dequantize().reshape(entry.shape)

    def take_bytes(name: str) -> NDArray[np.uint8]:
        entry = entries.pop(name)
        return entry.data.reshape(entry.shape)

    tensors = {}
    for name in [name for name, entry in entries.items() if entry.dtype == "U8"]:
        stem = name.removesuffix("_packed")
        # NVIDIA's tools store the factor of a whole matrix, and compressed-tensors its inverse.
        if f"{stem}_scale_2" in entries:
            factor = take_floats(f"{stem}_scale_2").item()
        elif f"{stem}_global_scale" in entries:
            factor = float(1 / take_floats(f"{stem}_global_scale").reshape(()))
        else:
            continue
        with blaming(f"tensor {quoted(name)}"):
            tensors[stem] = nvfp4_tensor(take_bytes(name), take_bytes(f"{stem}_scale"), factor)
    for name in [name for name, entry in entries.items() if entry.dtype == "F8_E4M3"]:
        # Despite its name, the second kind multiplies too.
        for scale in {f"{name}_scale", f"{name}_scale_inv"} & entries.keys():
            with blaming(f"tensor {quoted(name)}"):
                tensors[name] = fp8_tensor(take_bytes(name), take_floats(scale), block)
    if tensors:
        for name in list(filter(_ACTIVATION_SCALE.search, entries)):
            del entries[name]
    return tensors


def _floats(name: str, entry: _Entry) -> Tensor:
    def refuse() -> NoReturn:
        raise UnsupportedError(
            f"tensor {quoted(name)} holds {quoted(entry.dtype)}, not F32, F16 or BF16"
        )

    if entry.dtype not in _FLOATS:
        is_short = entry.dtype == "I64" and entry.data.size <= _MOST_INTEGER_BYTES
        integers = entry.data.view("<i8").tolist() if is_short else None
        return Tensor(entry.shape, entry.dtype, refuse, integers)
    with blaming(f"tensor {quoted(name)}"):
        array = QuantizedArray.from_bytes(entry.data, entry.dtype, entry.shape)
    return Tensor.of(array, entry.release)


def _mxfp4(name: str, blocks: _Entry, scales: _Entry) -> Tensor:
    """Experts as gpt-oss stores them, moved into GGUF's blocks without any rounding."""
    if len(scales.shape) != 3 or blocks.shape != (*scales.shape, _MXFP4_BLOCK_BYTES):
        raise InvalidValueError(
            f"tensor {quoted(name)} has MXFP4 blocks of {blocks.shape} and scales of {scales.shape}"
        )
    experts, rows, count = scales.shape
    shape = (rows, count * 2 * _MXFP4_BLOCK_BYTES)
    all_pairs, all_exponents = blocks.data.reshape(blocks.shape), scales.data.reshape(scales.shape)

    def planes() -> Iterator[QuantizedArray]:
        for pairs, exponents in zip(all_pairs, all_exponents, strict=True):
            # A byte holds two neighbours here, but in GGUF values i and i + 16.
            codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(rows, count, 2, -1)
            data = np.dstack([exponents, codes[:, :, 0] | codes[:, :, 1] << 4])
            yield QuantizedArray.from_bytes(data, "mxfp4", shape)
            blocks.release()

    return Tensor((experts, *shape), "mxfp4", planes)
