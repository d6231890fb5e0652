"""A tensor in one of GGUF's weight formats, on the host."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf.quants import dequantize
from numpy.typing import NDArray

from trueno.core.errors import InvalidTypeError, InvalidValueError
from trueno.quant.formats import weight_format
from trueno.quant.host import Shape, as_shape


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedArray:
    """Packed weights. Build one with `trueno.quantize` or `QuantizedArray.from_bytes`.

    `data` holds GGUF's blocks as uint8, with the shape `shape[:-1] + (bytes per row,)`.
    """

    data: NDArray[np.uint8]
    dtype: str
    shape: Shape

    @classmethod
    def from_bytes(
        cls, raw: bytes | bytearray | memoryview | NDArray[Any], dtype: str, shape: Iterable[int]
    ) -> "QuantizedArray":
        """Wrap GGUF's blocks, without copying them."""
        form, sizes = weight_format(dtype), as_shape(shape)
        if isinstance(raw, bytes | bytearray | memoryview):
            raw = np.frombuffer(raw, np.uint8)
        if not isinstance(raw, np.ndarray) or raw.dtype != np.uint8:
            found = getattr(raw, "dtype", type(raw).__name__)
            raise InvalidTypeError(f"from_bytes takes bytes or a uint8 array, not {found}")
        if raw.size != form.nbytes(sizes):
            raise InvalidValueError(
                f"{form.name} of shape {sizes} takes {form.nbytes(sizes)} bytes, "
                f"but {raw.size} were given"
            )
        rows = np.ascontiguousarray(raw).reshape(*sizes[:-1], form.nbytes(sizes[-1:]))
        return cls(rows, form.name, sizes)

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def dequantize(self) -> NDArray[np.float32]:
        """The float32 values that the blocks stand for, as a new array."""
        if not self.data.size:
            return np.zeros(self.shape, np.float32)
        values = dequantize(self.data, weight_format(self.dtype).ggml_type)
        # An f32 tensor comes back as a view of `data`.
        return np.array(values, np.float32, copy=self.dtype == "f32" or None).reshape(self.shape)

    def __repr__(self) -> str:
        return f"QuantizedArray({self.dtype}, shape={self.shape}, {self.nbytes:,} bytes)"
