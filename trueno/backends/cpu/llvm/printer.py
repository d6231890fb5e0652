"""Prints the arithmetic of `core/expr.py` as vector instructions.

The lanes of a vector are consecutive values of one `ramp`. Whatever does not depend on it stays
scalar, and a load whose position rises with it by one takes a single instruction.
"""

import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from trueno.backends.cpu.llvm.code import Code
from trueno.backends.cpu.llvm.instructions import (
    exp,
    exp2,
    from_half,
    log2,
    lookup,
    product,
    quotient,
)
from trueno.backends.cpu.llvm.values import BITS, Value
from trueno.core.dtypes import DTYPES, SMALL_TYPES
from trueno.core.expr import Digit, Expr, Index, Opaque, Term, word_of
from trueno.core.numbers import ceil_div
from trueno.core.symbols import has_sizes
from trueno.kernels.ir.function import Function
from trueno.kernels.ir.kernel import Array

_PRIMITIVES: Mapping[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": product,
    "neg": operator.neg,
    "abs": operator.abs,
    "xor": operator.xor,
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
    "shl": lambda a, b: a << (b & (BITS[a.kind] - 1)),
    "shr": lambda a, b: a.signed_shift(b & (BITS[a.kind] - 1)),
    "floor": lambda x: x.apply("floor"),
    "trunc": lambda x: x.apply("trunc"),
    "round": lambda x: x.apply("rint"),
    "sqrt": Value.sqrt,
    "bits": lambda x: x.view(f"i{BITS[x.kind]}"),
    "from_bits": lambda x: x.view(f"f{BITS[x.kind]}"),
    "index": lambda x: x,
}

#: A node of an expression's tree.
_Item: TypeAlias = Expr | Index | Digit | Opaque


def kind_in_memory(dtype: str) -> str:
    return f"i{8 * DTYPES[dtype].size}" if dtype in SMALL_TYPES else DTYPES[dtype].stored.name


class Ramp(NamedTuple):
    """The symbol that rises by one from lane to lane."""

    symbol: Expr
    #: Its value in the first lane.
    first: Value
    #: The mask of the lanes that count.
    active: Value


class Parameters:
    """The numbers of a generated kernel, which stay out of its text so that it serves any shape."""

    def __init__(self, code: Code, check: Callable[[str, int | None], int]) -> None:
        self.code, self.check = code, check
        self.values: dict[str, int | float] = {}

    def __call__(self, number: Any, kind: str = "i64") -> Value:
        name = f"p{len(self.values)}"
        if kind == "f64":
            self.values[name] = word_of(number, kind)
            return self.code.integer(name).view(kind)
        if kind == "f32":
            self.values[name] = float(number)
            return self.code.real(name)
        self.values[name] = number if has_sizes(number) else int(number)
        return self.code.integer(name).to(kind)


