"""A sort makes only what is read of it: its first values, or no indices."""

from dataclasses import replace

from trueno.graph.node import TensorNode
from trueno.graph.ops.layout import Slice
from trueno.graph.ops.sorting import TopK
from trueno.graph.passes.rewriter import Rewriter


def _shorten(graph: Rewriter, node: TensorNode) -> None:
    results, last_axis = (node.index, *node.further_results), len(node.shape) - 1
    if not isinstance(node.operation, TopK) or not graph.outputs.isdisjoint(results):
        return
    readers = {user for index in results for user in graph.users[index]} - set(results)
    ranges: dict[TensorNode, range] = {}
    for reader in map(graph.fusable, readers):
        if not reader or not isinstance(reader.operation, Slice):
            return
        axis, kept = reader.operation.kept(node.shape)
        if axis != last_axis or kept.step < 0:
            return
        ranges[reader] = kept
    k = max((kept[-1] + 1 for kept in ranges.values()), default=node.operation.k)
    shape = (*node.shape[:-1], k)
    for index in results:
        graph.shapes[index] = shape
        graph.nodes[index] = replace(graph.nodes[index], shape=shape)
    graph.merge(graph.nodes[node.index], [], operation=TopK(k, node.operation.largest))
    # A slice that counted from the end has to count from the start now.
    for reader, kept in ranges.items():
        graph.merge(reader, [], operation=Slice(kept.start, kept.stop, kept.step, last_axis))


def _drop_indices(graph: Rewriter, node: TensorNode) -> None:
    if isinstance(node.operation, TopK):
        (indices,) = node.further_results
        if not graph.users[indices] and indices not in graph.outputs:
            graph.merge(node, [], operation=replace(node.operation, only_values=True))


RULES = (_shorten, _drop_indices)
