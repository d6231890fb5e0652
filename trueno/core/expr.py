"""The arithmetic in which an op says what one value of its result is.

An `Expr` is a value in a thread. An `Index` is a position, kept as a sum of multiples so that
taking a flat position apart and putting it together again cancels out. `kernels/ir` prints both.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from trueno.core.dtypes import DTYPES, FLOATS
from trueno.core.symbols import current, divides, formula

Number: TypeAlias = "Expr | float"


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """`op` is one of the printers' primitives. A number beside an `Expr` takes its dtype."""

    op: str
    dtype: str
    args: tuple["Expr", ...] = ()
    value: Any = None

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    def __add__(self, other: Number) -> "Expr":
        return call("add", self, other)

    def __sub__(self, other: Number) -> "Expr":
        return call("sub", self, other)

    def __rsub__(self, other: Number) -> "Expr":
        return call("sub", other, self)

    def __mul__(self, other: Number) -> "Expr":
        return call("mul", self, other)

    def __truediv__(self, other: Number) -> "Expr":
        """Of integers, it rounds toward zero, and the divisor must be neither 0 nor -1."""
        return call("div", self, other)

    def __rtruediv__(self, other: Number) -> "Expr":
        return call("div", other, self)

    def __neg__(self) -> "Expr":
        return call("neg", self)

    def __abs__(self) -> "Expr":
        return call("abs", self)

    def __and__(self, other: Number) -> "Expr":
        return call("and", self, other)

    def __or__(self, other: Number) -> "Expr":
        return call("or", self, other)

    def __xor__(self, other: Number) -> "Expr":
        return call("xor", self, other)

    def __invert__(self) -> "Expr":
        return call("not", self)

    def __lshift__(self, count: Number) -> "Expr":
        return call("shl", self, count)

    def __rshift__(self, count: Number) -> "Expr":
        return call("shr", self, count)

    def __lt__(self, other: Number) -> "Expr":
        return call("lt", self, other, dtype="bool")

    def __le__(self, other: Number) -> "Expr":
        return call("le", self, other, dtype="bool")

    def __gt__(self, other: Number) -> "Expr":
        return call("lt", other, self, dtype="bool")

    def __ge__(self, other: Number) -> "Expr":
        return call("le", other, self, dtype="bool")

    __radd__, __rmul__ = __add__, __mul__

    def __bool__(self) -> bool:
        raise TypeError("an Expr has no value until its kernel runs; choose with where()")

    def equals(self, other: Number) -> "Expr":
        return call("eq", self, other, dtype="bool")

    def to(self, dtype: str) -> "Expr":
        """Floats become integers by truncation."""
        if dtype == self.dtype:
            return self
        if dtype == "bool":
            return ~(magnitude_bits(self) if self.is_float else self).equals(0)
        if self.dtype == "bool":
            return where(self, literal(1, dtype), 0)
        return Expr("convert", dtype, (self,))


def literal(value: float, dtype: str) -> Expr:
    """A number in the kernel's text."""
    return Expr("literal", dtype, value=value)


def parameter(value: float, dtype: str = "f32") -> Expr:
    """A number that the launch passes, so that another value needs no other kernel."""
    return Expr("parameter", dtype, value=value)


def _alike(operands: Sequence[Number]) -> tuple[Expr, ...]:
    dtype = next((x.dtype for x in operands if isinstance(x, Expr)), "f32")
    return tuple(x if isinstance(x, Expr) else literal(x, dtype) for x in operands)


def call(op: str, *operands: Number, dtype: str | None = None) -> Expr:
    args = _alike(operands)
    return Expr(op, dtype or args[0].dtype, args)


def where(condition: Expr, a: Number, b: Number) -> Expr:
    """Both sides are computed, so both must be safe to compute."""
    choices = _alike((a, b))
    return Expr("select", choices[0].dtype, (condition, *choices))


def clamp(x: Expr, low: Number, high: Number) -> Expr:
    return call("min", call("max", x, low), high)


