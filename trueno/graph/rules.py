"""The checks that ops' rules share."""

from collections.abc import Collection, Sequence
from itertools import zip_longest
from typing import Any

from numpy.typing import NDArray

from trueno.core.dtypes import DTYPES, FLOATS, INTEGERS
from trueno.core.errors import InvalidTypeError, InvalidValueError, OutOfRangeError
from trueno.graph.value import Spec
from trueno.quant.formats import is_packed
from trueno.quant.host import Shape

NUMBERS = (*INTEGERS, *FLOATS)
#: What an op may compute in. One that only moves values also takes the small types.
ANY = ("bool", *NUMBERS)


def require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidValueError(message)


def common_dtype(inputs: Sequence[Spec], allowed: Collection[str] = DTYPES) -> str:
    for x in inputs:
        if x.dtype not in allowed:
            advice = "it can only be weights" if is_packed(x.dtype) else "convert it with astype"
            raise InvalidTypeError(
                f"needs {' or '.join(allowed)}, but an input is {x.dtype}; {advice}"
            )
        if x.dtype != inputs[0].dtype:
            raise InvalidTypeError(
                f"cannot mix {inputs[0].dtype} and {x.dtype}; convert one with astype"
            )
    return inputs[0].dtype


def floats(*inputs: Spec) -> None:
    common_dtype(inputs, ("f32",))


def integers(name: str, x: Spec) -> None:
    if x.dtype != "i32":
        raise InvalidTypeError(f'{name} is {x.dtype}; create it with dtype="i32"')


def has_axes(name: str, x: Spec, count: int) -> None:
    require(len(x.shape) >= count, f"{name} has shape {x.shape}, not {count} or more axes")


def axis_index(axis: int, shape: Shape) -> int:
    if not -len(shape) <= axis < len(shape):
        raise OutOfRangeError(f"axis {axis} is out of range for shape {shape}")
    return axis % len(shape)


def broadcast(*shapes: Shape) -> Shape:
    sizes = [set(axis) - {1} for axis in zip_longest(*(s[::-1] for s in shapes), fillvalue=1)]
    if any(len(axis) > 1 for axis in sizes):
        raise InvalidValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(max(axis, default=1) for axis in reversed(sizes))


def out_of_range(what: str, value: int, limit: int | None) -> OutOfRangeError:
    if limit is None:
        return OutOfRangeError(f"{what} {value}")
    return OutOfRangeError(f"{what} {value} is out of range: it must be 0 to {limit - 1}")


def check_range(what: str, values: NDArray[Any], limit: int, lowest: int = 0) -> None:
    if (wrong := values[(values < lowest) | (values >= limit)]).size:
        raise out_of_range(what, int(wrong[0]), limit)
