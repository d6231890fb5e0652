"""Stand-ins for the numbers among a function's arguments, so that a new value needs no new trace.

What the function does with them is noted on a `Tape`, which each call replays on the host, in
Python's own arithmetic. Where a number meets an array, it becomes an input of the graph. Where
Python needs its value, as a size or in a branch, the trace holds only for calls that agree there.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trueno.graph.numpy.methods import ArrayMethods
from trueno.graph.op import Tensor
from trueno.tracing import trees

_TYPES = {int, float, np.int32, np.int64, np.float32, np.float64}


def is_number(x: object) -> bool:
    return type(x) in _TYPES


@dataclass(frozen=True)
class _Step:
    function: Callable[..., Any]
    #: Constants, and the `Number`s of earlier steps.
    operands: Sequence[Any]


class Tape:
    """The numbers of a call: first its arguments, and then the result of each step."""

    def __init__(self, arguments: Sequence[Any], new_input: Callable[[str, Any], Tensor]) -> None:
        """`new_input` makes a scalar input of the graph, from its name and its NumPy dtype."""
        #: Those of the call that is traced.
        self.examples = list(arguments)
        self.arguments = [Number(self, place) for place in range(len(arguments))]
        self._steps: list[_Step] = []
        #: By place, the text of the value that a call must find there.
        self._required: dict[int, str] = {}
        self._handles: dict[tuple[int, Any], Tensor] = {}
        #: The place of the number that each input of the graph takes.
        self.inputs: dict[str, int] = {}
        self._new_input: Callable[[str, Any], Tensor] | None = new_input

    def close(self) -> None:
        """After the trace. A stand-in that the function has kept now acts as its plain value."""
        self._new_input = None

    def constant_arguments(self) -> list[Any]:
        return [plain(number) for number in self.arguments]

    def require(self, place: int) -> None:
        if self._new_input:
            self._required[place] = repr(self.examples[place])

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        """A `Number` if the result is a number. Any other result is required of every call."""
        operands = tuple(x if self._owns(x) else plain(x) for x in operands)
        result = _run(_Step(function, operands), self.examples)
        if not self._new_input:
            return result
        self._steps.append(_Step(function, operands))
        self.examples.append(result)
        number = Number(self, len(self.examples) - 1)
        return number if is_number(result) else plain(number)

    def handle(self, number: "Number", dtype: np.dtype[Any]) -> Tensor | None:
        """The input that holds `number` as `dtype`. None if it has to be a constant."""
        if not self._new_input:
            return None
        if (number.place, dtype) not in self._handles:
            if dtype.kind != "f" and not self.apply(_fits_32_bits, number):
                return None
            name = f"number {len(self.inputs)}"
            self.inputs[name] = self.apply(float if dtype.kind == "f" else int, number).place
            self._handles[number.place, dtype] = self._new_input(name, dtype)
        return self._handles[number.place, dtype]

    def replay(self, arguments: Sequence[Any]) -> list[Any] | None:
        """All the numbers of a call, or None if the function would take another course."""
        values = list(arguments)
        if not all(self._agrees(place, value) for place, value in enumerate(values)):
            return None
        for step in self._steps:
            try:
                values.append(_run(step, values))
            except (ArithmeticError, ValueError):
                return None
            if not self._agrees(len(values) - 1, values[-1]):
                return None
        return values

    def _agrees(self, place: int, value: Any) -> bool:
        if place in self._required:
            # By their text, since 1 == 1.0 and 0.0 == -0.0, but they compute differently.
            return repr(value) == self._required[place]
        return type(value) is type(self.examples[place])

    def _owns(self, x: object) -> bool:
        return isinstance(x, Number) and x.tape is self


def _run(step: _Step, values: Sequence[Any]) -> Any:
    return step.function(*(values[x.place] if isinstance(x, Number) else x for x in step.operands))


def _fits_32_bits(value: int) -> bool:
    return bool(-(2**31) <= value < 2**31)


def plain(x: Any) -> Any:
    """The value of a `Number`, which the trace then depends on. Anything else as it is."""
    if not isinstance(x, Number):
        return x
    x.tape.require(x.place)
    return x.tape.examples[x.place]


def _combined(function: Callable[..., Any], *operands: Any) -> Any:
    if any(isinstance(x, ArrayMethods) for x in operands):
        return NotImplemented
    if all(isinstance(x, int | float | np.number) for x in operands):
        tape = next(x.tape for x in operands if isinstance(x, Number))
        return tape.apply(function, *operands)
    return function(*map(plain, operands))


def _noted(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: _combined(function, *operands)


def _binary(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _noted(function), lambda self, other: _combined(function, other, self)


def _of_its_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *more: function(plain(self), *more)


class Number:
    """Acts as the number at `place` of a tape."""

    def __init__(self, tape: Tape, place: int) -> None:
        self.tape, self.place = tape, place

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return type(self.tape.examples[self.place])

    __add__, __radd__ = _binary(operator.add)
    __sub__, __rsub__ = _binary(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv)
    __mod__, __rmod__ = _binary(operator.mod)
    __divmod__, __rdivmod__ = _binary(divmod)
    __pow__, __rpow__ = _binary(pow)
    __and__, __rand__ = _binary(operator.and_)
    __or__, __ror__ = _binary(operator.or_)
    __xor__, __rxor__ = _binary(operator.xor)
    __lshift__, __rlshift__ = _binary(operator.lshift)
    __rshift__, __rrshift__ = _binary(operator.rshift)
    __lt__, __le__ = _noted(operator.lt), _noted(operator.le)
    __gt__, __ge__ = _noted(operator.gt), _noted(operator.ge)
    __eq__, __ne__ = _noted(operator.eq), _noted(operator.ne)
    __neg__, __pos__ = _noted(operator.neg), _noted(operator.pos)
    __abs__, __invert__ = _noted(abs), _noted(operator.invert)
    __bool__, __round__ = _noted(bool), _noted(round)
    __floor__, __ceil__, __trunc__ = _noted(math.floor), _noted(math.ceil), _noted(math.trunc)

    # Python insists on a real number, or a real string, from each of these.
    __int__, __float__ = _of_its_value(int), _of_its_value(float)
    __index__, __hash__ = _of_its_value(operator.index), _of_its_value(hash)
    __repr__, __str__, __format__ = _of_its_value(repr), _of_its_value(str), _of_its_value(format)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(plain(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(x, ArrayMethods) for x in trees.leaves((inputs, options))):
            return NotImplemented
        if method == "__call__" and not options:
            return _combined(ufunc, *inputs)
        return getattr(ufunc, method)(*map(plain, inputs), **trees.mapped(plain, options))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(f"a number has no attribute {name!r}")
        if name in ("dtype", "shape", "ndim", "size"):  # These follow from its type.
            return getattr(self.tape.examples[self.place], name)
        return getattr(plain(self), name)
