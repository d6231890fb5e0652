"""The two generated kernels: a map, in which a thread makes a value or four, and a reduction."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from trueno.core.dtypes import DTYPES, SMALL_TYPES
from trueno.core.expr import (
    Digit,
    Expr,
    Index,
    Place,
    call,
    flatten,
    literal,
    parameter,
    position,
    unflatten,
)
from trueno.core.numbers import ceil_div
from trueno.graph.node import TensorNode
from trueno.graph.op import Reduction, State
from trueno.graph.value import Result, Spec
from trueno.kernels.ir.kernel import Array, Kernel, Variable
from trueno.quant.host import Shape

THREADS = 256


@dataclass
class Source:
    """An `Operand`. It makes each of its values once, however many ops ask for it."""

    shape: Shape
    dtype: str
    make: Callable[[Place], Expr]
    made: dict[Place, Expr] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, at: Place) -> Expr:
        if at not in self.made:
            # Only a choice that is never taken, or a loop of no steps, reads what has no values.
            self.made[at] = self.make(at) if self.size else _scalar(0, self.dtype)
        return self.made[at]


class Chain:
    """Nodes that share a kernel. `inputs` are the operands of the last, which the caller runs."""

    def __init__(
        self, kernel: Kernel, steps: Sequence[TensorNode], operands: Mapping[int, Spec]
    ) -> None:
        #: The node behind each buffer that is read, and the places that are read in it.
        self.buffers: dict[str, int] = {}
        self.reads: dict[Array, list[Index]] = {}
        self._kernel, self._arrays = kernel, dict[int, Array]()
        # Only shapes and dtypes: sources refer back here, and a cycle must not hold a buffer.
        sources = {i: self._loaded(i, Result(x.shape, x.dtype)) for i, x in operands.items()}
        for step in steps[:-1]:
            sources[step.index] = _computed(step, [sources[index] for index in step.inputs])
        self.inputs = [sources[index] for index in steps[-1].inputs]

    def _loaded(self, index: int, spec: Spec) -> Source:
        def load(at: Place) -> Expr:
            if index not in self._arrays:
                name = f"in{len(self._arrays)}"
                self._arrays[index] = self._kernel.array(name, spec.dtype, "read", spec.size)
                self.buffers[name] = index
            array, flat = self._arrays[index], flatten(at, spec.shape)
            self.reads.setdefault(array, []).append(flat)
            return array[flat]

        return Source(spec.shape, spec.dtype, load)


def _scalar(value: float, dtype: str) -> Expr:
    if dtype not in SMALL_TYPES:
        return parameter(value, dtype)
    word = np.array(value, DTYPES[dtype].numpy).view(f"u{DTYPES[dtype].size}")
    return parameter(int(word), "i32")


def _computed(step: TensorNode, inputs: Sequence[Source]) -> Source:
    if isinstance(step.value, np.ndarray):
        scalar = _scalar(step.value.item(), step.dtype)
        return Source(step.shape, step.dtype, lambda at: scalar)
    element = step.operation.element
    return Source(step.shape, step.dtype, lambda at: element(at, *inputs))


def counted(index: Index, count: int) -> tuple[Index, Expr]:
    """`index` as one of `count` items, and the condition under which it is one."""
    value = index.value
    return position(value, count), value < parameter(count, "i32")


def map_kernel(steps: Sequence[TensorNode], operands: Mapping[int, Spec]) -> tuple[Kernel, Chain]:
    """A thread makes four adjacent values if that lets all its accesses take 16 bytes."""
    if steps[-1].dtype in SMALL_TYPES:
        return _packing_kernel(steps, operands)
    sizes = {DTYPES[x.dtype].size for x in (steps[-1], *operands.values())}
    if sizes == {4} and steps[-1].size % 4 == 0:
        kernel, chain = _map_kernel(steps, operands, 4)
        if all(_widen(array, reads) for array, reads in chain.reads.items()):
            return kernel, chain
    return _map_kernel(steps, operands, 1)


def _map_kernel(
    steps: Sequence[TensorNode], operands: Mapping[int, Spec], width: int
) -> tuple[Kernel, Chain]:
    node = steps[-1]
    kernel = Kernel("elementwise", THREADS, ceil_div(node.size, THREADS * width))
    chain = Chain(kernel, steps, operands)
    out = kernel.array("out", node.dtype, "write")
    out.width = width
    item, exists = counted(kernel.group * THREADS + kernel.thread, node.size // width)
    with kernel.when(exists):
        places = [unflatten(item * width + lane, node.shape) for lane in range(width)]
        kernel.store(
            out, item * width, [node.operation.element(at, *chain.inputs) for at in places]
        )
    return kernel, chain


def _packing_kernel(
    steps: Sequence[TensorNode], operands: Mapping[int, Spec]
) -> tuple[Kernel, Chain]:
    """A thread makes a whole word, since WGSL stores no less. The last is filled with repeats."""
    node, bit_count = steps[-1], 8 * DTYPES[steps[-1].dtype].size
    per_word = 32 // bit_count
    words = ceil_div(node.size, per_word)
    kernel = Kernel("elementwise", THREADS, ceil_div(words, THREADS))
    chain = Chain(kernel, steps, operands)
    out = kernel.array("out", "i32", "write")
    item, exists = counted(kernel.group * THREADS + kernel.thread, words)
    with kernel.when(exists):
        word = literal(0, "i32")
        for lane in range(per_word):
            place, _ = (item * per_word + lane).within(node.size)
            value = node.operation.element(unflatten(place, node.shape), *chain.inputs)
            word = word | value << lane * bit_count
        kernel.store(out, item, [word])
    return kernel, chain


def _widen(array: Array, reads: Sequence[Index]) -> bool:
    """Make its loads four wide if they are aligned. True also if the four lanes share a load."""
    aligned = all(factor % 4 == 0 for index in reads for _, factor in index.terms)
    quads = {index // 4 for index in reads} if aligned else set(reads)
    if aligned and array.size % 4 == 0 and 2 * len(quads) <= len(set(reads)):
        array.width = 4
    return array.width == 4 or len(set(reads)) < 4


@dataclass(frozen=True)
class Stage:
    """`count` results of `length` steps each. `lanes` threads share a chunk of `span` steps.

    The lanes are neighbours if their terms are `adjacent` in memory. Otherwise neighbours make
    adjacent results, so that loads coalesce either way.
    """

    count: int
    length: int
    adjacent: bool

    @property
    def lanes(self) -> int:
        if self.length <= 16 or (not self.adjacent and self.length <= 256 and self.count >= 2**14):
            return 1
        if not self.adjacent or self.length <= 128:
            return 8
        return 32 if self.length <= 1024 else THREADS

    @property
    def span(self) -> int:
        """Longer runs go through more stages, which keeps sums accurate and the chip full."""
        return max(32 * self.lanes, 256)

    @property
    def chunks(self) -> int:
        return max(1, ceil_div(self.length, self.span))

    @property
    def threads(self) -> int:
        return self.count * self.chunks * self.lanes

    def kernel(self) -> Kernel:
        return Kernel("reduce", THREADS, ceil_div(self.threads, THREADS))


def is_adjacent(steps: Sequence[TensorNode], operands: Mapping[int, Spec], window: Shape) -> bool:
    """Whether a reduction's largest operand has its steps closer together than its results."""
    node, counters = steps[-1], [Expr("symbol", "i32") for _ in range(2)]
    chain = Chain(Kernel("", 1, 1), steps, operands)
    at, step = position(counters[0], node.size), position(counters[1], math.prod(window))
    node.operation.term(unflatten(at, node.shape), unflatten(step, window), *chain.inputs)
    if node.size == 1 or not chain.reads:
        return True
    index = chain.reads[max(chain.reads, key=lambda array: array.size)][0]
    by_result, by_step = (abs(_at(index, counter) - _at(index, None)) for counter in counters)
    return by_step == 1 and by_result != 1


