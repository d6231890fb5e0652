"""The dtype that NumPy would give a result, and keeping a device's types true to it.

A device holds each of NumPy's dtypes in the nearest type that it has. A narrower dtype is wrapped
or rounded after each step. For an integer dtype that is wider than the device's, the same step in
floats shows whether the result fits, and the run fails if it does not.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from trueno.core.dtypes import DTYPES, FLOATS
from trueno.graph.numpy import table
from trueno.graph.op import Tensor
from trueno.graph.ops.words import RoundFloat, held_within

DType: TypeAlias = np.dtype[Any]

_GIVE_INDICES = {np.argmax, np.argmin, np.argsort, np.argpartition, np.searchsorted}
_GIVE_INDICES |= {np.count_nonzero, np.bincount, np.digitize}
_WIDEN = {np.sum, np.prod, np.cumsum, np.cumprod, np.trace, np.nansum}
#: The parameters of NumPy's functions that have no say in the dtype of the result.
_SETTINGS = {"axis", "axis1", "axis2", "axes", "source", "destination", "shape", "window_shape"}
_SETTINGS |= {"indices", "indices_or_sections", "reps", "repeats", "shift", "offset", "k", "kth"}
_SETTINGS |= {"n", "num", "q", "ord", "ddof", "decimals", "spacing", "pad_width", "initial"}
_SETTINGS |= {"constant_values", "fill_value", "condition", "condlist", "where"}
_GIVE_DOUBLES = {np.interp, np.bincount, np.cov, np.corrcoef}

#: Their integers can outgrow their inputs'.
_GROW: set[Any] = {np.add, np.subtract, np.multiply, np.square, np.power, np.left_shift}
_GROW |= {np.negative, np.absolute, np.invert, np.floor_divide, np.round, np.around, np.ptp}
_GROW |= {np.matmul, np.dot, np.vdot, np.inner, np.outer, np.tensordot, np.einsum, np.vecdot}
_GROW |= {np.cross, np.kron, np.polyval, np.diff, np.convolve, np.correlate, np.histogram, *_WIDEN}
#: Stand-ins for those among them that take no floats.
ON_FLOATS: dict[Any, Callable[..., Any]] = {
    np.left_shift: lambda x, count: x * np.exp2(count),
    np.invert: lambda x: -1 - x,
}


def of_ufunc(ufunc: np.ufunc, inputs: Sequence[Any]) -> list[DType]:
    """What it converts each input to, and then the dtype of each result."""
    return list(ufunc.resolve_dtypes((*map(_of_operand, inputs), *[None] * ufunc.nout)))


def _of_operand(x: Any) -> DType | type:
    """Python's numbers are weak: they take the dtype of the array beside them."""
    if x.__class__ in (int, float):
        return cast(type, x.__class__)
    return np.dtype(x.dtype if hasattr(x, "dtype") else np.asarray(x).dtype)


def of_function(function: Any, arguments: Mapping[str, Any], computed: str) -> DType:
    """For a result that the device has `computed` as that dtype, from these arguments."""
    if computed == "bool":
        return np.dtype(bool)
    is_float = computed in FLOATS
    if function in _GIVE_INDICES and not is_float:
        return np.dtype(np.intp)
    data = [x for name, x in arguments.items() if name not in _SETTINGS]
    kinds = "biuf" if is_float else "biu"
    dtypes = [dtype for x in data for dtype in _strong(x) if dtype.kind in kinds]
    common = np.result_type(bool, *dtypes)
    if is_float:
        return common if common.kind == "f" and function not in _GIVE_DOUBLES else np.dtype(float)
    if common.kind == "b" or function in _WIDEN:
        return np.dtype(np.uint64 if common.kind == "u" else np.int64)
    return common


def _strong(x: Any) -> list[DType]:
    """The dtypes in an argument. Floats in a list count, where a lone Python number does not."""
    if not isinstance(x, list | tuple):
        return [x.dtype] if hasattr(x, "dtype") and not isinstance(x, type) else []
    found = [np.dtype(float) for item in x if type(item) is float]
    return found + [dtype for item in x for dtype in _strong(item)]


def is_narrowed(dtype: DType, holder: str) -> bool:
    """Whether `dtype` has values that the device's type `holder` lacks."""
    return not np.can_cast(dtype, DTYPES[holder].numpy)


def may_not_fit(function: Any, result: Tensor, dtype: DType) -> bool:
    is_integer = dtype.kind in "iu"
    return is_integer and function in _GROW and is_narrowed(dtype, table.dtype_in(result, dtype))


def held_to(value: Tensor, dtype: DType, estimate: Tensor = None) -> Tensor:
    """`value` as `dtype` would hold it. `estimate` is the same in floats, if it may not fit."""
    if dtype == np.float16:
        return RoundFloat()(table.as_floats(value)).astype(dtype)
    converted = value.astype(dtype)
    if dtype.kind not in "iu":
        return converted
    if value.dtype in FLOATS:
        estimate = value
    if estimate is None and is_narrowed(dtype, converted.dtype):
        return converted
    limits = np.iinfo(dtype)
    return held_within(converted, range(limits.min, limits.max + 1), str(dtype), estimate)