class Printer:
    """For one run of instructions without a loop. `known` gives the values of symbols.

    Without `parameters`, numbers are printed into the text.
    """

    def __init__(
        self,
        code: Code,
        known: Mapping[Expr, Value],
        parameters: Parameters | None = None,
        ramp: Ramp | None = None,
    ) -> None:
        self._code, self._parameters, self._ramp = code, parameters, ramp
        self._values: dict[_Item, Value] = dict(known.items())
        self._active = ramp.active if ramp else code.number(True, "i1")
        #: For each vector of places, its first lane, and whether the others follow that one by one.
        self._runs: dict[Value, tuple[Value, Value]] = {}
        if ramp:
            self._values[ramp.symbol] = ramp.first.to("i32") + code.ramp(ramp.active.lanes)

    def define(self, symbol: Expr, value: Value) -> None:
        self._values[symbol] = value

    def __call__(self, root: Expr) -> Value:
        """Without recursion, since a long chain of ops is a deep expression."""
        stack: list[_Item] = [root]
        while stack:
            item = stack[-1]
            if item in self._values:
                stack.pop()
                continue
            operands = self._operands(item)
            if missing := [x for x in operands if x not in self._values]:
                stack += reversed(missing)
            else:
                self._values[item] = self._print(item, [self._values[x] for x in operands])
        return self._values[root]

    def _operands(self, item: _Item) -> list[_Item]:
        match item:
            case Expr(op="load"):
                _, index = item.value
                return [self._without_ramp(index)]
            case Expr(op="index"):
                return [item.value]
            case Expr():
                return list(item.args)
            case Index():
                return [atom for atom, _ in item.terms]
            case Digit():
                return [item.base]
            case Opaque():
                return [item.expr]

    def _without_ramp(self, index: Index) -> Index:
        """`index` less the ramp, if that is one of its terms."""

        def is_ramp(atom: Opaque | Digit, factor: int) -> bool:
            symbol = self._ramp.symbol if self._ramp else None
            return factor == 1 and isinstance(atom, Opaque) and atom.expr is symbol

        return Index(tuple(term for term in index.terms if not is_ramp(*term)), index.offset)

    def _number(self, number: Any, kind: str = "i32") -> Value:
        if self._parameters:
            return self._parameters(number, kind)
        return self._code.number(number, kind)

    def _print(self, item: _Item, operands: list[Value]) -> Value:
        match item:
            case Opaque():
                return operands[0]
            case Digit():
                value = self._quotient(operands[0], item.divisor)
                if item.modulus:
                    value -= self._quotient(value, item.modulus) * self._number(item.modulus)
                return value
            case Index():
                return self._print_index(item, operands)
            case Expr():
                return self._print_expression(item, operands)

    def _print_index(self, index: Index, atoms: list[Value]) -> Value:
        terms = [
            atom if factor == 1 else atom * self._number(factor)
            for atom, (_, factor) in zip(atoms, index.terms, strict=True)
        ]
        offset = self._number(index.offset) if index.offset else self._code.number(0, "i32")
        scalars_first = sorted(terms, key=lambda term: term.lanes)
        return sum(scalars_first, offset)

    def _print_expression(self, expr: Expr, operands: list[Value]) -> Value:
        kind = "i1" if expr.dtype == "bool" else expr.dtype
        match expr.op:
            case "literal":
                return self._code.number(expr.value, kind)
            case "parameter":
                return self._number(expr.value, kind)
            case "convert":
                return operands[0].to(kind)
            case "from_half":
                return from_half(self._code, operands[0].to("i16"))
            case "look_up":
                table = struct.pack("<4i", *(word.value for word in expr.args[1:]))
                return lookup(self._code, list(table), operands[0])
            case "load":
                array, index = expr.value
                loaded = self._load(array, index, operands[0])
                return loaded.to(array.stored, signed=False)
            case "check":
                assert self._parameters, "only a generated kernel can report a fault"
                is_valid, value = operands
                check = self._parameters(self._parameters.check(*expr.value))
                self._code.report(self._active & ~is_valid, check, value)
                return is_valid
        return _PRIMITIVES[expr.op](*operands)

    def _quotient(self, value: Value, divisor: int) -> Value:
        """A product and a shift, which are exact below 2^31. Processors divide slowly."""
        if divisor == 1:
            return value
        shift = 31 + (divisor - 1).bit_length()
        factor = self._number(ceil_div(2**shift, divisor))
        wide = value.to("i64", signed=False) * factor.splat(value.lanes).to("i64", signed=False)
        return (wide >> self._number(shift, "i64")).to("i32")

    def _load(self, array: Array, index: Index, place: Value) -> Value:
        """`place` is the value of `index` without the ramp."""
        code, lanes = self._code, self._active.lanes
        values = code.buffer(array.name, kind_in_memory(array.dtype))
        if self._without_ramp(index) != index:
            assert self._ramp
            if place.lanes == 1:
                return (values + (place + self._ramp.first.to("i32"))).load(lanes)
            place += self._values[self._ramp.symbol]
        if place.lanes == 1:
            return values[place]
        # A gather takes many times as long as a load, and most of a pad or a join needs none.
        first, are_adjacent = self._as_run(index, place)
        found = code.variable((values + first).load(lanes))
        with code.when(~are_adjacent):
            found.value = (values + place).load(lanes, self._active)
        return found.value

    def _as_run(self, index: Index, place: Value) -> tuple[Value, Value]:
        """The first lane of `place`, and whether the others follow it one by one.

        A stencil's loads differ only by scalars, so they share the test of their one vector.
        """
        scalars: list[Term] = []
        vectors: list[Term] = []
        for term in index.terms:
            atom, _ = term
            # The ramp is a vector that has not been printed as a term.
            if atom in self._values and self._values[atom].lanes == 1:
                scalars.append(term)
            else:
                vectors.append(term)
        offset: Value | int = 0
        match vectors:
            case [(atom, 1)]:
                atoms = [self._values[atom] for atom, _ in scalars]
                offset = self._print_index(Index(tuple(scalars), index.offset), atoms)
                place = self._values[atom]
        if place not in self._runs:
            first = place.lane(0)
            follows = place.equals(first + self._code.ramp(place.lanes))
            self._runs[place] = first, (follows | ~self._active).all()
        first, are_adjacent = self._runs[place]
        return first + offset, are_adjacent


def computed(code: Code, formula: Callable[..., Expr], *arguments: Value) -> Value:
    """An op's formula, within a hand-written kernel."""
    symbols = [Expr("symbol", argument.kind) for argument in arguments]
    return Printer(code, dict(zip(symbols, arguments, strict=True)))(formula(*symbols))


def applied(code: Code, function: Function, arguments: Sequence[Value]) -> Value:
    """A fused chain of maps, likewise."""
    symbols, result = function.expression()
    return Printer(code, dict(zip(symbols, arguments, strict=True)))(result)