def _at(index: Index, one: Expr | None) -> int:
    """Its value where `one` is 1, and all else that it depends on is 0."""
    total = index.offset
    for atom, factor in index.terms:
        if isinstance(atom, Digit):
            total += factor * (_at(atom.base, one) // atom.divisor % atom.bound)
        else:
            total += factor * (atom.expr is one)
    return total


def write_reduction(
    kernel: Kernel,
    stage: Stage,
    op: Reduction,
    start: State,
    term: Callable[[Index, Index], State],
    finish: Callable[[State], State],
) -> None:
    """Stores `finish` of each chunk's state, by result and then by chunk, in out0, out1 ..."""
    lanes, items = stage.lanes, THREADS // stage.lanes
    # Literals, so that a compiler turns these into shifts.
    thread = kernel.thread.value
    if stage.adjacent:
        slot, lane, apart = thread / lanes, thread & lanes - 1, 1
    else:
        slot, lane, apart = thread & items - 1, thread / items, items
    item, exists = counted(kernel.group * items + position(slot, items), stage.count * stage.chunks)
    result, chunk = item % stage.count, item // stage.count
    state = [Variable(kernel, part) for part in start]

    def absorb(other: State) -> None:
        combined = op.combine(tuple(part.get() for part in state), other)
        for part, value in zip(state, [kernel.fix(value) for value in combined], strict=True):
            part.set(value)

    with kernel.when(exists):
        first = (chunk * stage.span).value
        end = call("min", first + parameter(stage.span, "i32"), parameter(stage.length, "i32"))
        with kernel.loop(first + lane, end, lanes) as step:
            absorb(term(result, position(step, stage.length)))

    shared = [
        kernel.array(f"partial{n}", part.dtype, "shared", THREADS)
        for n, part in enumerate(start if lanes > 1 else ())
    ]
    for half in (lanes >> shift for shift in range(1, lanes.bit_length())):
        with kernel.when((lane >= half) & (lane < 2 * half)):
            for array, part in zip(shared, state, strict=True):
                kernel.store(array, kernel.thread, [part.get()])
        kernel.barrier()
        with kernel.when(lane < half):
            other = position(thread + half * apart, THREADS)
            absorb(tuple(kernel.fix(array[other]) for array in shared))

    with kernel.when(exists & lane.equals(0)):
        for n, value in enumerate(finish(tuple(part.get() for part in state))):
            out = kernel.array(f"out{n}", value.dtype, "write")
            kernel.store(out, result * stage.chunks + chunk, [value])
