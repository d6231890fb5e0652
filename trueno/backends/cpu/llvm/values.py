"""Scalars, vectors and pointers whose operators write LLVM instructions.

A Python number takes the type of the value beside it, and a scalar is repeated to match a vector.
Integers compare as signed, but shift and divide as unsigned. A *kind* is the type of one lane,
such as "f32", "i1" for a condition, or "ptr".
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import TypeAlias

import numpy as np

#: Where two kinds meet in an operator, the later one wins.
BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "f16": 16, "f32": 32, "f64": 64}
_SPELLED = {"f16": "half", "f32": "float", "f64": "double"}


def spelled(kind: str, lanes: int = 1) -> str:
    """As LLVM's assembly writes the type."""
    name = _SPELLED.get(kind, kind)
    return name if lanes == 1 else f"<{lanes} x {name}>"


def literal(number: float, kind: str) -> str:
    if kind == "i1":
        return "true" if number else "false"
    if kind[0] == "i":
        # It wraps, so that a mask such as 0x80808080 can be written as one.
        half = 2 ** (BITS[kind] - 1)
        return str((int(number) + half) % (2 * half) - half)
    # A float of any size is written as the bits of the double that equals it.
    with np.errstate(over="ignore"):
        exact = float(np.float32(number)) if kind == "f32" else number
    return "0x" + struct.pack(">d", exact).hex()


def lowest(kind: str) -> float:
    """The number that no other of this kind is below."""
    return -math.inf if kind[0] == "f" else -(1 << (BITS[kind] - 1))


