"""Passes that remove work: what is constant is computed now, and what is repeated only once."""

from collections.abc import Callable, Hashable

import numpy as np

from trueno.graph.node import TensorNode, runs
from trueno.graph.op import Array, Indexed, Op, Reduction
from trueno.graph.ops.custom import Custom
from trueno.graph.passes.steps import Steps, renamed, renamed_outputs, written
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
    for node in (renamed(node, aliases) for node in steps.nodes if node.index not in aliases):
        key: Hashable = node.index
        if isinstance(node.value, np.ndarray) and node.size == 1 and node.index not in changing:
            key = (node.shape, node.dtype, node.value.tobytes())
        elif runs(node) and may_change(type(node.operation)) and changing.isdisjoint(node.inputs):
            # Attributes go by their text too, since 0.0 == -0.0. A user's kernel may be random.
            is_pure = not isinstance(node.operation, Custom)
            key = (node.operation, repr(node.operation), node.inputs) if is_pure else key
        if (first := firsts.setdefault(key, node)) is node:
            kept.append(node)
        else:
            results = [(x.index, *x.further_results) for x in (node, first)]
            aliases.update(zip(*results, strict=True))
    return Steps(kept, renamed_outputs(steps.outputs, aliases))
