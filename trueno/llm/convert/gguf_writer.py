"""Writes a model as a GGUF file, holding one tensor in memory at a time."""

from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from gguf.constants import GGML_QUANT_VERSION, GGUFValueType, LlamaFileType
from gguf.gguf_writer import GGUFValue, GGUFWriter

from trueno.core.errors import InvalidTypeError
from trueno.core.files import atomic_path
from trueno.llm.convert.leftovers import writing
from trueno.llm.files.gguf_header import WideIntegers
from trueno.quant.array import QuantizedArray
from trueno.quant.formats import FORMATS
from trueno.quant.host import Shape

# llama.cpp insists on these types. It wants the integers of an array signed, as gguf writes them.
_VALUE_TYPES: dict[type, GGUFValueType] = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
    list: GGUFValueType.ARRAY,
    bytes: GGUFValueType.ARRAY,
}


def write_model(
    path: Path,
    kind: str,
    metadata: Mapping[str, Any],
    formats: Mapping[str, str],
    shapes: Mapping[str, Shape],
    produce: Callable[[str], QuantizedArray],
) -> None:
    """Write each tensor as `produce(name)` returns it, or nothing at all.

    `kind`, a weight format or a mix, labels the file. In `metadata`, None leaves a key out, and a
    `GGUFValue` gives a value its type.
    """
    keys = {"general.type": "model", **metadata, **_labels(kind)}
    architecture = keys.pop("general.architecture")
    with (
        atomic_path(path) as partial,
        writing(partial),
        closing(GGUFWriter(partial, architecture)) as writer,
    ):
        for key, value in keys.items():
            if isinstance(value, GGUFValue):
                writer.add_key_value(key, value.value, value.type, value.sub_type)
            elif isinstance(value, WideIntegers):
                writer.add_key_value(key, value, GGUFValueType.ARRAY, GGUFValueType.UINT64)
            elif type(value) in _VALUE_TYPES:
                writer.add_key_value(key, value, _VALUE_TYPES[type(value)])
            elif value is not None:
                raise InvalidTypeError(f"metadata {key} cannot be a {type(value).__name__}")
        for name, shape in shapes.items():
            form = FORMATS[formats[name]]
            writer.add_tensor_info(
                name, shape, np.dtype(np.float32), form.nbytes(shape), form.ggml_type
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name in shapes:
            writer.write_tensor_data(produce(name).data)


def _labels(kind: str) -> dict[str, int]:
    # GGUF has no label for most pure formats; their smallest mix is the nearest.
    labels = [f"MOSTLY_{kind}{size}".upper() for size in ("", "_S", "_MOE")]
    known = LlamaFileType.__members__
    return {
        "general.file_type": next((known[x].value for x in labels if x in known), 0),
        "general.quantization_version": GGML_QUANT_VERSION,
    }
