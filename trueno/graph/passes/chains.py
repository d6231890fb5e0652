"""Fuses views and maps into the generated kernel that reads them, which may be a reduction.

A view joins every such reader, as a change to its index expressions. Anything that computes joins
only its one reader, and only if that asks for each value about once.
"""

import math
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from trueno.core.dtypes import SMALL_TYPES
from trueno.graph.node import TensorNode
from trueno.graph.op import Indexed, Reduction
from trueno.graph.ops.elementwise import Cast
from trueno.graph.ops.layout import Reshape
from trueno.graph.passes.rewriter import Rewriter
from trueno.graph.passes.steps import written
from trueno.graph.value import Result

#: WebGPU promises a kernel eight buffers, and a result takes one.
MAX_OPERANDS = 7
_MAX_STEPS = 64
_MAX_READS = 32
# Up to this many values, computing one again costs less than another launch.
_FREE_REPEATS = 2**18


@dataclass(frozen=True)
class FusedChain:
    """Nodes in order, of which the last is the node itself. A leaf among them is a scalar."""

    steps: tuple[TensorNode, ...]

    @property
    def operands(self) -> tuple[int, ...]:
        inside = {step.index for step in self.steps}
        outside = (index for step in self.steps for index in step.inputs if index not in inside)
        return tuple(dict.fromkeys(outside))

    @property
    def results(self) -> tuple[int, ...]:
        return (self.steps[-1].index,)

    @property
    def label(self) -> str:
        return " + ".join(step.operation.name for step in self.steps if not step.is_leaf)


def steps_of(node: TensorNode) -> tuple[TensorNode, ...]:
    """What a node with a generated kernel computes, fused or not."""
    return node.fused.steps if isinstance(node.fused, FusedChain) else (node,)


def is_scalar(node: TensorNode) -> bool:
    """Whether it is a constant that a launch can pass as a number."""
    return node.size == 1 and isinstance(node.value, np.ndarray)


def fuse_chains(graph: Rewriter) -> None:
    in_order = sorted(graph.nodes.values(), key=lambda node: graph.place(node.index))
    last_writer = {index: node.index for node in in_order for index in written([node])}
    for index in reversed(list(graph.nodes)):
        root = graph.fusable(index)
        # A reshape that has to exist shares its input's memory, so that input is the root.
        if not root or root.fused or isinstance(root.operation, Reshape):
            continue
        if not isinstance(root.operation, Indexed | Reduction):
            continue
        members, own = _grow(graph, root, last_writer)
        if len(members) > 1:
            chain = FusedChain(tuple(sorted(members, key=lambda node: graph.place(node.index))))
            # The dispatcher's method still gets as many inputs as the op takes.
            stand_ins = chain.operands or [x.index for x in members if x.is_leaf] or [index]
            inputs = tuple(islice(cycle(stand_ins), len(root.inputs)))
            absorbed = [node for node in members if node.index in own and node is not root]
            graph.merge(root, absorbed, inputs=inputs, fused=chain)


def _grow(
    graph: Rewriter, root: TensorNode, last_writer: dict[int, int]
) -> tuple[list[TensorNode], set[int]]:
    """The nodes that join `root`, and the indices of those that nothing else needs."""
    work = root.size
    if isinstance(root.operation, Reduction):
        inputs = (Result(graph.shapes[index]) for index in root.inputs)
        work *= math.prod(root.operation.window(*inputs))
    members, own = [root], {root.index}
    #: For each value that is read, the different ways in which its place is worked out.
    ways: dict[int, set[object]] = {}
    waiting: set[int] = set()

    def read_inputs(node: TensorNode, through: set[object]) -> None:
        for position, index in enumerate(node.inputs):
            own_ways = ways.setdefault(index, set())
            if node.operation.keeps_places:
                own_ways.update(through)
            else:
                own_ways.update((way, node.index, position) for way in through)
            waiting.add(index)

    read_inputs(root, {None})
    while waiting:
        index = max(waiting, key=graph.place)
        waiting.remove(index)
        node = graph.nodes.get(index)
        if node and is_scalar(node) and index not in last_writer:
            members.append(node)
            continue
        if not node or not graph.fusable(index) or node.fused:
            continue
        # Joining makes it run later, so nothing may yet be going to change what it reads.
        writers = [last_writer[x] for x in node.inputs if x in last_writer]
        is_outdated = any(graph.place(writer) > graph.place(index) for writer in writers)
        if not isinstance(node.operation, Indexed) or is_outdated:
            continue
        is_private = graph.users[index] <= own and index not in graph.outputs
        is_read_once = len(ways[index]) == 1 and work <= max(2 * node.size, _FREE_REPEATS)
        if not (_is_free(graph, node) or (is_private and is_read_once)):
            continue
        is_small = len(members) < _MAX_STEPS and len(ways[index]) <= _MAX_READS
        if is_small and _buffers(graph, [*members, node]) <= MAX_OPERANDS:
            members.append(node)
            if is_private:
                own.add(index)
            read_inputs(node, ways[index])
    return members, own


def _is_free(graph: Rewriter, node: TensorNode) -> bool:
    """Whether every reader does it for itself. Reading a small type saves more than it costs."""
    widens = isinstance(node.operation, Cast) and graph.dtypes[node.inputs[0]] in SMALL_TYPES
    return widens or node.operation.is_view


def _buffers(graph: Rewriter, members: list[TensorNode]) -> int:
    """What their kernel binds, besides one result."""
    read = {i for node in members for i in node.inputs} - {node.index for node in members}
    count = sum(not (index in graph.nodes and is_scalar(graph.nodes[index])) for index in read)
    if isinstance(root := members[0].operation, Reduction):
        count += len(root.start("f32")) - 1  # Each part of its state is a result.
    if any(node.operation.checks for node in members if not node.is_leaf):
        count += 1  # The buffer in which faults are reported.
    return count
