"""Prints the arithmetic of `graph/expr.py` as vector instructions.

The lanes of a vector are consecutive values of one `ramp`. Whatever does not depend on it stays
scalar, and a load whose position rises with it by one takes a single instruction.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trueno.backends.cpu.llvm.code import Code
from trueno.backends.cpu.llvm.instructions import exp, exp2, log2, quotient
from trueno.backends.cpu.llvm.values import Value
from trueno.graph.expr import Digit, Expr, Index, Opaque
from trueno.kernels.ir.function import Function
from trueno.kernels.ir.kernel import Array

_KINDS = {"bool": "i1", "i32": "i32", "f32": "f32"}
_PRIMITIVES: Mapping[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "div": quotient,
    "lt": operator.lt,
    "le": operator.le,
    "eq": Value.equals,
    "select": Value.where,
    "min": Value.min,
    "max": Value.max,
    "exp": exp,
    "exp2": exp2,
    "log2": log2,
    "shl": lambda a, b: a << (b & 31),
    "shr": lambda a, b: a.signed_shift(b & 31),
    "floor": lambda x: x.apply("floor"),
    "trunc": lambda x: x.apply("trunc"),
    "round": lambda x: x.apply("rint"),
    "sqrt": lambda x: x.apply("sqrt"),
    "bits": lambda x: x.view("i32"),
    "from_bits": lambda x: x.view("f32"),
    "copy": lambda x: x,
    "index": lambda x: x,
}


class Parameters:
    """The numbers of a generated kernel, which stay out of its text so that it serves any shape."""

    def __init__(self, code: Code, check: Callable[[str, int | None], int]) -> None:
        self.code, self.check = code, check
        self.values: dict[str, int | float] = {}

    def __call__(self, number: Any, kind: str = "i64") -> Value:
        name = f"p{len(self.values)}"
        self.values[name] = float(number) if kind == "f32" else int(number)
        return self.code.real(name) if kind == "f32" else self.code.integer(name).to(kind)


class Printer:
    """For one run of instructions without a loop. `known` gives the values of symbols."""

    def __init__(
        self,
        code: Code,
        known: Mapping[Expr, Value],
        parameters: Parameters | None = None,
        ramp: tuple[Expr, Value, Value] | None = None,
    ) -> None:
        """`ramp` is a symbol, its value in the first lane, and the mask of the lanes that count."""
        self._code, self._parameters = code, parameters
        self._values: dict[object, Value] = {**known}  # type: ignore[dict-item]
        self._ramp, self._active = None, code.number(1, "i1")
        if ramp:
            self._ramp, first, self._active = ramp
            self._first = first.to("i32")
            self._values[self._ramp] = self._first + code.ramp(self._active.lanes)

    def __call__(self, root: Expr) -> Value:
        """Without recursion, since a long chain of ops is a deep expression."""
        stack: list[Any] = [root]
        while stack:
            item = stack[-1]
            if item in self._values:
                stack.pop()
            elif missing := [part for part in self._parts(item) if part not in self._values]:
                stack += reversed(missing)
            else:
                self._values[item] = self._print(item, [self._values[x] for x in self._parts(item)])
        return self._values[root]

    def _parts(self, item: Expr | Index | Digit | Opaque) -> list[Any]:
        match item:
            case Expr(op="load"):
                return [self._without_ramp(item.value[1])]
            case Expr():
                return [item.value] if item.op == "index" else [*item.args]
            case Index():
                return [atom for atom, _ in item.terms]
        return [item.base if isinstance(item, Digit) else item.expr]

    def _without_ramp(self, index: Index) -> Index:
        """`index` less the ramp, if that is one of its terms."""
        terms = (t for t in index.terms if getattr(t[0], "expr", t) is not self._ramp or t[1] != 1)
        return Index(tuple(terms), index.offset)

    def _number(self, number: Any, kind: str = "i32") -> Value:
        return (self._parameters or self._code.number)(number, kind)

    def _print(self, item: Expr | Index | Digit | Opaque, parts: list[Value]) -> Value:
        match item:
            case Opaque():
                return parts[0]
            case Digit():
                value = self._quotient(parts[0], item.divisor)
                if item.modulus:
                    value -= self._quotient(value, item.modulus) * self._number(item.modulus)
                return value
            case Index():
                terms = [
                    part if factor == 1 else part * self._number(factor)
                    for part, (_, factor) in zip(parts, item.terms, strict=True)
                ]
                offset = self._number(item.offset) if item.offset else self._code.number(0, "i32")
                return sum(sorted(terms, key=lambda term: term.lanes), offset)
        kind = _KINDS[item.dtype]
        match item.op:
            case "literal":
                return self._code.number(item.value, kind)
            case "parameter":
                return self._number(item.value, kind)
            case "convert":
                return parts[0].to(kind)
            case "load":
                array, index = item.value
                return self._load(array, parts[0], self._without_ramp(index) != index)
            case "check":
                assert self._parameters, "only a generated kernel can report a fault"
                check = self._parameters(self._parameters.check(*item.value))
                self._code.report(self._active & ~parts[0], check, parts[1])
                return parts[0]
        return _PRIMITIVES[item.op](*parts)

    def _quotient(self, value: Value, divisor: int) -> Value:
        """A product and a shift, which are exact below 2^31. Processors divide slowly."""
        if divisor == 1:
            return value
        shift = 31 + (divisor - 1).bit_length()
        factor = self._number(-(-(2**shift) // divisor))
        wide = value.to("i64", signed=False) * factor.spread(value.lanes).to("i64", signed=False)
        return (wide >> self._number(shift, "i64")).to("i32")

    def _load(self, array: Array, index: Value, rises: bool) -> Value:
        code, lanes = self._code, self._active.lanes
        values = code.buffer(array.name, array.stored)
        if index.lanes == 1:
            return (values + (index + self._first)).load(lanes) if rises else values[index]
        index = index + self._values[self._ramp] if rises else index
        # A gather takes many times as long as a load, and most of a pad or a join needs none.
        first, ignored = index.lane(0), ~self._active
        is_run = (index.equals(first + code.ramp(lanes)) | ignored).reduce("and")
        found = code.variable((values + first).load(lanes))
        with code.when(~is_run):
            found.value = (values + index).load(lanes, self._active)
        return found.value


def computed(code: Code, formula: Callable[..., Expr], *arguments: Value) -> Value:
    """An op's formula, within a hand-written kernel."""
    symbols = [Expr("symbol", argument.kind) for argument in arguments]
    return Printer(code, dict(zip(symbols, arguments, strict=True)))(formula(*symbols))


def applied(code: Code, function: Function, arguments: Sequence[Value]) -> Value:
    """A fused chain of maps, likewise."""
    symbols, result = function.expression()
    return Printer(code, dict(zip(symbols, arguments, strict=True)))(result)
