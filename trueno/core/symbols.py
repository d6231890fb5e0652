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

    def __init__(self, free: Sequence[int], is_printed: bool = False) -> None:
        """Where a size could be `printed` into a kernel, its text is one that cannot compile."""
        self._values, self.is_printed = list(free), is_printed
        #: From then on its sizes are plain numbers, should a cache have kept one.
        self.is_closed = False
        self.free = [Size(self, number, value) for number, value in enumerate(free)]
        self._numbers: dict[Any, int] = {}
        #: Each is a value's number, its function and its operands' numbers.
        self._steps: list[tuple[int, Arithmetic, int, int]] = []
        self._conditions: set[int] = set()

    def evaluate(self, free: Sequence[Any]) -> list[int] | None:
        """All the values for other free sizes, or None if those do not meet the conditions.

        They may be the sizes of other formulas, which then take over the conditions.
        """
        values = [*free, *self._values[len(free) :]]
        # In order, so that a division comes after the condition that its divisor is not 0.
        for number, function, a, b in self._steps:
            values[number] = function(values[a], values[b])
            if number in self._conditions and values[number] != self._values[number]:
                return None
        return values

    def merged_free(self) -> list["Size"]:
        """The free sizes, with one for all that are equal now. That makes fewer formulas."""
        firsts: dict[int, Size] = {}
        for size in self.free:
            self.decide(operator.eq, firsts.setdefault(size.value, size), size)
        return [firsts[size.value] for size in self.free]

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


def _operand(x: Any) -> "Size | int":
    if isinstance(x, Size):
        return x.value if x.formulas.is_closed else x
    return int(x)


def _formulas_of(a: "Size | int", b: "Size | int") -> Formulas | None:
    return next((x.formulas for x in (a, b) if isinstance(x, Size)), None)


def formula(function: Arithmetic, a: int, b: int) -> Any:
    """function(a, b). Of sizes, it is one operation and sets no condition, whatever it does."""
    if type(a) is int and type(b) is int:
        return function(a, b)
    x: Any = _operand(a)
    y: Any = _operand(b)
    formulas = _formulas_of(x, y)
    return formulas.compute(function, x, y) if formulas else function(x, y)


def smaller(a: int, b: int) -> int:
    result: int = formula(min, a, b)
    return result


def larger(a: int, b: int) -> int:
    result: int = formula(max, a, b)
    return result


def current(x: int) -> int:
    """A size's value, with no condition. Only what cannot change a result may depend on it."""
    return x.value if isinstance(x, Size) else x


def divides(divisor: int, x: int) -> bool:
    """For a shortcut. "No" sets no condition, so the long way must be right for any sizes."""
    return not current(x) % current(divisor) and not x % divisor


def _arithmetic(function: Arithmetic, reflected: bool = False) -> Callable[["Size", Any], Any]:
    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, numbers.Integral):
            return _with_plain_value(function, self, other, reflected)
        a: Any = other if reflected else self
        b: Any = self if reflected else other
        if function in (operator.floordiv, operator.mod) and not b:
            raise ZeroDivisionError("a size is divided by 0")
        return formula(function, a, b)

    return method


def _comparison(function: Arithmetic) -> Callable[["Size", Any], Any]:
    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, numbers.Integral):
            return _with_plain_value(function, self, other, reflected=False)
        a: Any = _operand(self)
        b: Any = _operand(other)
        formulas = _formulas_of(a, b)
        return formulas.decide(function, a, b) if formulas else function(a, b)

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
    __rpow__ = _arithmetic(operator.pow, reflected=True)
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
        operator.eq(self, self.value)
        return self.value

    def bit_length(self) -> Any:
        return formula(_bit_length, self, 0)  # type: ignore[arg-type]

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
        operator.eq(self, 1)
        return hash(self.value)

    def __repr__(self) -> str:
        return format(self)

    def __format__(self, spec: str) -> str:
        text = format(self.value, spec)
        return f"?{text}?" if self.formulas.is_printed and not self.formulas.is_closed else text


def _bit_length(x: int, _: int) -> int:
    return x.bit_length()


def has_sizes(x: object) -> bool:
    """Whether it is a `Size`, or an array, a list or a tuple that has some."""
    if isinstance(x, np.ndarray):
        return x.dtype == object and any(isinstance(item, Size) for item in x.flat)
    return any(map(has_sizes, x)) if isinstance(x, list | tuple) else isinstance(x, Size)


def filler(template: T) -> Callable[[list[int]], T]:
    """A function from the values of some `Formulas` to `template` with those for its sizes.

    It looks into arrays, tuples, lists, dicts and dataclasses, and copies only what has a size.
    """
    return _filler(template) or (lambda values: template)


def _filler(x: Any) -> Callable[[list[int]], Any] | None:
    if isinstance(x, Size):
        return (lambda values: x.value) if x.formulas.is_closed else operator.itemgetter(x.number)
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
