"""ONNX's element types, as NumPy dtypes, and the wider ones that stand in for them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from trueno.core.dtypes import DTYPES, INTEGERS, WIDE_TYPES, dtype_for
from trueno.core.errors import OutOfRangeError
from trueno.core.symbols import has_sizes
from trueno.graph.op import Array, Tensor
from trueno.graph.ops.words import held_within
from trueno.graph.value import Value, graph_behind
from trueno.quant.host import Shape

Element: TypeAlias = np.dtype[Any]

INT32 = range(-(2**31), 2**31)


@dataclass(eq=False)
class Typed:
    """An ONNX value. `data` is an array on the host, a handle, or a tuple of them: a sequence.

    An array of objects has integers of which some are symbols: see `templates.py`.
    """

    data: Tensor
    element: Element
    #: Whether it follows from the model alone, whatever the inputs and their shapes.
    is_constant: bool = False

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self.data if isinstance(self.data, tuple) else (self.data,)


class Deferred(Typed):
    """A constant whose `data` is made only if an op asks for it, since that takes more memory."""

    def __init__(self, element: Element, shape: Shape, make: Callable[[], Array]) -> None:
        self.element, self.shape, self.is_constant, self._make = element, shape, True, make

    @cached_property
    def data(self) -> Tensor:
        return self._make()

    @property
    def is_made(self) -> bool:
        return "data" in vars(self)


class Stored(Deferred):
    """A tensor of the model's file whose type is narrower than any that ops compute in."""

    def __init__(self, array: Array) -> None:
        super().__init__(array.dtype, array.shape, partial(held_as, array, array.dtype))
        self.array = array


def as_stored(x: Typed) -> Array:
    """A constant in its own type."""
    return x.array if isinstance(x, Stored) else x.data.astype(x.element, copy=False)


def shape_of(x: Typed) -> Shape:
    return x.shape if isinstance(x, Deferred) else getattr(x.data, "shape", ())


def is_handle(x: object) -> bool:
    return isinstance(x, Value)


@cache  # NumPy works out a type's name each time, and every run asks.
def is_float(element: Element) -> bool:
    return "float" in element.name


@cache
def is_integer(element: Element) -> bool:
    return "int" in element.name


def is_supported(element: Element) -> bool:
    return is_float(element) or is_integer(element) or element == np.bool_


def bits_of(element: Element) -> int:
    """Of an integer type."""
    return int(element.name.partition("int")[2])


@cache
def values_of(element: Element) -> range:
    """Of an integer type."""
    count = 2 ** bits_of(element)
    return range(count) if element.name.startswith("u") else range(-count // 2, count // 2)


def is_wide(element: Element) -> bool:
    """Whether it is an integer type with values that int32 does not have."""
    return is_integer(element) and values_of(element).stop > INT32.stop


def may_not_fit(x: Tensor, element: Element) -> bool:
    """Whether `x` is a handle of integers that lacks some values of `element`."""
    return is_handle(x) and is_wide(element) and not np.can_cast(element, DTYPES[x.dtype].numpy)


def wide_types_for(elements: Iterable[object]) -> frozenset[str]:
    """The 64-bit types that would hold the element types among `elements`."""
    known = (widened(x) for x in elements if isinstance(x, np.dtype))
    return WIDE_TYPES.intersection(dtype_for(x, DTYPES) for x in known)


def widened(element: Element) -> Element:
    """What holds it on the host."""
    if element.itemsize >= 4 or element == np.bool_:
        return element
    return np.dtype(np.float32 if is_float(element) else np.int32)


def held_as(x: Tensor, element: Element) -> Tensor:
    """In the dtype that stands for `element`, on the host or the device."""
    if is_handle(x):
        return x.astype(dtype_for(widened(element), graph_behind(x).available))
    if has_sizes(x) and element in (np.int64, np.int32):
        return np.asarray(x, object)
    return np.asarray(x).astype(widened(element), copy=False)


def fitted(x: Tensor, element: Element, estimate: Tensor = None) -> Tensor:
    """Integers, as `element` would hold them."""
    if has_sizes(x) and element in (np.int64, np.int32):
        return x
    if not is_handle(x) and np.asarray(x).dtype == object:
        x = np.asarray(x).astype(np.int64)
    return held_within(x, values_of(element), element.name, estimate)


def outlier(array: Array, dtype: str) -> int | None:
    """An integer in `array` that the device's type `dtype` cannot hold."""
    if not (array.size and is_wide(array.dtype) and dtype in INTEGERS):
        return None
    values = values_of(np.dtype(DTYPES[dtype].numpy))
    return next((n for n in (int(array.min()), int(array.max())) if n not in values), None)


def check_fits(what: str, array: Array, dtype: str) -> Array:
    if (value := outlier(array, dtype)) is not None:
        raise OutOfRangeError(
            f"{what} has the value {value}, but a device computes {array.dtype} "
            f"in {8 * DTYPES[dtype].size} bits"
        )
    return array
