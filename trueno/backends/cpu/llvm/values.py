"""Scalars, vectors and pointers whose operators write LLVM instructions.

A Python number takes the type of the value beside it, and a scalar is repeated to match a vector.
Integers compare as signed, but shift and divide as unsigned.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import TypeAlias

import numpy as np

BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "f16": 16, "f32": 32, "f64": 64}
_SPELLED = {"f16": "half", "f32": "float", "f64": "double"}


def spelled(kind: str, lanes: int = 1) -> str:
    name = _SPELLED.get(kind, kind)
    return name if lanes == 1 else f"<{lanes} x {name}>"


def literal(number: float, kind: str) -> str:
    if kind == "i1":
        return "true" if number else "false"
    if kind[0] == "i":
        half = 2 ** (BITS[kind] - 1)
        return str((int(number) + half) % (2 * half) - half)
    with np.errstate(over="ignore"):
        exact = float(np.float32(number)) if kind == "f32" else number
    return "0x" + struct.pack(">d", exact).hex()


class Writer:
    """The instructions of one function, in order."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self._numbers = count()

    def fresh(self) -> str:
        return f"v{next(self._numbers)}"

    def emit(self, instruction: str, kind: str, lanes: int = 1) -> Value:
        name = "%" + self.fresh()
        self.lines.append(f"{name} = {instruction}")
        return Value(self, name, kind, lanes)

    def intrinsic(self, name: str, kind: str, lanes: int, *arguments: Value) -> Value:
        """`name` has its suffixes. A `kind` of "void" gives no value."""
        function = f"{spelled(kind, lanes)} @llvm.{name}"
        self.declarations[f"declare {function}({', '.join(x.type for x in arguments)})"] = None
        call = f"call {function}({', '.join(map(str, arguments))})"
        if kind != "void":
            return self.emit(call, kind, lanes)
        self.lines.append(call)
        return Value(self, "", kind)

    def number(self, number: Number, kind: str, lanes: int = 1) -> Value:
        if isinstance(number, Value):
            return number.to(kind).spread(lanes)
        text = literal(number, kind)
        return Value(self, text if lanes == 1 else f"splat ({spelled(kind)} {text})", kind, lanes)

    def vector(self, numbers: Sequence[float], kind: str) -> Value:
        if len(numbers) == 1:
            return self.number(numbers[0], kind)
        parts = ", ".join(f"{spelled(kind)} {literal(number, kind)}" for number in numbers)
        return Value(self, f"<{parts}>", kind, len(numbers))

    def ramp(self, lanes: int) -> Value:
        return self.vector(range(lanes), "i32")

    def alike(self, *numbers: Number) -> list[Value]:
        values = [x for x in numbers if isinstance(x, Value)]
        kind = max((x.kind for x in values), key=list(BITS).index)
        lanes = max(x.lanes for x in values)
        return [self.number(x, kind, lanes) for x in numbers]


