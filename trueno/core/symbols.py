"""Sizes as symbols, so that what is worked out for one shape can serve others.

A `Size` stands in for a whole number. It has a value, so that code can branch on it as usual, and
it notes in its `Formulas` how it was computed. Each comparison is noted too, with its outcome, as a
condition. Wherever the value leaves for plain Python or NumPy, the condition is that very value.
So for any other sizes that meet all the conditions, the same code would take the same steps.
"""

import dataclasses
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
Arithmetic = Callable[[int, int], Any]


class Formulas:
    """A numbered list of values. The free sizes are first, and each other is a constant, or one
    operation on two earlier values."""

    def __init__(self, free: Sequence[int]) -> None:
        self._values = list(free)
        self.free = [Size(self, number, value) for number, value in enumerate(free)]
        self._numbers: dict[Any, int] = {}
        #: Each is a value's number, its function and its operands' numbers.
        self._steps: list[tuple[int, Arithmetic, int, int]] = []
        self._conditions: set[int] = set()

    def evaluate(self, free: Sequence[int]) -> list[int] | None:
        """All the values for other free sizes, or None if those do not meet the conditions."""
        values = [*free, *self._values[len(free) :]]
        # In order, so that a division comes after the condition that its divisor is not 0.
        for number, function, a, b in self._steps:
            values[number] = function(values[a], values[b])
            if number in self._conditions and values[number] != self._values[number]:
                return None
        return values

    def compute(self, function: Arithmetic, a: "Size | int", b: "Size | int") -> "Size":
        key = function, self._number_of(a), self._number_of(b)
        if key not in self._numbers:
            self._numbers[key] = self._append(function(*(self._values[n] for n in key[1:])))
            self._steps.append((self._numbers[key], *key))
        return Size(self, self._numbers[key], self._values[self._numbers[key]])

    def decide(self, comparison: Arithmetic, a: "Size | int", b: "Size | int") -> bool:
        outcome = self.compute(comparison, a, b)
        self._conditions.add(outcome.number)
        return bool(outcome.value)

    def _number_of(self, x: "Size | int") -> int:
        if isinstance(x, Size):
            return x.number
        if x not in self._numbers:
            self._numbers[x] = self._append(x)
        return self._numbers[x]

    def _append(self, value: int) -> int:
        self._values.append(value)
        return len(self._values) - 1


def _arithmetic(function: Arithmetic, reflected: bool = False) -> Callable[["Size", Any], Any]:
    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, numbers.Integral):
            return _with_plain_value(function, self, other, reflected)
        other = other if isinstance(other, Size) else int(other)
        a, b = (other, self) if reflected else (self, other)
        if function in (operator.floordiv, operator.mod) and not b:
            raise ZeroDivisionError("a size is divided by 0")
        return self.formulas.compute(function, a, b)

    return method


def _comparison(function: Arithmetic) -> Callable[["Size", Any], Any]:
    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, numbers.Integral):
            return _with_plain_value(function, self, other, reflected=False)
        return self.formulas.decide(
            function, self, other if isinstance(other, Size) else int(other)
        )

    return method


def _with_plain_value(function: Arithmetic, size: "Size", other: Any, reflected: bool) -> Any:
    if not isinstance(other, numbers.Real):
        return NotImplemented
    value: Any = other
    return function(value, int(size)) if reflected else function(int(size), value)


@numbers.Integral.register
class Size:
    def __init__(self, formulas: Formulas, number: int, value: int) -> None:
        self.formulas, self.number, self.value = formulas, number, value

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__ = _arithmetic(operator.sub)
    __rsub__ = _arithmetic(operator.sub, reflected=True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, reflected=True)
    __mod__ = _arithmetic(operator.mod)
    __rmod__ = _arithmetic(operator.mod, reflected=True)
    __eq__ = _comparison(operator.eq)
    __lt__ = _comparison(operator.lt)
    __le__ = _comparison(operator.le)
    __gt__ = _comparison(operator.gt)
    __ge__ = _comparison(operator.ge)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        self.formulas.decide(operator.eq, self, self.value)
        return self.value

    def __float__(self) -> float:
        return float(int(self))

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __pow__(self, other: Any) -> Any:
        return int(self) ** other

    def __hash__(self) -> int:
        # A set does not compare what hashes differently, and broadcasting looks for 1 in one.
        self.formulas.decide(operator.eq, self, 1)
        return hash(self.value)

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)


def has_sizes(x: object) -> bool:
    """Whether it is a `Size`, or an array or a list that has some."""
    if isinstance(x, np.ndarray):
        return x.dtype == object and any(isinstance(item, Size) for item in x.flat)
    return any(map(has_sizes, x)) if isinstance(x, list) else isinstance(x, Size)


def filler(template: T) -> Callable[[list[int]], T]:
    """A function from the values of some `Formulas` to `template` with those for its sizes.

    It looks into arrays, tuples, lists, dicts and dataclasses, and copies only what has a size.
    """
    return _filler(template) or (lambda values: template)


def _filler(x: Any) -> Callable[[list[int]], Any] | None:
    if isinstance(x, Size):
        return operator.itemgetter(x.number)
    if isinstance(x, np.ndarray):
        items = _filler(x.ravel().tolist()) if x.dtype == object else None
        return items and (lambda values: np.array(items(values), np.int64).reshape(x.shape))
    parts: dict[Any, Any]
    if isinstance(x, tuple | list):
        parts = dict(enumerate(x))
    elif isinstance(x, dict):
        parts = x
    elif dataclasses.is_dataclass(x) and not isinstance(x, type):
        parts = {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
    else:
        return None
    fillers = {key: found for key, part in parts.items() if (found := _filler(part))}

    def fill(values: list[int]) -> Any:
        return _rebuilt(x, parts | {key: found(values) for key, found in fillers.items()})

    return fill if fillers else None


def _rebuilt(like: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(like, dict):
        return parts
    if hasattr(like, "_make"):  # A named tuple.
        return like._make(parts.values())
    if isinstance(like, tuple | list):
        return type(like)(parts.values())
    return type(like)(**parts)
