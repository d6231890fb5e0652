"""The kernels of maps, views, gathers and reductions, from what their records say of one value."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from trueno.backends.cpu.kernels.part import NativePart, driver_of
from trueno.backends.cpu.kernels.reductions import LONGEST_CHUNK, Finish, ReductionStage, Term
from trueno.backends.cpu.kernels.vectors import RowWalk, new_symbol, store_result
from trueno.backends.cpu.llvm.code import KEPT_VARIANTS, Code, Routine
from trueno.backends.cpu.llvm.printer import Parameters, Printer
from trueno.core.expr import Expr, Index, position, unflatten
from trueno.core.symbols import has_sizes
from trueno.graph.node import TensorNode
from trueno.graph.op import Indexed, Op, Reduction, State
from trueno.graph.value import Result
from trueno.kernels.ir.generate import Chain, is_adjacent
from trueno.kernels.ir.kernel import Kernel
from trueno.kernels.lowering.generated import chain_of, check_count
from trueno.kernels.lowering.part import Lower
from trueno.runtime.buffer import Buffer

#: An op with more inputs is decomposed, which bounds the time to compile a kernel.
_MOST_INPUTS = 64
#: A reduction of few ops waits for its one running total. Over long runs it takes vectors of
#: several registers, whose totals advance side by side.
_WIDE_LANES, _MOST_WIDE_OPS, _SHORTEST_WIDE_RUN = 32, 3, 512


@dataclass(frozen=True)
class _FusedSteps:
    """The nodes that share a kernel, and the shapes and dtypes of what they read, by node."""

    steps: Sequence[TensorNode]
    operands: Mapping[int, Result]

    @classmethod
    def of(cls, steps: Sequence[TensorNode], buffers: Mapping[int, Buffer]) -> "_FusedSteps":
        return cls(steps, {index: Result(x.shape, x.dtype) for index, x in buffers.items()})

    @property
    def has_symbols(self) -> bool:
        attributes = [
            list(vars(step.operation).values()) for step in self.steps if not step.is_leaf
        ]
        shapes = [x.shape for x in self.steps] + [x.shape for x in self.operands.values()]
        return has_sizes([attributes, shapes])

    def new_chain(self) -> Chain:
        """A chain notes what is read through it. Its `Kernel` only names the arrays."""
        return Chain(Kernel("", 1, 1), self.steps, self.operands)

    def walk(self, lanes: int, compute: Callable[[Chain, Index], object]) -> RowWalk:
        """`compute` reads through a chain what the result at a flat place needs."""

        def reads(place: Index) -> list[Index]:
            chain = self.new_chain()
            compute(chain, place)
            return [index for indices in chain.reads.values() for index in indices]

        return RowWalk.choose(self.steps[-1].shape, lanes, reads)

    def identity(self) -> Hashable:
        """Equal for steps that compute the same, wherever they stand in a graph."""
        indices = [*self.operands, *(step.index for step in self.steps)]
        numbers = {index: number for number, index in enumerate(indices)}

        def described(step: TensorNode) -> Hashable:
            scalar = step.value.tobytes() if isinstance(step.value, np.ndarray) else None
            inputs = tuple(numbers[index] for index in step.inputs)
            # Attributes go by their text too, since 0.0 == -0.0.
            return step.operation, repr(step.operation), scalar, step.shape, step.dtype, inputs

        return (*self.operands.values(), *map(described, self.steps))


class _WrittenMap(NamedTuple):
    kernel: Routine
    walk: RowWalk
    numbers: Mapping[str, float]
    #: For each buffer that it reads, the place among the operands.
    reads: Mapping[str, int]


class GeneratedKernels(NativePart):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {Indexed: self._map, Reduction: self._reduce}

    def supports(self, node: TensorNode) -> bool:
        return len(node.inputs) <= _MOST_INPUTS

    def _map(self, node: TensorNode, out: Buffer, *inputs: Buffer) -> None:
        steps, operands = chain_of(self.recorder, node, inputs)
        fused = _FusedSteps.of(steps, operands)
        written = self._write_map(fused) if fused.has_symbols else self._recent_map(fused)
        buffers = list(operands.values())
        read = {name: buffers[place] for name, place in written.reads.items()}
        self.launch(
            written.kernel,
            {**read, "out": out, **written.numbers},
            tasks=written.walk.tasks,
            task_values=written.walk.task_values,
        )

    def _recent_map(self, fused: _FusedSteps) -> _WrittenMap:
        """Writing a kernel takes milliseconds, and a network's layers and steps repeat theirs."""
        recent, identity = driver_of(self.recorder.executor).maps, fused.identity()
        written: _WrittenMap = recent.pop(identity, None) or self._write_map(fused)
        if "fault" not in written.kernel.slots:  # The numbers of checks belong to one recording.
            recent[identity] = written
            if len(recent) > KEPT_VARIANTS:
                del recent[next(iter(recent))]
        return written

    def _write_map(self, fused: _FusedSteps) -> _WrittenMap:
        node = fused.steps[-1]
        op: Indexed = node.operation

        def element(chain: Chain, place: Index) -> Expr:
            return op.element(unflatten(place, node.shape), *chain.inputs)

        walk, chain = fused.walk(self.processor.lanes, element), fused.new_chain()
        code = Code("elementwise", self.processor)
        parameters = Parameters(code, self.recorder.check)
        for task in code.tasks():
            for vector in walk.vectors(parameters, task):
                printer = Printer(code, vector.known, parameters, vector.ramp)
                result = element(chain, vector.place)
                store_result(code, "out", vector.first, printer, result, vector.count, node.dtype)
        reads = {name: list(fused.operands).index(index) for name, index in chain.buffers.items()}
        return _WrittenMap(code.finish(), walk, parameters.values, reads)

    def _reduce(self, node: TensorNode, out: Buffer, *inputs: Buffer) -> None:
        op: Reduction = node.operation
        nodes, operands = chain_of(self.recorder, node, inputs)
        fused = _FusedSteps.of(nodes, operands)
        chain = fused.new_chain()
        window, start = op.window(*chain.inputs), op.start(chain.inputs[0].dtype)
        steps = math.prod(window)
        check_count(node, steps + LONGEST_CHUNK)

        def term_of(chain: Chain, place: Index, step: Index) -> State:
            return op.term(unflatten(place, node.shape), unflatten(step, window), *chain.inputs)

        def finish(state: State) -> State:
            return (op.finish(state, steps, node.dtype),)

        walk = None
        if steps < self.processor.lanes or not is_adjacent(nodes, operands, window):
            any_step = position(new_symbol(), steps)
            walk = fused.walk(
                self.processor.lanes, lambda chain, place: term_of(chain, place, any_step)
            )
        stage = ReductionStage(op, start, node.size, steps, walk)

        # The first stage reads the operands, and each later one what the last has stored.
        parameters = self._write_stage(stage, partial(term_of, chain), finish, len(nodes))
        read = {name: operands[index] for name, index in chain.buffers.items()}
        stored = self._launch_stage(stage, parameters, read, out)
        while stage.chunks > 1:
            stage, term = stage.following()
            parameters = self._write_stage(stage, term, finish, ops=1)
            states = {f"in{n}": part for n, part in enumerate(stored)}
            stored = self._launch_stage(stage, parameters, states, out)

    def _write_stage(
        self, stage: ReductionStage, term: Term, finish: Finish, ops: int
    ) -> Parameters:
        """Only the last stage finishes its states."""
        run = stage.walk.width if stage.walk else stage.steps
        is_wide = len(stage.start) == 1 and ops <= _MOST_WIDE_OPS and run >= _SHORTEST_WIDE_RUN
        code = Code("reduce", self.processor, _WIDE_LANES if is_wide else None)
        parameters = Parameters(code, self.recorder.check)
        stage.write(parameters, term, finish if stage.chunks == 1 else lambda state: state)
        return parameters

    def _launch_stage(
        self, stage: ReductionStage, written: Parameters, inputs: Mapping[str, Buffer], out: Buffer
    ) -> list[Buffer]:
        """Gives what it stores: the parts of its states, or `out` if it is the last."""
        stored = [out]
        if stage.chunks > 1:
            shape = (stage.chunks * stage.results,)
            stored = [self.recorder.scratch(shape, part.dtype) for part in stage.start]
        outs = {f"out{n}": buffer for n, buffer in enumerate(stored)}
        self.launch(
            written.code.finish(),
            {**inputs, **outs, **written.values},
            tasks=stage.tasks,
            task_values=stage.task_values,
        )
        return stored
