"""A kernel as a list of statements, and the calls that write one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from trueno.core.dtypes import DTYPES, SMALL_TYPES
from trueno.core.expr import Expr, Index, literal, position


@dataclass(eq=False)
class Array:
    """A buffer that is read or written, or `size` values that a workgroup shares."""

    name: str
    dtype: str
    space: str
    size: int = 0
    #: The values in each access: 4 makes it one 16-byte instruction.
    width: int = 1

    @property
    def stored(self) -> str:
        """The type of what a load gives, and of what a store takes."""
        return "i32" if self.dtype in SMALL_TYPES else DTYPES[self.dtype].stored.name

    @property
    def per_word(self) -> int:
        """How many values share 32 bits."""
        return max(1, 4 // DTYPES[self.dtype].size)

    def __getitem__(self, index: Index) -> Expr:
        """It is loaded where it is first used, so `Kernel.fix` what another thread may change."""
        loaded = Expr("load", self.stored, value=(self, index))
        return loaded if self.dtype in SMALL_TYPES else loaded.to(self.dtype)


@dataclass(frozen=True)
class Statement:
    """`kind` is "fix", "declare", "assign", "store", "barrier", "if" or "while"."""

    kind: str
    values: tuple[Expr, ...] = ()
    #: The variable, or the array and the index of its first value.
    target: Expr | tuple[Array, Index] | None = None
    body: list["Statement"] = field(default_factory=list)


class Variable:
    def __init__(self, kernel: "Kernel", first: Expr) -> None:
        self._kernel, self.symbol = kernel, Expr("symbol", first.dtype)
        kernel.append(Statement("declare", (first,), self.symbol))

    def get(self) -> Expr:
        return self._kernel.fix(self.symbol)

    def set(self, value: Expr) -> None:
        self._kernel.append(Statement("assign", (value,), self.symbol))


class Kernel:
    """`groups` workgroups of `threads`. Its text holds no size, so it serves every shape."""

    def __init__(self, name: str, threads: int, groups: int) -> None:
        self.name, self.threads, self.groups = name, threads, groups
        self.arrays: list[Array] = []
        self.body: list[Statement] = []
        self._block = self.body
        self.thread = position(Expr("thread", "i32"), threads)
        # Never known to be 0, or a small launch would need a kernel of its own.
        self.group = position(Expr("group", "i32"), max(groups, 2))

    def array(self, name: str, dtype: str, space: str, size: int = 0) -> Array:
        """`space` is "read", "write" or "shared"."""
        self.arrays.append(Array(name, dtype, space, size))
        return self.arrays[-1]

    def append(self, statement: Statement) -> None:
        self._block.append(statement)

    def fix(self, value: Expr) -> Expr:
        """`value` as it is at this point."""
        symbol = Expr("symbol", value.dtype)
        self.append(Statement("fix", (value,), symbol))
        return symbol

    def store(self, array: Array, index: Index, values: Sequence[Expr]) -> None:
        """As many adjacent values as the array is wide."""
        stored = tuple(value.to(array.stored) for value in values)
        self.append(Statement("store", stored, (array, index)))

    def barrier(self) -> None:
        self.append(Statement("barrier"))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self._nested(Statement("if", (condition,))):
            yield

    @contextmanager
    def loop(self, start: Expr, end: Expr, step: int = 1) -> Iterator[Expr]:
        counter = Variable(self, start)
        with self._nested(Statement("while", (end,), counter.symbol)):
            current = counter.get()
            yield current
            counter.set(current + literal(step, "i32"))

    @contextmanager
    def _nested(self, statement: Statement) -> Iterator[None]:
        outer = self._block
        outer.append(statement)
        self._block = statement.body
        yield
        self._block = outer