def _operator(whole: str, real: str = "", flip: bool = False) -> Callable[[Value, Number], Value]:
    def apply(self: Value, other: Number) -> Value:
        a, b = self.writer.alike(*((other, self) if flip else (self, other)))
        instruction = real if a.is_real else whole
        kind = "i1" if "cmp" in instruction else a.kind
        return self.writer.emit(f"{instruction} {a}, {b.text}", kind, a.lanes)

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    writer: Writer
    text: str
    kind: str
    lanes: int = 1

    # "contract" lets a product and a sum become one instruction.
    __add__ = __radd__ = _operator("add", "fadd contract")
    __mul__ = __rmul__ = _operator("mul", "fmul contract")
    __sub__ = _operator("sub", "fsub contract")
    __rsub__ = _operator("sub", "fsub contract", flip=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", flip=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", flip=True)
    __rshift__, signed_shift = _operator("lshr"), _operator("ashr")
    __lt__, __le__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sle", "fcmp ole")
    __gt__, __ge__ = _operator("icmp sgt", "fcmp ogt"), _operator("icmp sge", "fcmp oge")
    equals = _operator("icmp eq", "fcmp oeq")
    #: Whether it lies in `range(other)`.
    is_below = _operator("icmp ult")

    @property
    def type(self) -> str:
        return spelled(self.kind, self.lanes)

    @property
    def suffix(self) -> str:
        """Its type, as the name of an intrinsic has it."""
        return self.kind if self.lanes == 1 else f"v{self.lanes}{self.kind}"

    @property
    def is_real(self) -> bool:
        return self.kind[0] == "f"

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known until its routine runs; use where() or when()")

    def __neg__(self) -> Value:
        return self.writer.emit(f"fneg {self}", self.kind, self.lanes) if self.is_real else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.apply("fabs") if self.is_real else self.max(-self)

    def apply(self, name: str, *others: Number) -> Value:
        """One of LLVM's intrinsics that work lane by lane."""
        a, *rest = self.writer.alike(self, *others)
        return self.writer.intrinsic(f"{name}.{a.suffix}", a.kind, a.lanes, a, *rest)

    def min(self, other: Number) -> Value:
        """A NaN in `self` stays, and one in `other` is ignored."""
        return (self > other).where(other, self)

    def max(self, other: Number) -> Value:
        return (self < other).where(other, self)

    def where(self, yes: Number, no: Number) -> Value:
        a, b = self.writer.alike(yes, no)
        a, b = a.spread(self.lanes), b.spread(self.lanes)
        return self.writer.emit(f"select {self}, {a}, {b}", a.kind, a.lanes)

    def to(self, kind: str, signed: bool = True) -> Value:
        """The same number in another type. Reals become integers by truncation."""
        if kind == self.kind:
            return self
        grows, signed = BITS[kind] > BITS[self.kind], signed and self.kind != "i1"
        if self.is_real:
            how = "fptosi" if kind[0] == "i" else "fpext" if grows else "fptrunc"
        elif kind[0] == "f":
            how = "sitofp" if signed else "uitofp"
        else:
            how = ("sext" if signed else "zext") if grows else "trunc"
        result = self.writer.emit(f"{how} {self} to {spelled(kind, self.lanes)}", kind, self.lanes)
        # What does not fit must become some number, and not LLVM's "poison".
        return self.writer.emit(f"freeze {result}", kind, self.lanes) if how == "fptosi" else result

    def view(self, kind: str) -> Value:
        """The same bits."""
        lanes = self.lanes * BITS[self.kind] // BITS[kind]
        return self.writer.emit(f"bitcast {self} to {spelled(kind, lanes)}", kind, lanes)

    def spread(self, lanes: int) -> Value:
        return self if self.lanes > 1 or lanes == 1 else self.pick([0] * lanes)

    def lane(self, index: Whole) -> Value:
        if self.lanes == 1:
            return self
        at = self.writer.number(index, "i32")
        return self.writer.emit(f"extractelement {self}, {at}", self.kind)

    def pick(self, lanes: Sequence[int], more: Value | None = None) -> Value:
        """These of its lanes, which those of `more` follow."""
        if len(lanes) == 1 and more is None:
            return self.lane(lanes[0])
        first, own = str(self), self.type
        if self.lanes == 1:
            own = f"<1 x {self.type}>"
            first = f"{own} {self.writer.emit(f'bitcast {self} to {own}', self.kind).text}"
        second = f"{own} poison" if more is None else str(more)
        order = self.writer.vector(lanes, "i32")
        return self.writer.emit(f"shufflevector {first}, {second}, {order}", self.kind, len(lanes))

    def split(self, lanes: int) -> list[Value]:
        return [self.pick(range(first, first + lanes)) for first in range(0, self.lanes, lanes)]

    def sum(self) -> Value:
        if self.lanes == 1 or not self.is_real:
            return self.reduce("add")
        zero = self.writer.number(-0.0, self.kind)
        total = self.writer.intrinsic(f"vector.reduce.fadd.{self.suffix}", self.kind, 1, zero, self)
        self.writer.lines[-1] = self.writer.lines[-1].replace("call", "call reassoc", 1)
        return total

    def reduce(self, how: str) -> Value:
        """Across its lanes: "and", "or", "smax", "smin" or "fmax"."""
        if self.lanes == 1:
            return self
        return self.writer.intrinsic(f"vector.reduce.{how}.{self.suffix}", self.kind, 1, self)


Number: TypeAlias = Value | float
Whole: TypeAlias = Value | int


def joined(parts: Sequence[Value]) -> Value:
    """One vector from a power of two of them."""
    if len(parts) == 1:
        return parts[0]
    first, second = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return first.pick(range(2 * first.lanes), second)


@dataclass(frozen=True, eq=False)
class Pointer:
    """To values of `kind`, in which offsets count. Nothing needs to be aligned."""

    address: Value
    kind: str

    def __add__(self, offset: Whole) -> Pointer:
        if isinstance(offset, int) and not offset:
            return self
        writer = self.address.writer
        step = offset if isinstance(offset, Value) else writer.number(offset, "i64")
        text = f"getelementptr {spelled(self.kind)}, {self.address}, {step}"
        return Pointer(writer.emit(text, "ptr", max(step.lanes, self.address.lanes)), self.kind)

    def __getitem__(self, offset: Whole) -> Value:
        return (self + offset).load(1)

    def __setitem__(self, offset: Whole, number: Number) -> None:
        """A vector is stored from there on."""
        writer = self.address.writer
        value = writer.number(number, self.kind)
        writer.lines.append(f"store {value}, {(self + offset).address}, align 1")

    def of(self, kind: str) -> Pointer:
        return Pointer(self.address, kind)

    def load(self, lanes: int, mask: Value | None = None) -> Value:
        """Adjacent values, or one for each address if there is a vector of those.

        A lane outside `mask` reads nothing, and is zero.
        """
        writer, address = self.address.writer, self.address
        if mask is None and address.lanes == 1:
            text = f"load {spelled(self.kind, lanes)}, {address}, align 1"
            return writer.emit(text, self.kind, lanes)
        zero, mask = (
            writer.number(0, self.kind, lanes),
            writer.number(1, "i1") if mask is None else mask,
        )
        how = f"load.{zero.suffix}.p0" if address.lanes == 1 else f"gather.{zero.suffix}.v{lanes}p0"
        return writer.intrinsic(
            f"masked.{how}", self.kind, lanes, address, mask.spread(lanes), zero
        )

    def prefetch(self, level: int = 2) -> None:
        """Start to bring its line into the first or second cache. Any address is safe."""
        writer = self.address.writer
        read, keep, data = (writer.number(n, "i32") for n in (0, 4 - level, 1))
        writer.intrinsic("prefetch.p0", "void", 1, self.address, read, keep, data)
