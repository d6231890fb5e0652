"""The dtype that NumPy would give a result, and keeping a device's 32 bits true to it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trueno.core.dtypes import dtype_for
from trueno.graph.op import Tensor
from trueno.graph.ops.words import held_within

_GIVE_INDICES = {np.argmax, np.argmin, np.argsort, np.argpartition, np.searchsorted}
_GIVE_INDICES |= {np.count_nonzero, np.bincount, np.digitize, np.histogram}
_WIDEN = {np.sum, np.prod, np.cumsum, np.cumprod, np.trace, np.nansum}
_FOLLOW_THE_FIRST = {np.take, np.take_along_axis, np.pad, np.repeat, np.tile, np.roll}
_FOLLOW_THE_FIRST |= {np.full_like, np.quantile, np.percentile, np.gradient, np.round}
_GIVE_DOUBLES = {np.interp, np.bincount, np.cov, np.corrcoef}
#: Their integers can outgrow their inputs'. The same function on floats shows when they do.
GROW: set[Any] = {np.add, np.subtract, np.multiply, np.square, np.power, np.left_shift, np.negative}
GROW |= {np.invert, np.matmul, np.dot, np.vdot, np.inner, np.outer, np.tensordot, np.einsum}
GROW |= {np.cross, np.kron, np.polyval, np.vecdot, np.diff, np.convolve, np.correlate, *_WIDEN}
ON_FLOATS: dict[Any, Callable[..., Any]] = {
    np.left_shift: lambda x, count: x * np.exp2(count),
    np.invert: lambda x: -1 - x,
}


def of_ufunc(ufunc: np.ufunc, inputs: Sequence[Any]) -> list[np.dtype[Any]]:
    """Python's numbers are weak: they take the dtype of the array beside them."""
    given = [type(x) if type(x) in (int, float) else _dtype(x) for x in inputs]
    return list(ufunc.resolve_dtypes((*given, *[None] * ufunc.nout))[ufunc.nin :])


def of_function(function: Any, args: Sequence[Any], computed: str) -> np.dtype[Any]:
    """For a result that the device has `computed` as that dtype, from these arguments."""
    if computed == "bool":
        return np.dtype(bool)
    if computed == "i32" and function in _GIVE_INDICES:
        return np.dtype(np.intp)
    data = args[:1] if function in _FOLLOW_THE_FIRST else args[function is np.where :]
    kinds = "biuf" if computed == "f32" else "biu"
    dtypes = [dtype for x in data for dtype in _strong(x) if dtype.kind in kinds]
    common = np.result_type(*dtypes, False)
    if computed == "f32":
        return common if common.kind == "f" and function not in _GIVE_DOUBLES else np.dtype(float)
    if common.kind == "b" or function in _WIDEN:
        return np.dtype(np.uint64 if common.kind == "u" else np.int64)
    return common


def _strong(x: Any) -> list[np.dtype[Any]]:
    """The dtypes in an argument. Floats in a list count, where a lone Python number does not."""
    if not isinstance(x, list | tuple):
        return [x.dtype] if hasattr(x, "dtype") and not isinstance(x, type) else []
    return [d for item in x for d in ([np.dtype(float)] if type(item) is float else _strong(item))]


def _dtype(x: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = x.dtype if hasattr(x, "dtype") else np.asarray(x).dtype
    return dtype


def is_wider_than_a_device(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iu" and not np.can_cast(dtype, np.int32)


def held_to(value: Tensor, dtype: np.dtype[Any], estimate: Tensor = None) -> Tensor:
    """`value` as `dtype` would hold it. `estimate` is the same in floats, if it may not fit."""
    converted = value.astype(dtype_for(dtype))
    if dtype.kind not in "iu":
        return converted
    limits, estimate = np.iinfo(dtype), value if value.dtype == "f32" else estimate
    if is_wider_than_a_device(dtype) and estimate is None:
        return converted
    floats = estimate if estimate is None else estimate.astype("f32")
    return held_within(converted, range(limits.min, limits.max + 1), str(dtype), floats)
