"""Launches for the ops whose kernels are generated: maps, views, gathers and reductions."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from trueno.core.dtypes import DTYPES
from trueno.core.errors import OutOfMemoryError
from trueno.core.expr import Index, unflatten
from trueno.graph.node import TensorNode
from trueno.graph.op import Indexed, Op, Reduction, State
from trueno.graph.passes.chains import MAX_OPERANDS, steps_of
from trueno.kernels.ir.generate import Chain, Stage, is_adjacent, map_kernel, write_reduction
from trueno.kernels.ir.kernel import Kernel
from trueno.kernels.ir.printers import PRINTERS
from trueno.kernels.lowering.part import Lower, Part
from trueno.kernels.templates import Shader
from trueno.runtime.buffer import Buffer
from trueno.runtime.driver import Builtin
from trueno.runtime.recorder import Recorder

_MOST_VALUES = 2**31 - 2**10


@dataclass(frozen=True)
class Generated(Builtin):
    text: str
    features: frozenset[str] = frozenset()

    def for_launch(
        self, features: frozenset[str], params: Mapping[str, int | float]
    ) -> "Generated":
        return replace(self, features=features)

    def source(self, language: str) -> str:
        if language != "cuda":
            return self.text
        # It defines the function that every printed kernel calls first.
        prelude = Shader.of("include/dependent_launch", self.threads, FEATURES=self.features)
        return prelude.source(language) + self.text


def launch(
    recorder: Recorder, kernel: Kernel, buffers: Mapping[str, Buffer], iterations: int = 0
) -> None:
    printer = PRINTERS[recorder.language](recorder.check)
    printed = printer.kernel(kernel)
    recorder.launch(
        Generated(kernel.name, kernel.threads, printed.text),
        kernel.groups,
        {**buffers, "fault": recorder.fault if printer.reports else None},
        printed.params,
        iterations=iterations,
    )


class GeneratedKernels(Part):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {Indexed: self._map, Reduction: self._reduce}

    def supports(self, node: TensorNode) -> bool:
        return len(node.inputs) <= MAX_OPERANDS

    def _map(self, node: TensorNode, out: Buffer, *inputs: Buffer) -> None:
        steps, operands = chain_of(self.recorder, node, inputs)
        kernel, chain = map_kernel(steps, operands)
        bound = {name: operands[index] for name, index in chain.buffers.items()}
        launch(self.recorder, kernel, {**bound, "out": out})

    def _reduce(self, node: TensorNode, out: Buffer, *inputs: Buffer) -> None:
        steps, operands = chain_of(self.recorder, node, inputs)
        op: Reduction = node.operation
        specs = Chain(Kernel("", 1, 1), steps, operands).inputs
        window, start = op.window(*specs), op.start(specs[0].dtype)
        length = math.prod(window)
        stage = Stage(node.size, length, is_adjacent(steps, operands, window))
        check_count(node, max(stage.threads, length + stage.span))
        kernel = stage.kernel()
        chain = Chain(kernel, steps, operands)

        def term(result: Index, step: Index) -> State:
            return op.term(unflatten(result, node.shape), unflatten(step, window), *chain.inputs)

        def finish(state: State) -> State:
            return state if stage.chunks > 1 else (op.finish(state, length, node.dtype),)

        write_reduction(kernel, stage, op, start, term, finish)
        bound = {name: operands[index] for name, index in chain.buffers.items()}
        while stage.chunks > 1:
            parts = [self.recorder.scratch((node.size, stage.chunks), x.dtype) for x in start]
            launch(self.recorder, kernel, bound | {f"out{n}": x for n, x in enumerate(parts)})
            stage = Stage(node.size, stage.chunks, adjacent=True)
            kernel, bound = stage.kernel(), {f"in{n}": x for n, x in enumerate(parts)}
            _write_later_stage(kernel, stage, op, start, finish)
        launch(self.recorder, kernel, bound | {"out0": out})


def chain_of(
    recorder: Recorder, node: TensorNode, inputs: Sequence[Buffer]
) -> tuple[Sequence[TensorNode], dict[int, Buffer]]:
    """The steps of a node with a generated kernel, and what they read."""
    for step in steps_of(node):
        check_count(step, step.size)
    if node.fused:
        return steps_of(node), {i: recorder.buffer(i) for i in node.fused.operands}
    # A subclass may have passed buffers of its own.
    return [replace(node, inputs=tuple(range(len(inputs))))], dict(enumerate(inputs))


def _write_later_stage(
    kernel: Kernel, stage: Stage, op: Reduction, start: State, finish: Callable[[State], State]
) -> None:
    parts = [kernel.array(f"in{n}", part.dtype, "read") for n, part in enumerate(start)]

    def term(result: Index, step: Index) -> State:
        return tuple(part[result * stage.length + step] for part in parts)

    write_reduction(kernel, stage, op, start, term, finish)


def check_count(node: TensorNode, count: int) -> None:
    if count > _MOST_VALUES:
        raise OutOfMemoryError(
            f"{node!r}, of {DTYPES[node.dtype].stored.size * node.size:,} bytes, "
            f"works through {count:,} values; a kernel counts to {_MOST_VALUES:,}"
        )
