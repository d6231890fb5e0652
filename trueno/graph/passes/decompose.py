"""Replaces each op that a dispatcher declines with the ops that its record says it is made of."""

from collections.abc import Callable, Mapping, Sequence

from trueno.core.errors import UnsupportedError
from trueno.graph.graph import Graph
from trueno.graph.handle import NodeId
from trueno.graph.node import TensorNode, runs
from trueno.graph.passes.steps import Steps, renamed, renamed_outputs


def decompose(
    written: Sequence[TensorNode],
    needed: Sequence[TensorNode],
    outputs: Mapping[str, int],
    supports: Callable[[TensorNode], bool],
) -> Steps:
    """New nodes get the indices after those of `written`, which is the whole graph."""
    graph = Graph(NodeId, written)
    steps: list[TensorNode] = []
    aliases: dict[int, int] = {}
    # Each with the ops that it is a part of, the next to run last.
    waiting: list[tuple[TensorNode, tuple[object, ...]]] = [(x, ()) for x in reversed(needed)]
    while waiting:
        node, within = waiting.pop()
        if node.index in aliases:
            continue
        node = renamed(node, aliases)
        if not runs(node) or supports(node):
            steps.append(node)
            continue
        inputs = [graph.handle(index) for index in node.inputs]
        same = (node.operation, [(x.shape, x.dtype) for x in inputs])
        if node.operation.decompose is None or same in within:
            raise UnsupportedError(
                f"the dispatcher cannot run {node.operation.name.upper()} ({node!r}), "
                "which is not made of other ops"
            )
        first = len(graph.nodes)
        made = node.operation.decompose(*inputs)
        waiting += [(part, (*within, same)) for part in reversed(graph.nodes[first:])]
        results = made if isinstance(made, tuple) else (made,)
        for index, result in zip((node.index, *node.further_results), results, strict=True):
            promised = graph.nodes[index]
            assert (result.shape, result.dtype) == (promised.shape, promised.dtype), promised
            aliases[index] = int(result)
    return Steps(steps, renamed_outputs(outputs, aliases))
