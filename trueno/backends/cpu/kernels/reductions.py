"""One stage of a generated reduction.

A stage cuts the steps into chunks, and stores a state for each result and chunk. If there are
several chunks, another stage reduces those states. The lanes of a vector are either steps of one
result, where those are adjacent in memory, or else adjacent results.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trueno.backends.cpu.kernels.vectors import RowWalk, new_symbol, store_result
from trueno.backends.cpu.llvm.printer import Parameters, Printer, Ramp
from trueno.backends.cpu.llvm.values import Value
from trueno.core.expr import Expr, Index, flatten, position
from trueno.core.numbers import ceil_div
from trueno.graph.op import Reduction, State
from trueno.kernels.ir.kernel import Array

#: The steps of a chunk, when they are the lanes. So few keep a float32 sum accurate.
LONGEST_CHUNK = 4096
#: When results are the lanes, each step is a stream from memory, and a processor follows this many.
_STREAMS = 16
#: But up to this many steps, a second stage would cost more.
_STEPS_WITHOUT_CHUNKS = 256

#: From the flat place in the result, and the step.
Term = Callable[[Index, Index], State]
#: From the state after a chunk, what is stored.
Finish = Callable[[State], State]


@dataclass(frozen=True)
class ReductionStage:
    op: Reduction
    start: State
    results: int
    steps: int
    #: Through the results, if those are the lanes.
    walk: RowWalk | None

    @property
    def chunk_steps(self) -> int:
        if self.walk is None:
            return LONGEST_CHUNK
        return _STEPS_WITHOUT_CHUNKS if self.steps <= _STEPS_WITHOUT_CHUNKS else _STREAMS

    @property
    def chunks(self) -> int:
        return max(1, ceil_div(self.steps, self.chunk_steps))

    @property
    def tasks(self) -> int:
        return self.chunks * (self.walk.tasks if self.walk else self.results)

    @property
    def task_values(self) -> int:
        return min(self.steps, self.chunk_steps) * (self.walk.task_values if self.walk else 1)

    def following(self) -> "tuple[ReductionStage, Term]":
        """The stage that reduces this one's states, and how it reads them from `in0` and on."""
        parts = [Array(f"in{n}", part.dtype, "read") for n, part in enumerate(self.start)]

        def term(place: Index, chunk: Index) -> State:
            if self.walk:
                at = flatten((chunk, place), (self.chunks, self.results))
            else:
                at = flatten((place, chunk), (self.results, self.chunks))
            return tuple(part[at] for part in parts)

        walk = RowWalk(self.results, self.results) if self.walk else None
        return ReductionStage(self.op, self.start, self.results, self.chunks, walk), term

    def write(self, parameters: Parameters, term: Term, finish: Finish) -> None:
        for task in parameters.code.tasks():
            if self.walk:
                self._with_results_as_lanes(parameters, task, self.walk, term, finish)
            else:
                self._with_steps_as_lanes(parameters, task, term, finish)

    def _steps_of(self, parameters: Parameters, chunk: Value) -> tuple[Value, Value]:
        chunk_steps = parameters(self.chunk_steps)
        first = chunk * chunk_steps
        return first, (first + chunk_steps).min(parameters(self.steps))

    def _with_steps_as_lanes(
        self, parameters: Parameters, task: Value, term: Term, finish: Finish
    ) -> None:
        """A task is a chunk of one result."""
        code, chunks = parameters.code, parameters(self.chunks)
        result, step = new_symbol(), new_symbol()
        known = {result: (task // chunks).to("i32")}
        first, end = self._steps_of(parameters, task % chunks)
        terms = term(position(result, self.results), position(step, self.steps))
        state = _LaneStates(parameters, self)
        for at in code.range(first, end, code.lanes):
            active = code.first_lanes(end - at, code.lanes)
            printer = Printer(code, known, parameters, Ramp(step, at, active))
            state.absorb([printer(part) for part in terms], active)
        state.store(state.across_lanes(), finish, task, None)

    def _with_results_as_lanes(
        self, parameters: Parameters, task: Value, walk: RowWalk, term: Term, finish: Finish
    ) -> None:
        """A task is a chunk of a piece of a row of results."""
        code, step, pieces = parameters.code, new_symbol(), parameters(walk.tasks)
        chunk = task // pieces
        first, end = self._steps_of(parameters, chunk)
        for vector in walk.vectors(parameters, task % pieces):
            terms = term(vector.place, position(step, self.steps))
            state = _LaneStates(parameters, self)
            for at in code.range(first, end):
                known = {**vector.known, step: at.to("i32")}
                printer = Printer(code, known, parameters, vector.ramp)
                state.absorb([printer(part) for part in terms], vector.ramp.active)
            place = chunk * parameters(self.results) + vector.first
            state.store(state.values, finish, place, vector.count)


class _LaneStates:
    """A reduction's state in each lane: a vector for each part of the state."""

    def __init__(self, parameters: Parameters, stage: ReductionStage) -> None:
        self._parameters, self._code, self._stage = parameters, parameters.code, stage
        printer, lanes = Printer(self._code, {}, parameters), self._code.lanes
        self._parts = [self._code.variable(printer(part).splat(lanes)) for part in stage.start]

    @property
    def values(self) -> list[Value]:
        return [part.value for part in self._parts]

    def absorb(self, terms: Sequence[Value], active: Value) -> None:
        for part, value in zip(self._parts, self._combined(self.values, terms), strict=True):
            part.value = active.where(value, part.value)

    def across_lanes(self) -> list[Value]:
        """One state, from combining the halves of the vectors again and again."""
        values = self.values
        while values[0].lanes > 1:
            halves = [part.split(part.lanes // 2) for part in values]
            values = self._combined([low for low, _ in halves], [high for _, high in halves])
        return values

    def store(
        self, values: Sequence[Value], finish: Finish, at: Value, count: Value | None
    ) -> None:
        state = self._symbols()
        printer = Printer(self._code, dict(zip(state, values, strict=True)), self._parameters)
        for n, result in enumerate(finish(state)):
            store_result(self._code, f"out{n}", at, printer, result, count)

    def _symbols(self) -> State:
        return tuple(Expr("symbol", part.dtype) for part in self._stage.start)

    def _combined(self, a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
        first, second = self._symbols(), self._symbols()
        known = dict(zip((*first, *second), (*a, *b), strict=True))
        printer = Printer(self._code, known, self._parameters)
        return [printer(part) for part in self._stage.op.combine(first, second)]
