"""The kernels of maps, views, gathers and reductions, from what their records say of one value.

A result is cut into rows within which no position needs a division, and a vector is a piece of a
row. A reduction whose terms are adjacent in memory has its steps in the lanes instead.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from trueno.backends.cpu.kernels.part import NativePart
from trueno.backends.cpu.llvm.code import Code
from trueno.backends.cpu.llvm.printer import Parameters, Printer
from trueno.backends.cpu.llvm.values import Value
from trueno.core.dtypes import DTYPES
from trueno.core.numbers import ceil_div
from trueno.graph.expr import Digit, Expr, Index, flatten, position, unflatten
from trueno.graph.node import TensorNode
from trueno.graph.op import Indexed, Op, Reduction, State
from trueno.kernels.ir.generate import Chain, is_adjacent
from trueno.kernels.ir.kernel import Array, Kernel
from trueno.kernels.lowering.generated import chain_of, check_count
from trueno.kernels.lowering.part import Lower
from trueno.quant.host import Shape
from trueno.runtime.buffer import Buffer

#: The most values of a row in one task.
_PIECE = 2048
#: The steps of one stage of a reduction, when they are in the lanes and when results are. The
#: first keeps sums accurate, and the second is as many streams as a processor follows.
_SPAN_ALONG, _SPAN_ACROSS = 4096, 32
_ONE_STAGE = 256

#: From the flat place in the result, and the step.
Term = Callable[[Index, Index], State]


@dataclass(frozen=True)
class _Vector:
    """The results from `first` on, of which `count` or more exist."""

    place: Index
    first: Value
    count: Value
    known: dict[Expr, Value]
    ramp: tuple[Expr, Value, Value]


class GeneratedKernels(NativePart):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {Indexed: self._map, Reduction: self._reduce}

    def supports(self, node: TensorNode) -> bool:
        return len(node.inputs) <= 64

    def _map(self, node: TensorNode, out: Buffer, *inputs: Buffer) -> None:
        steps, operands = chain_of(self.recorder, node, inputs)

        def element(chain: Chain, place: Index) -> Expr:
            return node.operation.element(unflatten(place, node.shape), *chain.inputs)  # type: ignore[no-any-return]

        width = self._row_width(
            node.shape, lambda: Chain(Kernel("", 1, 1), steps, operands), element
        )
        chain, numbers = Chain(Kernel("", 1, 1), steps, operands), self._begin("elementwise")
        for vector in _vectors(numbers, node.size, width):
            printer = Printer(numbers.code, vector.known, numbers, vector.ramp)
            _store(
                numbers.code,
                "out0",
                vector.first,
                printer,
                element(chain, vector.place),
                vector.count,
            )
        bound = {name: operands[index] for name, index in chain.buffers.items()}
        tasks = node.size // width * ceil_div(width, _PIECE)
        self._finish(numbers, tasks, min(width, _PIECE), bound, [out])

    def _reduce(self, node: TensorNode, out: Buffer, *inputs: Buffer) -> None:
        steps, operands = chain_of(self.recorder, node, inputs)
        op: Reduction = node.operation
        chain = Chain(Kernel("", 1, 1), steps, operands)
        window, start = op.window(*chain.inputs), op.start(chain.inputs[0].dtype)
        length = math.prod(window)
        check_count(node, length + _SPAN_ALONG)

        def term_of(chain: Chain, place: Index, step: Index) -> State:
            return op.term(unflatten(place, node.shape), unflatten(step, window), *chain.inputs)

        def finish(state: State) -> State:
            return (op.finish(state, length, node.dtype),)

        width = None
        if length < self.processor.lanes or not is_adjacent(steps, operands, window):
            step = position(Expr("symbol", "i32"), length)
            width = self._row_width(
                node.shape,
                lambda: Chain(Kernel("", 1, 1), steps, operands),
                lambda chain, place: term_of(chain, place, step),
            )
        stage = _Stage(op, start, node.size, length, width)
        term: Term = lambda place, step: term_of(chain, place, step)  # noqa: E731
        bound: dict[str, Buffer] | None = None
        while True:
            numbers, is_last = self._begin("reduce"), stage.chunks == 1
            stage.write(numbers, term, finish if is_last else lambda state: state)
            if bound is None:
                bound = {name: operands[index] for name, index in chain.buffers.items()}
            parts = [self.recorder.scratch((stage.chunks * node.size,), x.dtype) for x in start]
            self._finish(numbers, stage.tasks, stage.work, bound, [out] if is_last else parts)
            if is_last:
                return
            bound, term = {f"in{n}": part for n, part in enumerate(parts)}, stage.later_term()
            stage = _Stage(op, start, node.size, stage.chunks, width and node.size)

    def _row_width(
        self, shape: Shape, chain_of: Callable[[], Chain], read: Callable[[Chain, Index], object]
    ) -> int:
        """The most last axes that all operands walk evenly. A row should fill a vector, though."""
        size = math.prod(shape)
        widths = sorted({math.prod(shape[axis:]) for axis in range(len(shape))} | {size})[::-1]
        widths = [width for width in widths if 2 * width >= self.processor.lanes] or [size]
        for width in widths[:-1]:
            chain, column = chain_of(), Expr("symbol", "i32")
            read(
                chain,
                position(Expr("symbol", "i32"), size // width) * width + position(column, width),
            )
            if not any(_divides(x, column) for reads in chain.reads.values() for x in reads):
                return width
        return widths[-1]

    def _begin(self, name: str) -> Parameters:
        return Parameters(Code(name, self.processor), self.recorder.check)

    def _finish(
        self,
        numbers: Parameters,
        tasks: int,
        work: int,
        inputs: Mapping[str, Buffer],
        outs: Sequence[Buffer],
    ) -> None:
        buffers = {**inputs, **{f"out{n}": out for n, out in enumerate(outs)}}
        self.launch(numbers.code.finish(), tasks, work, {**buffers, **numbers.values})


def _divides(index: Index, symbol: Expr, within_digit: bool = False) -> bool:
    return any(
        _divides(atom.base, symbol, True)
        if isinstance(atom, Digit)
        else within_digit and atom.expr is symbol
        for atom, _ in index.terms
    )


def _vectors(
    numbers: Parameters, size: int, width: int, task: Value | None = None
) -> Iterator[_Vector]:
    """Those of a task, which is a piece of a row. Without one, of each of the kernel's tasks."""
    code, pieces, length = numbers.code, numbers(ceil_div(width, _PIECE)), numbers(width)
    row, column = Expr("symbol", "i32"), Expr("symbol", "i32")
    place = position(row, size // width) * width + position(column, width)
    for each in code.tasks() if task is None else [task]:
        number, start = (each // pieces, each % pieces * _PIECE) if width > _PIECE else (each, 0)
        for at in code.range(start, length.min(start + _PIECE), code.lanes):
            ramp = column, at, code.first(length - at, code.lanes)
            yield _Vector(place, number * length + at, length - at, {row: number.to("i32")}, ramp)


def _store(
    code: Code, name: str, at: Value, printer: Printer, result: Expr, count: Value | None
) -> None:
    """A vector of which `count` lanes exist, or else a scalar."""
    stored = DTYPES[result.dtype].stored.name
    out, value = code.buffer(name, stored) + at, printer(result.to(stored))
    if count is None:
        out[0] = value
    else:
        code.store(out, value.spread(code.lanes), count)


@dataclass(frozen=True)
class _Stage:
    """`count` results of `length` steps. It stores a state for each chunk of the steps."""

    op: Reduction
    start: State
    count: int
    length: int
    #: Of a row of results, if those are the lanes.
    width: int | None

    @property
    def span(self) -> int:
        if self.width is None:
            return _SPAN_ALONG
        return _ONE_STAGE if self.length <= _ONE_STAGE else _SPAN_ACROSS

    @property
    def chunks(self) -> int:
        return max(1, ceil_div(self.length, self.span))

    @property
    def tasks(self) -> int:
        width = self.width or 1
        return self.chunks * (self.count // width) * ceil_div(width, _PIECE)

    @property
    def work(self) -> int:
        return min(self.length, self.span) * min(self.width or 1, _PIECE)

    def later_term(self) -> Term:
        """Reads what it stored, which is in the order that suits its own lanes."""
        parts = [Array(f"in{n}", part.dtype, "read") for n, part in enumerate(self.start)]

        def term(place: Index, step: Index) -> State:
            if self.width is None:
                return tuple(
                    part[flatten((place, step), (self.count, self.chunks))] for part in parts
                )
            return tuple(part[flatten((step, place), (self.chunks, self.count))] for part in parts)

        return term

    def write(self, numbers: Parameters, term: Term, finish: Callable[[State], State]) -> None:
        code, step = numbers.code, Expr("symbol", "i32")
        steps, span, length = position(step, self.length), numbers(self.span), numbers(self.length)
        for task in code.tasks():
            if self.width is None:
                result, chunks = Expr("symbol", "i32"), numbers(self.chunks)
                first, known = task % chunks * span, {result: (task // chunks).to("i32")}
                terms, end = term(position(result, self.count), steps), (first + span).min(length)
                state = _State(numbers, self)
                for at in code.range(first, end, code.lanes):
                    active = code.first(end - at, code.lanes)
                    printer = Printer(code, known, numbers, (step, at, active))
                    state.absorb([printer(part) for part in terms], active)
                state.store(state.across_lanes(), finish, task, None)
                continue
            pieces = numbers(self.tasks // self.chunks)
            chunk, first = task // pieces, task // pieces * span
            for vector in _vectors(numbers, self.count, self.width, task % pieces):
                terms, state = term(vector.place, steps), _State(numbers, self)
                for at in code.range(first, (first + span).min(length)):
                    printer = Printer(
                        code, {**vector.known, step: at.to("i32")}, numbers, vector.ramp
                    )
                    state.absorb([printer(part) for part in terms], vector.ramp[2])
                at = chunk * numbers(self.count) + vector.first
                state.store(state.values, finish, at, vector.count)


class _State:
    """A reduction's state in each lane."""

    def __init__(self, numbers: Parameters, stage: _Stage) -> None:
        self._numbers, self._code, self._stage = numbers, numbers.code, stage
        printer = Printer(self._code, {}, numbers)
        self._parts = [
            self._code.variable(printer(x).spread(self._code.lanes)) for x in stage.start
        ]

    @property
    def values(self) -> list[Value]:
        return [part.value for part in self._parts]

    def absorb(self, terms: Sequence[Value], active: Value) -> None:
        for part, value in zip(self._parts, self._combined(self.values, terms), strict=True):
            part.value = active.where(value, part.value)

    def across_lanes(self) -> list[Value]:
        values = self.values
        while values[0].lanes > 1:
            values = self._combined(*zip(*(x.split(x.lanes // 2) for x in values), strict=True))
        return values

    def store(
        self,
        values: Sequence[Value],
        finish: Callable[[State], State],
        at: Value,
        count: Value | None,
    ) -> None:
        state = self._symbols()
        printer = Printer(self._code, dict(zip(state, values, strict=True)), self._numbers)
        for n, result in enumerate(finish(state)):
            _store(self._code, f"out{n}", at, printer, result, count)

    def _symbols(self) -> State:
        return tuple(Expr("symbol", part.dtype) for part in self._stage.start)

    def _combined(self, a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
        first, second = self._symbols(), self._symbols()
        printer = Printer(
            self._code, dict(zip(first + second, [*a, *b], strict=True)), self._numbers
        )
        return [printer(part) for part in self._stage.op.combine(first, second)]
