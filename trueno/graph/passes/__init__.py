"""From the graph as it was written to the steps that a dispatcher gets."""

from collections.abc import Callable, Mapping, Sequence

from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.passes import attention, products, sorting
from trueno.graph.passes.chains import fuse_chains
from trueno.graph.passes.decompose import decompose
from trueno.graph.passes.rewriter import Rewriter
from trueno.graph.passes.simplify import fold_constants, merge_repeats
from trueno.graph.passes.steps import Steps, prune, results_of


def optimize(
    nodes: Sequence[TensorNode],
    outputs: Mapping[str, int],
    supports: Callable[[TensorNode], bool],
    may_fuse: Callable[[type[Op]], bool] | None,
) -> Steps:
    """Without `may_fuse`, every op that is needed and supported stays as it was written."""
    needed = prune(Steps(list(nodes), dict(outputs)))
    steps = prune(decompose(nodes, needed.nodes, outputs, supports))
    if may_fuse is None:
        return steps
    steps = prune(merge_repeats(fold_constants(steps, may_fuse), may_fuse))
    graph = Rewriter(steps.nodes, steps.outputs.values(), may_fuse)
    for rule in (*products.RULES, *attention.RULES, *sorting.RULES):
        for node in graph.candidates():
            rule(graph, node)
    fuse_chains(graph)
    fused = prune(Steps(list(graph.nodes.values()), steps.outputs))
    made = {index for node in fused.nodes for index in results_of(node)} - graph.nodes.keys()
    return fused._replace(absorbed=tuple(node for node in steps.nodes if node.index in made))
