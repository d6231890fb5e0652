"""`Code`: a routine as it is being written, with its inputs, loops and branches.

Python runs once and writes the routine. So a Python `for` or `if` is unrolled or decided now, while
`code.range`, `code.repeat` and `code.when` become loops and branches of the routine:

    code = Code("double", processor)
    for task in code.tasks():
        code.buffer("out")[task] = 2 * code.buffer("x")[task]
    routine = code.finish()

A *kernel* is a routine `void (slots, first, end, workspace)`, which does the tasks from `first` up
to `end`. Each slot is 64 bits: the address of a buffer or of another routine, or a number. Asking
for one by name, as with `code.buffer("x")`, adds it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.llvm.values import (
    BITS,
    Integer,
    Number,
    Pointer,
    Value,
    Writer,
    lowest,
    spelled,
)
from trueno.core.numbers import round_up
from trueno.runtime.driver import Builtin

LINE_BYTES = 64
#: What each thread has for `Code.local`. Threads' stacks may be far smaller.
WORKSPACE_BYTES = 2**20
#: Every allocation has this much more, so a vector may be loaded wherever its first lane may.
SLACK_BYTES = 256
#: For a function that writes kernels from a user's formulas, of which there is no end.
KEPT_VARIANTS = 256


@dataclass(frozen=True)
class Routine(Builtin):
    text: str
    #: What each slot takes: the buffer or parameter of that name, or a routine.
    slots: tuple["str | Routine", ...]

    def source(self, language: str) -> str:
        return self.text


class Variable:
    """A value that changes in a loop or a branch. LLVM keeps it in registers."""

    def __init__(self, pointer: Pointer, first: Value) -> None:
        self._pointer, self._lanes = pointer, first.lanes
        self.value = first

    @property
    def value(self) -> Value:
        return self._pointer.load(self._lanes)

    @value.setter
    def value(self, number: Number) -> None:
        pointer = self._pointer
        pointer[0] = pointer.address.writer.number(number, pointer.kind, self._lanes)


class Code(Writer):
    def __init__(self, name: str, processor: Processor, lanes: int | None = None) -> None:
        """Its vectors have `lanes`, by default those of one register."""
        super().__init__()
        self.name, self.processor, self.lanes = name, processor, lanes or processor.lanes
        self._signature = ["ptr noalias %slots", "i64 %first", "i64 %end", "ptr noalias %workspace"]
        #: The instructions that run once, before all others.
        self._entry: list[str] = []
        self._slots: dict[str | Routine, Value] = {}
        self._workspace_bytes = 0

    def finish(self) -> Routine:
        head = f"define void @run({', '.join(self._signature)}) nounwind {{"
        text = "\n".join([*self.declarations, head, *self._entry, *self.lines, "ret void", "}"])
        return Routine(self.name, 1, text, tuple(self._slots))

    def buffer(self, name: str, kind: str = "f32") -> Pointer:
        return Pointer(self._slot(name, "ptr"), kind)

    def integer(self, name: str) -> Value:
        return self._slot(name, "i64")

    def real(self, name: str) -> Value:
        """Its parameter must be a Python float."""
        return self._slot(name, "f64").to("f32")

    def arguments(self, *kinds: str) -> list[Any]:
        """Makes it a routine for others to `call`. "*f32" is a pointer that overlaps no other."""
        types = ["ptr noalias" if kind[0] == "*" else spelled(kind) for kind in kinds]
        self._signature = [f"{each} %a{n}" for n, each in enumerate(types)]
        arguments: list[Pointer | Value] = []
        for n, kind in enumerate(kinds):
            if kind[0] == "*":
                arguments.append(Pointer(Value(self, f"%a{n}", "ptr"), kind[1:]))
            else:
                arguments.append(Value(self, f"%a{n}", kind))
        return arguments

    def call(self, target: Routine | Value, *arguments: Pointer | Integer) -> None:
        """A routine is compiled once, whoever calls it. Integers are passed as i64."""
        address = self._slot(target, "ptr") if isinstance(target, Routine) else target
        given = [x.address if isinstance(x, Pointer) else self.number(x, "i64") for x in arguments]
        self.lines.append(f"call void {address.text}({', '.join(map(str, given))})")

    def local(self, kind: str, count: int) -> Pointer:
        """An array that belongs to this thread alone."""
        offset = self._workspace_bytes
        self._workspace_bytes += round_up(count * BITS[kind] // 8 + SLACK_BYTES, LINE_BYTES)
        assert self._workspace_bytes <= WORKSPACE_BYTES
        return (Pointer(Value(self, "%workspace", "ptr"), "i8") + offset).of(kind)

    def table(self, values: NDArray[Any], kind: str) -> Pointer:
        """A constant array within the routine."""
        name, data = "@" + self.fresh(), "".join(f"\\{byte:02x}" for byte in values.tobytes())
        text = f'{name} = private constant [{values.nbytes} x i8] c"{data}", align {LINE_BYTES}'
        self.declarations[text] = None
        return Pointer(Value(self, name, "ptr"), kind)

    def variable(self, first: Number, kind: str = "f32", lanes: int = 1) -> Variable:
        """Of the type of `first`, if that has one."""
        value = first if isinstance(first, Value) else self.number(first, kind, lanes)
        name = "%" + self.fresh()
        self._entry.append(f"{name} = alloca {value.type}")
        return Variable(Pointer(Value(self, name, "ptr"), value.kind), value)

    def tasks(self) -> Iterator[Value]:
        """A loop over the tasks that this call of the kernel has."""
        return self.range(Value(self, "%first", "i64"), Value(self, "%end", "i64"))

    def range(self, start: Integer, end: Integer, step: Integer = 1) -> Iterator[Value]:
        """A loop of the routine. The Python loop over it runs once, and writes its body."""
        counter = self.variable(self.number(start, "i64"))
        with self.repeat(lambda: counter.value < end):
            current = counter.value
            yield current
            counter.value = current + step

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A `while` loop."""
        top, body, after = self.fresh(), self.fresh(), self.fresh()
        self.lines += [f"br label %{top}", f"{top}:"]
        holds = condition()
        self.lines += [f"br {holds}, label %{body}, label %{after}", f"{body}:"]
        yield
        self.lines += [f"br label %{top}", f"{after}:"]

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """An `if`. Only a `Variable` or memory carries a value out of it."""
        body, after = self.fresh(), self.fresh()
        self.lines += [f"br {condition}, label %{body}, label %{after}", f"{body}:"]
        yield
        self.lines += [f"br label %{after}", f"{after}:"]

    def store(self, target: Pointer, value: Value, count: Integer) -> None:
        """The first `count` lanes, which may be more than there are."""
        is_whole = self.number(count, "i64") >= value.lanes
        with self.when(is_whole):
            target[0] = value
        with self.when(~is_whole):
            if self.processor.has_masked_store and value.lanes > 1:
                name, mask = f"masked.store.{value.suffix}.p0", self.first_lanes(count, value.lanes)
                self.intrinsic(name, "void", 1, value, target.address, mask)
            else:
                # A loop is far less code than LLVM's branch for each lane.
                spilled = self.local(value.kind, value.lanes)
                spilled[0] = value
                for lane in self.range(0, count):
                    target[lane] = spilled[lane]

    def first_lanes(self, count: Integer, lanes: int) -> Value:
        """A mask of the first `count` of `lanes`."""
        return self.ramp(lanes) < self.number(count, "i64").min(lanes).to("i32")

    def report(self, failed: Value, check: Integer, value: Value) -> None:
        """Fail the run if any lane has `failed`, with the `value` there."""
        with self.when(failed.any()):
            wrong = failed.where(value.to("i32"), lowest("i32")).largest()
            # One store, so that the check and the value come from the same thread.
            self.buffer("fault", "i64")[0] = (wrong.to("i64") << 32) | check

    def _slot(self, key: str | Routine, kind: str) -> Value:
        if key not in self._slots:
            name = "%" + self.fresh()
            self._entry.append(f"{name}.at = getelementptr i64, ptr %slots, i64 {len(self._slots)}")
            self._entry.append(f"{name} = load {spelled(kind)}, ptr {name}.at")
            self._slots[key] = Value(self, name, kind)
        return self._slots[key]


def total(values: Sequence[Value]) -> Value:
    return sum(values[1:], values[0])