class Writer:
    """The instructions of one function, in order."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self._numbers = count()

    def fresh(self) -> str:
        """A name that nothing else in the function has."""
        return f"v{next(self._numbers)}"

    def emit(self, instruction: str, kind: str, lanes: int = 1) -> Value:
        name = "%" + self.fresh()
        self.lines.append(f"{name} = {instruction}")
        return Value(self, name, kind, lanes)

    def intrinsic(
        self, name: str, kind: str, lanes: int, *arguments: Value, flags: str = ""
    ) -> Value:
        """Calls `llvm.NAME`, which gives `lanes` of `kind`, or nothing if that is "void"."""
        function = f"{spelled(kind, lanes)} @llvm.{name}"
        self.declarations[f"declare {function}({', '.join(x.type for x in arguments)})"] = None
        call = f"call {flags} {function}({', '.join(map(str, arguments))})"
        if kind != "void":
            return self.emit(call, kind, lanes)
        self.lines.append(call)
        return Value(self, "", kind)

    def number(self, number: Number, kind: str, lanes: int = 1) -> Value:
        """A constant, or a `Value` converted. A scalar is repeated in all `lanes`."""
        if isinstance(number, Value):
            return number.to(kind).splat(lanes)
        text = literal(number, kind)
        return Value(self, text if lanes == 1 else f"splat ({spelled(kind)} {text})", kind, lanes)

    def zeros(self, lanes: int, kind: str = "f32") -> Value:
        return self.number(0, kind, lanes)

    def vector(self, numbers: Sequence[float], kind: str) -> Value:
        if len(numbers) == 1:
            return self.number(numbers[0], kind)
        parts = ", ".join(f"{spelled(kind)} {literal(number, kind)}" for number in numbers)
        return Value(self, f"<{parts}>", kind, len(numbers))

    def ramp(self, lanes: int) -> Value:
        """0, 1, 2 and so on."""
        return self.vector(range(lanes), "i32")

    def alike(self, *numbers: Number) -> list[Value]:
        """All with the widest kind and the most lanes that any has."""
        values = [x for x in numbers if isinstance(x, Value)]
        kind = max((x.kind for x in values), key=list(BITS).index)
        lanes = max(x.lanes for x in values)
        return [self.number(x, kind, lanes) for x in numbers]


def _operator(
    on_integers: str, on_floats: str = "", reflected: bool = False
) -> Callable[[Value, Number], Value]:
    """A method that writes one of the two instructions."""

    def method(self: Value, other: Number) -> Value:
        a, b = self.writer.alike(other, self) if reflected else self.writer.alike(self, other)
        instruction = on_floats if a.is_float else on_integers
        kind = "i1" if "cmp" in instruction else a.kind
        return self.writer.emit(f"{instruction} {a}, {b.text}", kind, a.lanes)

    return method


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
    __rsub__ = _operator("sub", "fsub contract", reflected=True)
    __truediv__ = _operator("", "fdiv")
    __rtruediv__ = _operator("", "fdiv", reflected=True)
    __floordiv__ = _operator("udiv")
    __mod__ = _operator("urem")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rlshift__ = _operator("shl", reflected=True)
    __rshift__ = _operator("lshr")
    signed_shift = _operator("ashr")
    __lt__ = _operator("icmp slt", "fcmp olt")
    __le__ = _operator("icmp sle", "fcmp ole")
    __gt__ = _operator("icmp sgt", "fcmp ogt")
    __ge__ = _operator("icmp sge", "fcmp oge")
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
    def is_float(self) -> bool:
        return self.kind[0] == "f"

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known until its routine runs; use where() or when()")

    def __neg__(self) -> Value:
        if self.is_float:
            return self.writer.emit(f"fneg {self}", self.kind, self.lanes)
        return 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.apply("fabs") if self.is_float else self.max(-self)

    def apply(self, name: str, *others: Number) -> Value:
        """One of LLVM's intrinsics that work lane by lane."""
        a, *rest = self.writer.alike(self, *others)
        return self.writer.intrinsic(f"{name}.{a.suffix}", a.kind, a.lanes, a, *rest)

    def sqrt(self) -> Value:
        return self.apply("sqrt")

    def is_nan(self) -> Value:
        return ~self.equals(self)

    def min(self, other: Number) -> Value:
        """A NaN in `self` stays, and one in `other` is ignored."""
        return (self > other).where(other, self)

    def max(self, other: Number) -> Value:
        return (self < other).where(other, self)

    def where(self, yes: Number, no: Number) -> Value:
        """`yes` in the lanes where this condition holds, and `no` in the others."""
        a, b = self.writer.alike(yes, no)
        a, b = a.splat(self.lanes), b.splat(self.lanes)
        return self.writer.emit(f"select {self}, {a}, {b}", a.kind, a.lanes)

    def to(self, kind: str, signed: bool = True) -> Value:
        """The same number in another type. Floats become integers by truncation."""
        if kind == self.kind:
            return self
        grows = BITS[kind] > BITS[self.kind]
        signed = signed and self.kind != "i1"
        if self.is_float and kind[0] == "f":
            how = "fpext" if grows else "fptrunc"
        elif self.is_float:
            how = "fptosi"
        elif kind[0] == "f":
            how = "sitofp" if signed else "uitofp"
        elif grows:
            how = "sext" if signed else "zext"
        else:
            how = "trunc"
        result = self.writer.emit(f"{how} {self} to {spelled(kind, self.lanes)}", kind, self.lanes)
        if how == "fptosi":
            # What does not fit must become some number, and not LLVM's "poison".
            return self.writer.emit(f"freeze {result}", kind, self.lanes)
        return result

    def view(self, kind: str) -> Value:
        """The same bits."""
        lanes = self.lanes * BITS[self.kind] // BITS[kind]
        return self.writer.emit(f"bitcast {self} to {spelled(kind, lanes)}", kind, lanes)

    def splat(self, lanes: int) -> Value:
        """A scalar, repeated in `lanes`. A vector stays as it is."""
        return self if self.lanes > 1 or lanes == 1 else self.shuffle([0] * lanes)

    def lane(self, index: Integer) -> Value:
        if self.lanes == 1:
            return self
        at = self.writer.number(index, "i32")
        return self.writer.emit(f"extractelement {self}, {at}", self.kind)

    def shuffle(self, lanes: Sequence[int], more: Value | None = None) -> Value:
        """A vector of these of its lanes. The numbers after its own are those of `more`."""
        if len(lanes) == 1 and more is None:
            return self.lane(lanes[0])
        vector_type, text = self.type, self.text
        if self.lanes == 1:
            vector_type = f"<1 x {self.type}>"
            text = self.writer.emit(f"bitcast {self} to {vector_type}", self.kind).text
        second = f"{vector_type} poison" if more is None else str(more)
        order = self.writer.vector(lanes, "i32")
        instruction = f"shufflevector {vector_type} {text}, {second}, {order}"
        return self.writer.emit(instruction, self.kind, len(lanes))

    def split(self, lanes: int) -> list[Value]:
        """Into vectors of `lanes` each."""
        return [self.shuffle(range(first, first + lanes)) for first in range(0, self.lanes, lanes)]

    def sum(self) -> Value:
        """Of its lanes, in any order."""
        if self.lanes == 1 or not self.is_float:
            return self.reduce("add")
        name, zero = f"vector.reduce.fadd.{self.suffix}", self.writer.number(-0.0, self.kind)
        return self.writer.intrinsic(name, self.kind, 1, zero, self, flags="reassoc")

    def any(self) -> Value:
        return self.reduce("or")

    def all(self) -> Value:
        return self.reduce("and")

    def largest(self) -> Value:
        """Of its lanes. It ignores NaNs."""
        return self.reduce("fmax" if self.is_float else "smax")

    def reduce(self, how: str) -> Value:
        """Across its lanes, by `llvm.vector.reduce.HOW`."""
        if self.lanes == 1:
            return self
        return self.writer.intrinsic(f"vector.reduce.{how}.{self.suffix}", self.kind, 1, self)


