"""Element types: what a value of a tensor is, and what ops compute in. A new one is a row.

How weights are packed is another matter, with a table of its own in `quant/formats.py`. The
`dtype` of a tensor names a row of either, so a row here cannot take the name of a packed format:
`f16` is the format, and an element type of that width needs another name, such as `half`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from trueno.core.errors import InvalidTypeError


@dataclass(frozen=True)
class DType:
    name: str
    #: What users read back.
    numpy: type[np.generic]
    #: The kinds of NumPy dtype that become this one when nobody names a dtype.
    kinds: str
    wgsl: str
    cuda: str
    #: The dtype that stands for it in memory, if that is another.
    stored_as: str | None = None

    @property
    def stored(self) -> "DType":
        return DTYPES[self.stored_as or self.name]

    @property
    def size(self) -> int:
        """The bytes of a value on a device."""
        return np.dtype(self.stored.numpy).itemsize


#: In the order of promotion: an op on two of them computes in the later one.
DTYPES = {
    dtype.name: dtype
    for dtype in (
        # WGSL has no booleans in buffers, and cannot write less than 32 bits.
        DType("bool", np.bool_, "b", wgsl="bool", cuda="bool", stored_as="i32"),
        DType("i32", np.int32, "iu", wgsl="i32", cuda="int"),
        DType("f32", np.float32, "f", wgsl="f32", cuda="float"),
    )
}


def dtype_for(given: Any) -> str:
    """The dtype that computes on a NumPy type, or on one that is named here."""
    if isinstance(given, str) and given in DTYPES:
        return given
    try:
        kind = np.dtype(given).kind
    except TypeError:
        kind = "?"
    for dtype in DTYPES.values():
        if kind in dtype.kinds:
            return dtype.name
    raise InvalidTypeError(f"ops cannot compute in {given!r}; use one of {', '.join(DTYPES)}")


def promoted(names: Iterable[str]) -> str:
    return max(names, key=list(DTYPES).index)
