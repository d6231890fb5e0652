"""A tensor on the host, in the type that it will have on a device."""

from typing import Any

from numpy.typing import NDArray

from trueno.core.dtypes import DTYPES, stored_dtype_for
from trueno.core.errors import InvalidValueError
from trueno.quant.array import QuantizedArray
from trueno.quant.formats import is_packed
from trueno.quant.host import as_dtype, as_float32
from trueno.quant.quantize import quantize

HostTensor = NDArray[Any] | QuantizedArray

#: What users may name: an element type, or a packed format that needs no blocks.
_DTYPES = (*DTYPES, "f16", "bf16")


def checked_dtype(dtype: str | None) -> str:
    if dtype is None:
        return "f32"
    name = dtype.strip().lower() if isinstance(dtype, str) else dtype
    if name not in _DTYPES:
        raise InvalidValueError(
            f"unknown dtype {dtype!r}; use one of {', '.join(_DTYPES)}, "
            "or pass an array from trueno.quantize"
        )
    return name


def host_tensor(data: object, dtype: str | None = None, copy: bool = True) -> HostTensor:
    """`data` as `dtype`. Without one it becomes f32, unless it is packed already."""
    if isinstance(data, QuantizedArray):
        if dtype is not None and dtype != data.dtype:
            raise InvalidValueError(f"the array is packed as {data.dtype}, but dtype is {dtype!r}")
        if data.dtype == "f32":
            return as_float32(data.data.view("<f4").reshape(data.shape), copy)
        return QuantizedArray(data.data.copy(), data.dtype, data.shape) if copy else data
    dtype = checked_dtype(dtype)
    return quantize(data, dtype) if is_packed(dtype) else as_dtype(data, dtype, copy)


def dtype_of(tensor: HostTensor) -> str:
    if isinstance(tensor, QuantizedArray):
        return tensor.dtype
    return stored_dtype_for(tensor.dtype, DTYPES)


def unpacked(tensor: HostTensor) -> NDArray[Any]:
    return tensor.dequantize() if isinstance(tensor, QuantizedArray) else tensor
