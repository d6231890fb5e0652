"""The table of weight formats. Their names and block sizes are GGUF's."""

from dataclasses import dataclass
from math import prod

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from trueno.core.errors import InvalidValueError, UnsupportedError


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
    )
}


def weight_format(name: str) -> WeightFormat:
    """Look a format up by name, in any letter case."""
    found = FORMATS.get(str(name).strip().lower())
    if found is None:
        raise UnsupportedError(f"unknown weight format {name!r}; use one of {', '.join(FORMATS)}")
    return found
