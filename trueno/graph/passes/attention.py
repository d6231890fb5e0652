"""Fusion into attention. Every number in `node.fused` is the index of a node."""

from dataclasses import dataclass

from trueno.graph.node import TensorNode
from trueno.graph.node import TensorOp as Op
from trueno.graph.passes.rewriter import Norm, Rewriter


@dataclass(frozen=True)
class FusedHeadNorms:
    """Cached attention that first normalizes each head of q and of k."""

    q: Norm
    k: Norm
    results: tuple[int, ...]
    label = "head norms + attention"

    @property
    def operands(self) -> tuple[int, ...]:
        return self.q.gamma, self.k.gamma


def _head_norms(graph: Rewriter, node: TensorNode) -> None:
    """Cached attention whose q and k are each reshape(rms_norm(reshape(...))), head by head."""
    if node.op is not Op.ATTENTION or not node.has_side_effects or len(set(node.inputs[:3])) < 3:
        return
    sources, norms, absorbed = [], [], []
    for index in node.inputs[:2]:
        joined = graph.private(index, node, Op.RESHAPE)
        norm = joined and graph.private(joined.inputs[0], joined, Op.RMS_NORM)
        heads = norm and graph.private(norm.inputs[0], norm, Op.RESHAPE)
        if not (joined and norm and heads) or graph.shapes[heads.inputs[0]] != joined.shape:
            return
        if heads.shape[-1] * node.params.heads != node.shape[-1] or len(heads.shape) == 1:
            return
        sources.append(heads.inputs[0])
        norms.append(Norm(norm.inputs[1], norm.params.eps))
        absorbed += [joined, norm, heads]
    fused = FusedHeadNorms(norms[0], norms[1], (node.index,))
    graph.merge(node, absorbed, inputs=(*sources, *node.inputs[2:]), fused=fused)


RULES = (_head_norms,)
