"""Element types: what a value of a tensor is, and what ops compute in. A new one is a row.

How weights are packed is another matter, with a table of its own in `quant/formats.py`. The
`dtype` of a tensor names a row of either, so a row here cannot take the name of a packed format:
`f16` is the format, and an element type of that width needs another name, such as `half`.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from trueno.core.errors import InvalidTypeError


@dataclass(frozen=True)
class DType:
    name: str
    #: What users read back.
    numpy: type[np.generic]
    wgsl: str
    cuda: str
    #: The dtype that stands for it in memory, if that is another.
    stored_as: str | None = None
    #: For a type of fewer than 32 bits, which only holds values: the one that computes on them.
    computed_as: str | None = None

    @property
    def stored(self) -> "DType":
        return DTYPES[self.stored_as or self.name]

    @property
    def size(self) -> int:
        """The bytes of a value on a device."""
        return np.dtype(self.stored.numpy).itemsize


DTYPES = {
    dtype.name: dtype
    for dtype in (
        # WGSL has no booleans in buffers, and cannot write less than 32 bits.
        DType("bool", np.bool_, wgsl="bool", cuda="bool", stored_as="i32"),
        DType("i32", np.int32, wgsl="i32", cuda="int"),
        DType("i64", np.int64, wgsl="i64", cuda="int64_t"),
        DType("f32", np.float32, wgsl="f32", cuda="float"),
        DType("f64", np.float64, wgsl="f64", cuda="double"),
        # Kernels see the bits of these, several to a word.
        DType("i8", np.int8, wgsl="i32", cuda="int", computed_as="i32"),
        DType("u8", np.uint8, wgsl="i32", cuda="int", computed_as="i32"),
        DType("half", np.float16, wgsl="i32", cuda="int", computed_as="f32"),
    )
}
#: Each from the narrowest to the widest.
INTEGERS, FLOATS = ("i32", "i64"), ("f32", "f64")
#: Every device has these. A batch or a graph converts NumPy's dtypes to them.
BASIC_TYPES = frozenset({"bool", "i32", "f32"})
WIDE_TYPES = frozenset({"i64", "f64"})
SMALL_TYPES = frozenset(name for name, dtype in DTYPES.items() if dtype.computed_as)

_BY_KIND = {"b": ("bool",), "i": INTEGERS, "u": INTEGERS, "f": FLOATS}


def dtype_for(given: Any, types: Collection[str] = BASIC_TYPES) -> str:
    """What computes on a NumPy type: the narrowest of `types` that holds it, or else the widest.

    The name of an element type stands for itself, but NumPy has its own "i8", "u8" and "half".
    """
    if isinstance(given, str) and given in BASIC_TYPES | WIDE_TYPES:
        return given
    try:
        dtype = np.dtype(given)
        choices = [name for name in _BY_KIND[dtype.kind] if name in types]
    except (TypeError, KeyError):
        raise InvalidTypeError(
            f"ops cannot compute in {given!r}; use one of {', '.join(DTYPES)}"
        ) from None
    return next((name for name in choices if np.can_cast(dtype, DTYPES[name].numpy)), choices[-1])


def stored_dtype_for(dtype: np.dtype[Any], types: Collection[str]) -> str:
    """What holds an array of `dtype` in a device's memory."""
    small = (name for name in SMALL_TYPES if dtype.type is DTYPES[name].numpy)
    return next(small, None) or dtype_for(dtype, types)
