"""Cuts a recurrent state back to the last guess that was right.

A step with guesses leaves the slot that it read as it was, and keeps the operands of its recurrent
ops. If a guess was wrong, those ops alone run again from that slot, with the wrong rows marked as
padding. That reads none of the model's matrices.
"""

from collections.abc import Mapping, Sequence

from trueno.graph.builder import ComputeGraph
from trueno.graph.handle import NodeId
from trueno.graph.methods.base import graph_of, queue
from trueno.graph.node import TensorNode
from trueno.runtime.buffer import Buffer


class Rollback:
    """Made from a step's graph, to which it adds the operands as outputs."""

    def __init__(self, step: ComputeGraph, state: Sequence[Buffer]) -> None:
        self._nodes = step.nodes
        owned = {id(buffer) for buffer in state}
        self._ops = [
            node
            for node in step.nodes
            if any(id(step.nodes[index].value) in owned for index in node.inputs)
        ]
        operands = {index for node in self._ops for index in node.inputs}
        for index in sorted(operands - {node.index for node in self._ops}):
            if not step.nodes[index].is_leaf:
                step.output(_output_name(index), graph_of(step).handle(index))

    def graph(self, step_outputs: Mapping[str, Buffer]) -> ComputeGraph:
        """The recurrent ops. Its inputs are those of the step that they read, by the same names."""
        g = ComputeGraph()
        copies: dict[int, NodeId] = {}
        for node in self._ops:
            for index in node.inputs:
                if index not in copies:
                    copies[index] = _operand(g, self._nodes[index], step_outputs)
            copies[node.index] = queue(g, node.operation, *(copies[i] for i in node.inputs))
        return g


def _operand(g: ComputeGraph, node: TensorNode, step_outputs: Mapping[str, Buffer]) -> NodeId:
    if not node.is_leaf:
        return g.constant(step_outputs[_output_name(node.index)])
    if node.value is not None:
        return g.constant(node.value, node.dtype)
    return g.add_leaf(node.shape, node.dtype, node.name)


def _output_name(index: int) -> str:
    return f"operand {index}"
