"""Converts a safetensors model to GGUF, so that the rest of trueno has one loader."""

import os
import re
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from gguf.constants import GGUFValueType
from gguf.gguf_writer import GGUFValue

from trueno.core.errors import FileAccessError, InvalidValueError, UnsupportedError
from trueno.core.files import file_errors
from trueno.core.progress import progress as show_progress
from trueno.llm.convert.decoders import decoder_recipe
from trueno.llm.convert.encoders import encoder_recipe, is_encoder
from trueno.llm.convert.gguf_writer import write_model
from trueno.llm.convert.mixes import KEPT, choose_formats, file_type, tower_type
from trueno.llm.convert.projectors import projector_recipe, tower_of
from trueno.llm.convert.recipe import Recipe
from trueno.llm.files.checkpoint import read_json, read_tensors
from trueno.llm.files.companions import projector_name
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.files.hub import Repository, Source, hub_name, local_path
from trueno.llm.files.reading import blaming
from trueno.llm.files.tensors import Floats, Tensor
from trueno.quant.array import QuantizedArray
from trueno.quant.formats import FORMATS
from trueno.quant.quantize import quantize as pack

CONVERTER_VERSION = 3
"""Raise this when the output changes, with the `converted_since` of each architecture affected."""

_NORM_BEFORE = {
    **dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_qkv", "attn_gate"), "attn_norm"),
    **dict.fromkeys(("ffn_gate", "ffn_up"), "ffn_norm"),
}


def convert(
    source: Source, out: str | os.PathLike[str], quantize: str | None = None, progress: bool = False
) -> Path:
    """Write a safetensors model, or an unquantized GGUF one, to the GGUF file `out`.

    `quantize` is a format that `trueno.quantize` writes, or "q4_k_m"; the default is "f16".
    A checkpoint's tower goes into a second file, whose name is "mmproj-" and that of `out`.
    Each appears whole or not at all. `progress` reports on stderr.
    """
    kind, target = file_type(quantize), Path(os.path.expanduser(out))
    if os.path.isdir(target):
        raise FileAccessError(f"cannot write {target}: it is a folder")
    if (path := local_path(source)) is None:
        name, _, tag = hub_name(source).partition(":")
        repository, source = Repository.find(name), name
        path = (
            repository.fetch_gguf(tag, progress) if tag else fetch_checkpoint(repository, progress)
        )
    if path.is_dir():
        convert_folder(path, target, kind, model_name(source), progress)
        convert_tower(path, projector_name(target), kind, model_name(source), progress)
    elif target.exists() and target.samefile(path):
        raise InvalidValueError(f"{target} is the source; write to another file")
    else:
        _quantize_gguf(GgufFile.open(path), target, kind, progress)
    return target


def fetch_checkpoint(repository: Repository, progress: bool) -> Path:
    """A model that would be refused is refused before its weights are downloaded."""
    folder = repository.fetch_settings()
    with blaming(repository.name):
        read_recipe(folder)
    repository.fetch_weights(folder, progress)
    return folder


def model_name(source: Source) -> str:
    """The last part of a path or of a hub name, whose revision may have slashes of its own."""
    path = re.sub(r"@refs/([^/]+)/", r"@refs-\1-", os.fspath(source))
    return os.path.basename(os.path.abspath(path))


def read_recipe(folder: Path) -> Recipe:
    values = read_json(folder / "config.json", required=True)
    return (encoder_recipe if is_encoder(values) else decoder_recipe)(folder, values)


def convert_folder(folder: Path, out: Path, kind: str, name: str, progress: bool) -> None:
    with blaming(folder):
        recipe = read_recipe(folder)
        tensors = recipe.arrange(read_tensors(folder))
        _write(out, kind, {"general.name": name, **recipe.metadata}, tensors, progress)


def convert_tower(folder: Path, out: Path, kind: str, name: str, progress: bool) -> None:
    """`out` exists afterwards only if the checkpoint has a tower that trueno can run."""
    with file_errors("remove", out):
        out.unlink(missing_ok=True)
    if not (tower := tower_of(folder)):
        return
    try:
        recipe = projector_recipe(folder, tower)
        tensors = recipe.arrange(read_tensors(folder))
        _write(out, tower_type(kind), {"general.name": name, **recipe.metadata}, tensors, progress)
    except InvalidValueError as error:
        warnings.warn(f"{name} will take no pictures, because of its tower: {error}", stacklevel=2)


def _quantize_gguf(file: GgufFile, out: Path, kind: str, progress: bool) -> None:
    for name, array in file.tensors.items():
        if FORMATS[array.dtype].is_quantized and array.dtype != KEPT:
            raise UnsupportedError(
                f"{file.path} is already quantized ({name} is {array.dtype}), and rounding twice "
                "loses too much; start from an F32, F16 or BF16 file"
            )
    metadata: dict[str, Any] = {"general.type": None}
    for key, value in file.metadata.items():
        items = GGUFValueType(file.types[key])
        if key == "general.architecture":
            metadata[key] = value
        elif value not in ([], "") and not key.startswith(("split.", "general.alignment")):
            types = (GGUFValueType.ARRAY, items) if isinstance(value, list) else (items,)
            metadata[key] = GGUFValue(value, *types)
    tensors = {n: Tensor.of(array, partial(file.release, n)) for n, array in file.tensors.items()}
    with blaming(file.path):
        if "general.architecture" not in metadata:
            raise InvalidValueError("general.architecture is missing")
        _write(out, kind, metadata, tensors, progress)


def _write(
    out: Path, kind: str, metadata: Mapping[str, Any], tensors: dict[str, Tensor], progress: bool
) -> None:
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    formats = choose_formats(shapes, kind, {name: tensor.dtype for name, tensor in tensors.items()})
    total = sum(map(prod, shapes.values()))
    with show_progress(f"Converting to {kind}", total, "weights", progress) as advance:

        def produce(name: str) -> QuantizedArray:
            with blaming(f"tensor {name}"):
                return _repack(tensors[name], formats[name], _importance(name, tensors), advance)

        write_model(out, kind, metadata, formats, shapes, produce)


def _importance(name: str, tensors: dict[str, Tensor]) -> Floats | None:
    """How large the input of each column is likely to be, judged by the norm just before it."""
    *block, projection = name.removesuffix(".weight").split(".")
    is_output = name == ("output.weight" if "output.weight" in tensors else "token_embd.weight")
    norm = "output_norm" if is_output else _NORM_BEFORE.get(projection)
    gain = tensors.get(".".join([*block, f"{norm}.weight"]))
    if gain is None or gain.shape != tensors[name].shape[-1:]:
        return None
    energy = np.square(gain.array.dequantize())
    if not 0 < (typical := energy.mean()) < np.inf:
        return None
    # A small gain may only be taming a channel that is huge, so no column is given up.
    importance: Floats = energy / typical + 0.1
    return importance


def _repack(
    tensor: Tensor, dtype: str, importance: Floats | None, advance: Callable[[int], object]
) -> QuantizedArray:
    packed, filled = np.empty(FORMATS[dtype].nbytes(tensor.shape), np.uint8), 0
    for piece in tensor.pieces():
        if dtype != KEPT:
            values = piece.dequantize()
            if not np.isfinite(values).all():
                raise InvalidValueError(f"it holds {values[~np.isfinite(values)][0]}")
            piece = pack(values, dtype, importance=importance)
        packed[filled : filled + piece.nbytes] = piece.data.ravel()
        filled += piece.nbytes
        advance(prod(piece.shape))
    return QuantizedArray.from_bytes(packed, dtype, tensor.shape)
