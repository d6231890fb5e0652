"""The kernels of maps, views, gathers and reductions, from what their records say of one value."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from trueno.backends.cpu.kernels.part import NativePart
from trueno.backends.cpu.kernels.reductions import LONGEST_CHUNK, Finish, ReductionStage, Term
from trueno.backends.cpu.kernels.vectors import RowWalk, new_symbol, store_result
from trueno.backends.cpu.llvm.code import Code
from trueno.backends.cpu.llvm.printer import Parameters, Printer
from trueno.graph.expr import Expr, Index, position, unflatten
from trueno.graph.node import TensorNode
from trueno.graph.op import Indexed, Op, Reduction, State
from trueno.kernels.ir.generate import Chain, is_adjacent
from trueno.kernels.ir.kernel import Kernel
from trueno.kernels.lowering.generated import chain_of, check_count
from trueno.kernels.lowering.part import Lower
from trueno.runtime.buffer import Buffer

#: An op with more inputs is decomposed, which bounds the time to compile a kernel.
_MOST_INPUTS = 64


@dataclass(frozen=True)
class _FusedSteps:
    """The nodes that share a kernel, and the buffers that they read, by node."""

    steps: Sequence[TensorNode]
    operands: Mapping[int, Buffer]

    def new_chain(self) -> Chain:
        """A chain notes what is read through it. Its `Kernel` only names the arrays."""
        return Chain(Kernel("", 1, 1), self.steps, self.operands)

    def buffers_read(self, chain: Chain) -> dict[str, Buffer]:
        return {name: self.operands[index] for name, index in chain.buffers.items()}


class GeneratedKernels(NativePart):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {Indexed: self._map, Reduction: self._reduce}

    def supports(self, node: TensorNode) -> bool:
        return len(node.inputs) <= _MOST_INPUTS

    def _map(self, node: TensorNode, out: Buffer, *inputs: Buffer) -> None:
        op: Indexed = node.operation
        fused = _FusedSteps(*chain_of(self.recorder, node, inputs))

        def element(chain: Chain, place: Index) -> Expr:
            return op.element(unflatten(place, node.shape), *chain.inputs)

        walk, chain = self._walk(node, fused, element), fused.new_chain()
        code = Code("elementwise", self.processor)
        parameters = Parameters(code, self.recorder.check)
        for task in code.tasks():
            for vector in walk.vectors(parameters, task):
                printer = Printer(code, vector.known, parameters, vector.ramp)
                result = element(chain, vector.place)
                store_result(code, "out", vector.first, printer, result, vector.count, node.dtype)
        arguments = {**fused.buffers_read(chain), "out": out, **parameters.values}
        self.launch(code.finish(), arguments, tasks=walk.tasks, task_values=walk.task_values)

    def _reduce(self, node: TensorNode, out: Buffer, *inputs: Buffer) -> None:
        op: Reduction = node.operation
        fused = _FusedSteps(*chain_of(self.recorder, node, inputs))
        chain = fused.new_chain()
        window, start = op.window(*chain.inputs), op.start(chain.inputs[0].dtype)
        steps = math.prod(window)
        check_count(node, steps + LONGEST_CHUNK)

        def term_of(chain: Chain, place: Index, step: Index) -> State:
            return op.term(unflatten(place, node.shape), unflatten(step, window), *chain.inputs)

        def finish(state: State) -> State:
            return (op.finish(state, steps, node.dtype),)

        walk = None
        if steps < self.processor.lanes or not is_adjacent(fused.steps, fused.operands, window):
            any_step = position(new_symbol(), steps)
            walk = self._walk(node, fused, lambda chain, place: term_of(chain, place, any_step))
        stage = ReductionStage(op, start, node.size, steps, walk)

        # The first stage reads the operands, and each later one what the last has stored.
        parameters = self._write_stage(stage, partial(term_of, chain), finish)
        stored = self._launch_stage(stage, parameters, fused.buffers_read(chain), out)
        while stage.chunks > 1:
            stage, term = stage.following()
            parameters = self._write_stage(stage, term, finish)
            states = {f"in{n}": part for n, part in enumerate(stored)}
            stored = self._launch_stage(stage, parameters, states, out)

    def _walk(
        self, node: TensorNode, fused: _FusedSteps, compute: Callable[[Chain, Index], object]
    ) -> RowWalk:
        """`compute` reads through a chain what the result at a flat place needs."""

        def reads(place: Index) -> list[Index]:
            chain = fused.new_chain()
            compute(chain, place)
            return [index for indices in chain.reads.values() for index in indices]

        return RowWalk.choose(node.shape, self.processor.lanes, reads)

    def _write_stage(self, stage: ReductionStage, term: Term, finish: Finish) -> Parameters:
        """Only the last stage finishes its states."""
        parameters = Parameters(Code("reduce", self.processor), self.recorder.check)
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