Number: TypeAlias = Value | float
Integer: TypeAlias = Value | int


def joined(parts: Sequence[Value]) -> Value:
    """One vector from a power of two of them."""
    if len(parts) == 1:
        return parts[0]
    first, second = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return first.shuffle(range(2 * first.lanes), second)


@dataclass(frozen=True, eq=False)
class Pointer:
    """To values of `kind`, in which offsets count. Nothing needs to be aligned."""

    address: Value
    kind: str

    def __add__(self, offset: Integer) -> Pointer:
        if isinstance(offset, int) and not offset:
            return self
        writer = self.address.writer
        step = offset if isinstance(offset, Value) else writer.number(offset, "i64")
        text = f"getelementptr {spelled(self.kind)}, {self.address}, {step}"
        return Pointer(writer.emit(text, "ptr", max(step.lanes, self.address.lanes)), self.kind)

    def __getitem__(self, offset: Integer) -> Value:
        return (self + offset).load(1)

    def __setitem__(self, offset: Integer, number: Number) -> None:
        """A vector is stored from there on."""
        writer = self.address.writer
        value = writer.number(number, self.kind)
        writer.lines.append(f"store {value}, {(self + offset).address}, align 1")

    def of(self, kind: str) -> Pointer:
        """The same address, as that of another kind of values."""
        return Pointer(self.address, kind)

    def load(self, lanes: int, mask: Value | None = None) -> Value:
        """Adjacent values, or one for each address if there is a vector of those.

        A lane outside `mask` reads nothing, and is zero.
        """
        writer, address = self.address.writer, self.address
        if mask is None and address.lanes == 1:
            text = f"load {spelled(self.kind, lanes)}, {address}, align 1"
            return writer.emit(text, self.kind, lanes)
        zeros = writer.zeros(lanes, self.kind)
        mask = writer.number(True if mask is None else mask, "i1", lanes)
        if address.lanes == 1:
            name = f"masked.load.{zeros.suffix}.p0"
        else:
            name = f"masked.gather.{zeros.suffix}.v{lanes}p0"
        return writer.intrinsic(name, self.kind, lanes, address, mask, zeros)

    def prefetch(self, level: int = 2) -> None:
        """Start to bring its line into the first or second cache. Any address is safe."""
        writer = self.address.writer
        for_reading, of_data = writer.number(0, "i32"), writer.number(1, "i32")
        locality = writer.number({1: 3, 2: 2}[level], "i32")
        writer.intrinsic("prefetch.p0", "void", 1, self.address, for_reading, locality, of_data)
