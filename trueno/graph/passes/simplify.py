"""Passes that remove work: what is constant is computed now, and what is repeated only once."""

from collections.abc import Callable, Hashable

import numpy as np

from trueno.graph.node import TensorNode, runs
from trueno.graph.op import Array, Indexed, Op, Reduction
from trueno.graph.ops.custom import Custom
from trueno.graph.passes.steps import Steps, renamed, renamed_outputs, results_of, written
from trueno.quant.host import as_dtype


def fold_constants(steps: Steps, may_change: Callable[[type[Op]], bool]) -> Steps:
    """Maps, views and reductions of constants become constants. Products stay on the device."""
    known: dict[int, Array] = {}
    changing = written(steps.nodes)

    def folded(node: TensorNode) -> TensorNode:
        operation = node.operation
        if isinstance(node.value, np.ndarray) and node.index not in changing:
            known[node.index] = node.value
        if not isinstance(operation, Indexed | Reduction):
            return node
        if not may_change(type(node.operation)) or not all(index in known for index in node.inputs):
            return node
        inputs = [known[index] for index in node.inputs]
        # What grows, such as a broadcast, is cheaper to compute than to load.
        if node.size > max(1, sum(x.size for x in inputs)):
            return node
        with np.errstate(all="ignore"):
            value = operation.numpy(*inputs) if node.size else np.zeros(node.shape)
            known[node.index] = value = as_dtype(value, node.dtype, copy=False)
        return TensorNode(node.index, shape=node.shape, dtype=node.dtype, value=value)

    return Steps(list(map(folded, steps.nodes)), steps.outputs)


def merge_repeats(steps: Steps, may_change: Callable[[type[Op]], bool]) -> Steps:
    """The same op on the same inputs, or the same scalar, is kept once."""
    changing = written(steps.nodes)
    firsts: dict[Hashable, TensorNode] = {}
    aliases: dict[int, int] = {}
    kept = []

    def identity(node: TensorNode) -> Hashable:
        if not changing.isdisjoint((node.index, *node.inputs)):
            return node.index
        if isinstance(node.value, np.ndarray) and node.size == 1:
            return node.shape, node.dtype, node.value.tobytes()
        may_be_random = isinstance(node.operation, Custom)
        if not runs(node) or may_be_random or not may_change(type(node.operation)):
            return node.index
        # Attributes go by their text too, since 0.0 == -0.0.
        return node.operation, repr(node.operation), node.inputs

    for node in steps.nodes:
        if node.index in aliases:  # A further result of a repeat.
            continue
        node = renamed(node, aliases)
        first = firsts.setdefault(identity(node), node)
        if first is node:
            kept.append(node)
        else:
            aliases.update(zip(results_of(node), results_of(first), strict=True))
    return Steps(kept, renamed_outputs(steps.outputs, aliases))