def word_type(dtype: str) -> str:
    """The integer type of the same width."""
    return "i64" if DTYPES[dtype].size == 8 else "i32"


def word_range(dtype: str) -> tuple[int, int]:
    """The least and the greatest integer of the same width."""
    limits = np.iinfo(f"int{8 * DTYPES[dtype].size}")
    return int(limits.min), int(limits.max)


def mantissa_bits(dtype: str) -> int:
    return int(np.finfo(f"float{8 * DTYPES[dtype].size}").nmant)


def word_of(value: float, dtype: str) -> int:
    """The bits of a float."""
    return int(np.array(value, DTYPES[dtype].numpy).view(DTYPES[word_type(dtype)].numpy))


def bits(x: Expr) -> Expr:
    return Expr("bits", word_type(x.dtype), (x,))


def magnitude_bits(x: Expr) -> Expr:
    """Those of abs(x). They order as the floats do, with the infinity below every NaN."""
    return bits(x) & word_range(x.dtype)[1]


def from_bits(x: Expr) -> Expr:
    return Expr("from_bits", "f64" if x.dtype == "i64" else "f32", (x,))


def is_nan(x: Expr) -> Expr:
    """By its bits, since Metal's compiler assumes that x == x."""
    return magnitude_bits(x) > word_of(math.inf, x.dtype) if x.is_float else literal(False, "bool")


def is_finite(x: Expr) -> Expr:
    return magnitude_bits(x) < word_of(math.inf, x.dtype) if x.is_float else literal(True, "bool")


def check(x: Expr, valid: Expr, what: str, limit: int | None) -> Expr:
    """`valid`. Where it is false, the run raises an error that gives the integer `x` and `limit`.

    Like any expression, it runs only if a result depends on it.
    """
    reported = x if x.dtype == "i32" else clamp(x, *word_range("i32")).to("i32")
    return Expr("check", "bool", (valid, reported), (what, limit))


def checked(x: Expr, valid: Expr, what: str, limit: int | None) -> Expr:
    """`x` where `valid`. Otherwise 0, and the run fails."""
    return where(check(x, valid, what, limit), x, 0)


@dataclass(frozen=True)
class Opaque:
    """An i32 that is known only to lie in `range(bound)`."""

    expr: Expr
    bound: int


@dataclass(frozen=True)
class Digit:
    """base // divisor % modulus, where a modulus of None stands for no modulus."""

    base: "Index"
    divisor: int
    modulus: int | None = None

    @property
    def bound(self) -> int:
        return self.modulus or self.base.high // self.divisor + 1


Term: TypeAlias = tuple[Opaque | Digit, int]


