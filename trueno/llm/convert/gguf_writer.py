"""Writes a model as a GGUF file, holding one tensor in memory at a time."""

from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from gguf.constants import GGML_QUANT_VERSION, GGUFValueType, LlamaFileType
from gguf.gguf_writer import GGUFWriter

from trueno.core.errors import InvalidTypeError
from trueno.core.files import atomic_path
from trueno.llm.convert.mixes import choose_formats
from trueno.llm.models.architecture import ModelShape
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
}


def write_model(
    path: Path,
    model: ModelShape,
    kind: str,
    metadata: Mapping[str, Any],
    shapes: dict[str, Shape],
    produce: Callable[[str, str], QuantizedArray],
) -> None:
    """Write the tensors in `shapes`, each as `produce(name, dtype)` returns it, or nothing at all.

    `kind` is a weight format or a mix. `metadata` adds to the keys that describe `model`; a value
    of None leaves its key out.
    """
    formats = choose_formats(shapes, kind, model.layers)
    with atomic_path(path) as partial, closing(GGUFWriter(partial, model.architecture)) as writer:
        for key, value in {**_describe(model, kind), **metadata}.items():
            if value is None:
                continue
            if type(value) not in _VALUE_TYPES:
                raise InvalidTypeError(f"metadata {key} cannot be a {type(value).__name__}")
            writer.add_key_value(key, value, _VALUE_TYPES[type(value)])
        for name, shape in shapes.items():
            form = FORMATS[formats[name]]
            writer.add_tensor_info(
                name, shape, np.dtype(np.float32), form.nbytes(shape), form.ggml_type
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, dtype in formats.items():
            writer.write_tensor_data(produce(name, dtype).data)


def _describe(model: ModelShape, kind: str) -> dict[str, Any]:
    sizes = {
        "block_count": model.layers,
        "context_length": model.trained_context,
        "embedding_length": model.width,
        "feed_forward_length": model.ffn_width,
        "attention.head_count": model.heads,
        "attention.head_count_kv": model.kv_heads,
        "attention.key_length": model.head_dim,
        "attention.value_length": model.head_dim,
        "rope.dimension_count": model.head_dim,
        "vocab_size": model.vocab_size,
    }
    # GGUF has no label for most pure K formats; their "small" mix is the nearest.
    labels = (f"MOSTLY_{kind}", f"MOSTLY_{kind}_S", f"ALL_{kind}")
    known = LlamaFileType.__members__
    return {
        "general.file_type": next(known[x].value for x in map(str.upper, labels) if x in known),
        "general.quantization_version": GGML_QUANT_VERSION,
        **{f"{model.architecture}.{key}": size for key, size in sizes.items()},
    }
