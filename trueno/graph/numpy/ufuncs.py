"""Ufuncs, with NumPy's own choice of the type that each computes in, and their relatives."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from trueno.core.dtypes import DTYPES, FLOATS, dtype_for
from trueno.core.errors import InvalidTypeError, UnsupportedError
from trueno.graph.numpy import products, reductions
from trueno.graph.numpy.table import (
    alike,
    as_floats,
    dtype_in,
    first_handle,
    implements,
    promotion_type,
    tensor,
    types_of,
)
from trueno.graph.op import Tensor
from trueno.graph.ops.elementwise import UFUNCS, Where
from trueno.graph.ops.functions import pow_
from trueno.graph.rules import common_dtype
from trueno.graph.value import Resident, Value

_MOST_MULTIPLICATIONS = 8


def _power(base: Tensor, exponent: Tensor, given: object) -> Tensor:
    """A small whole exponent multiplies, which is exact where `exp2` and `log2` are not."""
    if isinstance(given, numbers.Real) and given == 0.5:
        return np.sqrt(base)
    if not isinstance(given, numbers.Real) or given not in range(1, _MOST_MULTIPLICATIONS + 1):
        return pow_(base, exponent)
    return reduce(np.multiply, [base] * int(float(given)))


def _log10(x: Tensor) -> Tensor:
    """Of a power of ten it is whole, and not just below."""
    estimate = np.log2(x) * math.log10(2)
    whole = np.rint(estimate)
    return np.where(np.equal(10.0**whole, x), whole, estimate)


def _cbrt(x: Tensor) -> Tensor:
    """Of a cube it is whole, and not just below."""
    estimate = np.copysign(np.exp2(np.log2(abs(x)) / 3), x)
    whole = np.rint(estimate)
    return np.where(np.equal(whole**3, x), whole, estimate)


def _logical(ufunc: np.ufunc) -> Callable[..., Tensor]:
    return lambda *inputs: ufunc(*(tensor(x, x, "bool") for x in inputs))


#: Ufuncs that need no op of their own. They get handles of the dtype that NumPy computes in.
DERIVED: dict[np.ufunc, Callable[..., Tensor]] = {
    np.positive: lambda x: x,
    np.conjugate: lambda x: x,
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: 1 / x if x.dtype in FLOATS else x * np.equal(abs(x), 1),
    np.fabs: np.absolute,
    np.log10: _log10,
    np.cbrt: _cbrt,
    np.float_power: pow_,
    np.deg2rad: lambda x: x * (math.pi / 180),
    np.radians: lambda x: x * (math.pi / 180),
    np.rad2deg: lambda x: x * (180 / math.pi),
    np.degrees: lambda x: x * (180 / math.pi),
    np.fmax: lambda a, b: np.where(np.not_equal(b, b) | (a >= b), a, b),
    np.fmin: lambda a, b: np.where(np.not_equal(b, b) | (a <= b), a, b),
    np.heaviside: lambda x, zero: np.where(np.equal(x, 0), zero, np.maximum(np.sign(x), 0)),
    np.divmod: lambda a, b: (a // b, a % b),
    np.logaddexp2: lambda a, b: np.logaddexp(a * math.log(2), b * math.log(2)) / math.log(2),
    np.vecdot: lambda a, b: (a * b).sum(-1),
    np.logical_and: _logical(np.bitwise_and),
    np.logical_or: _logical(np.bitwise_or),
    np.logical_xor: _logical(np.bitwise_xor),
    np.logical_not: _logical(np.invert),
}
_KEEP_INTEGERS = (np.floor, np.ceil, np.trunc)


def call(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Tensor:
    name = f"np.{ufunc.__name__}"
    if "out" in options:
        raise UnsupportedError(f"{name}: a tensor in a graph never changes, so it cannot be `out`")
    if method in ("reduce", "accumulate"):
        return reductions.by_ufunc(ufunc, method, *inputs, **options)
    if method == "outer":
        a, b = alike(inputs)
        method, inputs = "__call__", (a.reshape(a.shape + (1,) * b.ndim), b)
    if method != "__call__" or options.keys() - {"dtype"}:
        raise UnsupportedError(f"{name}.{method} with {list(options)} cannot run on a device")
    if options.get("dtype") is not None:
        like = first_handle(inputs)
        inputs = [tensor(x, like, dtype_in(like, options["dtype"])) for x in inputs]
    if ufunc is np.matmul:
        return products.matmul(*inputs)
    if ufunc not in UFUNCS and ufunc not in DERIVED and ufunc is not np.power:
        raise UnsupportedError(f"{name} has no op, so it cannot run on a device")
    return _apply(ufunc, inputs)


def _apply(ufunc: np.ufunc, inputs: Sequence[Any]) -> Tensor:
    like, types = first_handle(inputs), types_of(*inputs)
    for x in inputs:
        if isinstance(x, Value | Resident):
            common_dtype([tensor(x, like)], DTYPES)  # It refuses packed weights.
    given = [promotion_type(x, types) for x in inputs]
    try:
        loop = ufunc.resolve_dtypes((*given, *[None] * ufunc.nout))
    except TypeError as error:
        raise InvalidTypeError(f"np.{ufunc.__name__}: {error}") from None
    dtype, result = dtype_for(loop[0], types), dtype_for(loop[-1], types)
    if ufunc in _KEEP_INTEGERS and dtype not in FLOATS:
        return like
    if ufunc in UFUNCS and dtype not in UFUNCS[ufunc].takes:
        # Booleans that an op does not take count as 0 and 1.
        dtype = "i32" if "i32" in UFUNCS[ufunc].takes else "f32"
    operands = [tensor(x, like, dtype) for x in inputs]
    if ufunc is np.power:
        return _power(operands[0], operands[1], inputs[1])
    value = (UFUNCS.get(ufunc) or DERIVED[ufunc])(*operands)
    return value if ufunc.nout > 1 else tensor(value, like, result)


@implements(np.where)
def where(condition: object, x: object, y: object, /) -> Tensor:
    like = first_handle((condition, x, y))
    if isinstance(condition, bool):
        raise InvalidTypeError(
            "np.where: the condition is a bool, as == gives on handles; np.equal compares values"
        )
    return Where()(tensor(condition, like, "bool"), *alike((x, y), like))


@implements(np.astype)
def astype(x: Tensor, dtype: object, /, *, copy: bool = True) -> Tensor:
    """A string is NumPy's name for a type, if it has one of that name."""
    return tensor(x, x, dtype_in(x, dtype))