@dataclass(frozen=True)
class Index:
    """offset + the sum of atom * factor over `terms`. `//` and `%` need it not to be negative."""

    terms: tuple[Term, ...] = ()
    offset: int = 0

    @cached_property
    def low(self) -> int:
        return self.offset + sum(min(0, factor * (atom.bound - 1)) for atom, factor in self.terms)

    @cached_property
    def high(self) -> int:
        return self.offset + sum(max(0, factor * (atom.bound - 1)) for atom, factor in self.terms)

    @property
    def value(self) -> Expr:
        return Expr("index", "i32", value=self)

    def __add__(self, other: "Index | int") -> "Index":
        if not isinstance(other, Index):
            return Index(self.terms, self.offset + other)
        return _sum((*self.terms, *other.terms), self.offset + other.offset)

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def __mul__(self, factor: int) -> "Index":
        terms = tuple((atom, own * factor) for atom, own in self.terms if factor)
        return Index(terms, self.offset * factor)

    def __floordiv__(self, divisor: int) -> "Index":
        whole, rest = self._split(divisor)
        if rest.low < 0:
            return _atom(Digit(self, divisor))
        if rest.high < divisor:
            return whole
        if step := rest._exact_step(divisor):
            return whole + rest // step // (divisor // step)
        if digit := rest._as_digit(divisor):
            modulus = digit.modulus and digit.modulus // divisor
            return whole + _atom(Digit(digit.base, digit.divisor * divisor, modulus))
        return whole + _atom(Digit(rest, divisor))

    def __mod__(self, modulus: int) -> "Index":
        _, rest = self._split(modulus)
        if rest.low < 0:
            return self if self.high < modulus else _atom(Digit(self, 1, modulus))
        if rest.high < modulus:
            return rest
        if step := rest._exact_step(modulus):
            return rest // step % (modulus // step) * step + rest % step
        if digit := rest._as_digit(modulus):
            return _atom(Digit(digit.base, digit.divisor, modulus))
        return _atom(Digit(rest, 1, modulus))

    def within(self, size: int) -> tuple["Index", Expr]:
        """The nearest position in `range(size)`, and whether that is this one."""
        if self.low >= 0 and self.high < size:
            return self, literal(True, "bool")
        value = self.value
        nearest = clamp(value, 0, parameter(max(size - 1, 0), "i32"))
        return position(nearest, size), nearest.equals(value) & literal(size > 0, "bool")

    def _split(self, divisor: int) -> tuple["Index", "Index"]:
        """whole and rest, such that this is whole * divisor + rest."""
        whole = tuple(
            (a, factor // divisor) for a, factor in self.terms if divides(divisor, factor)
        )
        rest = tuple((a, factor) for a, factor in self.terms if not divides(divisor, factor))
        return Index(whole, self.offset // divisor), Index(rest, self.offset % divisor)

    def _exact_step(self, divisor: int) -> int | None:
        """A factor of `divisor` by which this divides with no carry from the smaller terms."""
        factors = (formula(math.gcd, divisor, factor) for _, factor in self.terms)
        steps: list[int] = [step for step in factors if current(step) > 1 and step > 1]
        return max((step for step in steps if self._split(step)[1].high < step), default=None)

    def _as_digit(self, divisor: int) -> Digit | None:
        """The one digit that this is, if `divisor` splits it evenly."""
        match self:
            case Index(((Digit() as digit, 1),), 0) if divides(divisor, digit.modulus or 0):
                return digit
        return None


Place: TypeAlias = tuple[Index, ...]
ORIGIN = Index()


def _atom(atom: Opaque | Digit) -> Index:
    return Index(((atom, 1),)) if atom.bound > 1 else ORIGIN


def _sum(terms: Iterable[Term], offset: int) -> Index:
    """Like terms are added up, and neighbouring digits of one number are joined."""
    factors: dict[Opaque | Digit, int] = {}
    for atom, factor in terms:
        factors[atom] = factors.get(atom, 0) + factor
    digits = [atom for atom in factors if isinstance(atom, Digit)]
    for low, high in ((low, high) for low in digits if low.modulus for high in digits):
        span = low.modulus or 1
        if (high.divisor, factors[high], high.base) == (
            *(low.divisor * span, factors[low] * span, low.base),
        ):
            joined = Digit(low.base, low.divisor, high.modulus and high.modulus * span)
            whole = low.base if joined == Digit(low.base, 1) else _atom(joined)
            others = tuple(term for term in factors.items() if term[0] not in (low, high))
            return Index(others, offset) + whole * factors[low]
    return Index(tuple(term for term in factors.items() if term[1]), offset)


def position(x: Expr, bound: int) -> Index:
    """An i32 that the caller has made sure lies in `range(bound)`."""
    return _atom(Opaque(x, bound))


def flatten(at: Sequence[Index], shape: Sequence[int]) -> Index:
    flat = ORIGIN
    for index, size in zip(at, shape, strict=True):
        flat = flat * size + index
    return flat


def unflatten(flat: Index, shape: Sequence[int]) -> Place:
    steps = [max(1, math.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    return tuple(flat // step % max(1, size) for step, size in zip(steps, shape, strict=True))
