"""Packs float values into a weight format."""

import gguf.quants
import numpy as np

from trueno.core.errors import InvalidValueError, UnsupportedError
from trueno.quant.array import QuantizedArray
from trueno.quant.formats import WeightFormat, weight_format
from trueno.quant.host import Shape, as_float32, as_numbers
from trueno.quant.k_quants import Bytes, Floats, encode_q4_k, encode_q6_k

WRITABLE_FORMATS = ("f32", "f16", "bf16", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q4_k", "q6_k")

_K_ENCODERS = {"q4_k": encode_q4_k, "q6_k": encode_q6_k}  # gguf encodes the others.
_CHUNK_VALUES = 1 << 16  # A chunk and its temporaries stay in a core's cache.
_F16_MAX = 65504.0
_NEGLIGIBLE = 1e-20  # Far below any f16 scale; the reciprocal of less could overflow.


def writable_format(dtype: str) -> WeightFormat:
    """Look up a format that `quantize` can produce."""
    form = weight_format(dtype)
    if form.name not in WRITABLE_FORMATS:
        raise UnsupportedError(
            f"{form.name} can be read but not written; use one of {', '.join(WRITABLE_FORMATS)}"
        )
    return form


def quantize(matrix: object, dtype: str, *, importance: object = None) -> QuantizedArray:
    """Pack a copy of `matrix`, of any rank, in blocks along its last axis.

    A value too large for the format is an error, as are NaN and infinity in a quantized format.
    `importance` gives each column a positive weight, such as the mean square of the inputs that
    it will meet. The K formats then favour the columns that matter; the others ignore it.
    """
    form = writable_format(dtype)
    source = as_numbers(matrix)
    packed = np.empty(form.nbytes(source.shape), np.uint8)
    if source.size:
        blocks = source.reshape(-1, form.block_size)
        packed_blocks = packed.reshape(-1, form.block_bytes)
        weights = _column_weights(importance, source.shape[-1:]).reshape(-1, form.block_size)
        step = _CHUNK_VALUES // form.block_size
        for start in range(0, len(blocks), step):
            chunk = as_float32(blocks[start : start + step])
            packed_blocks[start : start + step] = _encode(chunk, form, weights, start)
    return QuantizedArray.from_bytes(packed, form.name, source.shape)


def _column_weights(importance: object, shape: Shape) -> Floats:
    if importance is None:
        return np.broadcast_to(np.float32(1), shape)
    weights = as_float32(importance)
    if weights.shape != shape:
        raise InvalidValueError(f"importance has shape {weights.shape}, but a row has {shape}")
    if (invalid := weights[~((weights > 0) & np.isfinite(weights))]).size:
        raise InvalidValueError(f"importance must be positive and finite, but holds {invalid[0]}")
    bounded: Floats = np.maximum(weights / weights.max(), _NEGLIGIBLE)
    return bounded


def _encode(blocks: Floats, form: WeightFormat, row_weights: Floats, first: int) -> Bytes:
    """Encode consecutive blocks of a tensor, starting with its block number `first`."""
    magnitudes = np.abs(blocks)
    peak = magnitudes.max()
    if form.is_quantized:
        if not np.isfinite(peak):
            found = blocks[~np.isfinite(blocks)][0]
            raise InvalidValueError(f"{form.name} holds finite values, but the data has {found}")
        blocks = blocks * (magnitudes > _NEGLIGIBLE)

    with np.errstate(all="ignore"):  # Overflow is reported below.
        if form.name in _K_ENCODERS:
            weights = row_weights[np.arange(first, first + len(blocks)) % len(row_weights)]
            packed = _K_ENCODERS[form.name](blocks, weights)
        else:
            packed = gguf.quants.quantize(blocks.reshape(1, -1), form.ggml_type).view(np.uint8)
        if not peak <= _F16_MAX / 2:
            decoded = QuantizedArray.from_bytes(packed, form.name, blocks.shape).dequantize()
            if (lost := magnitudes[np.isfinite(blocks) & ~np.isfinite(decoded)]).size:
                raise InvalidValueError(f"a value of size {lost.max():g} overflows {form.name}")
    return packed.reshape(-1, form.block_bytes)
