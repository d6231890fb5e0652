"""Turns whatever a user passes as data into the contiguous arrays that the library works on."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueno.core.dtypes import DTYPES
from trueno.core.errors import InvalidTypeError, InvalidValueError, OutOfRangeError, TruenoError
from trueno.core.numbers import as_index

Shape = tuple[int, ...]


def as_shape(shape: int | Iterable[int], smallest: int = 0) -> Shape:
    try:
        sizes = tuple(map(as_index, shape if isinstance(shape, Iterable) else [shape]))
    except TypeError:
        raise InvalidTypeError(f"a shape is a tuple of whole numbers, not {shape!r}") from None
    if any(size < smallest for size in sizes):
        raise InvalidValueError(f"shape {sizes} has a negative size")
    return sizes


def as_numbers(data: object) -> NDArray[Any]:
    """View `data` as a NumPy array of real numbers: a list, an array protocol, or DLPack."""
    try:
        array = _view(data)
    except TruenoError:
        raise
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise InvalidTypeError(f"cannot read {type(data).__name__} as an array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise InvalidTypeError(
            f"expected real numbers, but {type(data).__name__} holds {array.dtype} values"
        )
    return array


def _view(data: Any) -> NDArray[Any]:
    if isinstance(data, np.ndarray) or not hasattr(data, "__dlpack__"):
        return np.asarray(data)
    if hasattr(data, "detach"):
        # PyTorch exports neither a tensor that tracks gradients nor, to NumPy, a bfloat16 one.
        data = data.detach().cpu()
        data = data.float() if data.is_floating_point() and data.element_size() < 4 else data
    if hasattr(data, "__cuda_array_interface__") and hasattr(data, "get"):
        return np.asarray(data.get())
    on_host = not hasattr(data, "__dlpack_device__") or data.__dlpack_device__()[0] == 1
    return np.from_dlpack(data) if on_host else np.from_dlpack(data, device="cpu")


def as_float32(data: object, copy: bool = False) -> NDArray[np.float32]:
    return as_dtype(data, "f32", copy)


def as_dtype(data: object, dtype: str, copy: bool = True) -> NDArray[Any]:
    """`data` in one of `DTYPES`. Integers refuse to round or wrap."""
    array, wanted = as_numbers(data), DTYPES[dtype].numpy
    if issubclass(wanted, np.integer) and array.size and array.dtype != wanted:
        if array.dtype.kind == "f" and (fractional := array[array != np.trunc(array)]).size:
            raise InvalidValueError(
                f"{dtype} holds whole numbers, but the data has {fractional[0]}"
            )
        for extreme in (array.min().item(), array.max().item()):
            if not np.iinfo(wanted).min <= extreme <= np.iinfo(wanted).max:
                raise OutOfRangeError(f"{extreme} is out of range for {dtype}")
    with np.errstate(over="ignore"):
        return np.array(array, wanted, order="C", copy=copy or None)
