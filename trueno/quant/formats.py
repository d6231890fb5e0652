"""Storage formats: how weights lie in memory. Their names and block sizes are GGUF's.

Whatever its format, a tensor's values are of an element type from `core/dtypes.py`.
"""

from dataclasses import dataclass
from math import prod

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from trueno.core.dtypes import DTYPES, DType
from trueno.core.errors import InvalidValueError, UnsupportedError
from trueno.quant.described import DESCRIBED


@dataclass(frozen=True)
class WeightFormat:
    name: str
    ggml_type: GGMLQuantizationType
    block_size: int
    block_bytes: int

    @property
    def is_quantized(self) -> bool:
        return self.block_size > 1

    def nbytes(self, shape: tuple[int, ...]) -> int:
        """The size of a tensor of this shape, whose rows must be whole blocks."""
        columns = shape[-1] if shape else 1
        if columns % self.block_size:
            raise InvalidValueError(
                f"{self.name} needs rows that are a multiple of {self.block_size} long, "
                f"but shape {shape} has {columns} columns"
            )
        return prod(shape) // self.block_size * self.block_bytes


def _describe(name: str) -> WeightFormat:
    ggml_type = GGMLQuantizationType[name.upper()]
    return WeightFormat(name, ggml_type, *GGML_QUANT_SIZES[ggml_type])


FORMATS = {
    name: _describe(name)
    for name in (
        *("f32", "f16", "bf16"),
        *("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "mxfp4"),
        *("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs"),
        *("iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"),
        *DESCRIBED,
    )
}

#: Each backend keeps these in an order of its own, which only products and `get_rows` can read.
_PACKED = FORMATS.keys() - {"f32"}


def is_packed(dtype: str) -> bool:
    """Whether a tensor's `dtype` names a format of packed weights, and no plain array."""
    return dtype in _PACKED


def element_type(dtype: str) -> DType:
    """The type of a tensor's values. Every packed format decodes to float32."""
    return DTYPES["f32" if is_packed(dtype) else dtype]


def weight_format(name: str) -> WeightFormat:
    """Look a format up by name, in any letter case."""
    found = FORMATS.get(str(name).strip().lower())
    if found is None:
        raise UnsupportedError(f"unknown weight format {name!r}; use one of {', '.join(FORMATS)}")
    return found