@implements(np.clip)
def clip(
    a: Tensor, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Tensor:
    low = min if a_min is None else a_min
    high = max if a_max is None else a_max
    raised = a if low is None else np.maximum(a, low)
    return raised if high is None else np.minimum(raised, high)


@implements(np.round, np.around)
def round_(a: Tensor, decimals: int = 0) -> Tensor:
    if a.dtype in FLOATS:
        step = 10.0 ** abs(decimals)
        return np.rint(a * step) / step if decimals > 0 else np.rint(a / step) * step
    if decimals >= 0:
        return a
    # In integers, since a float may not hold them. A tie goes to the even multiple.
    unit = 10**-decimals
    if unit > np.iinfo(DTYPES[a.dtype].numpy).max:  # type: ignore[type-var]
        return tensor(round_(as_floats(a), decimals), a, a.dtype)
    count, rest = np.divmod(a, unit)
    return (count + (rest + count % 2 > unit // 2)) * unit


@implements(np.nan_to_num)
def nan_to_num(
    x: Tensor, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    if x.dtype not in FLOATS:
        return x
    most = float(np.finfo(DTYPES[x.dtype].numpy).max)  # type: ignore[type-var]
    value = np.where(np.equal(x, np.inf), most if posinf is None else posinf, x)
    value = np.where(np.equal(x, -np.inf), -most if neginf is None else neginf, value)
    return np.where(np.isnan(x), nan, value)


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Tensor:
    a, b = map(as_floats, alike((a, b)))
    is_near = np.abs(a - b) <= atol + rtol * np.abs(b)
    return np.equal(a, b) | (is_near & np.isfinite(b))


@implements(np.select)
def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Tensor:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = np.where(condition, choice, default)
    return default
