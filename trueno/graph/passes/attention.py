"""Fusion into attention. Every number in `node.fused` is the index of a node."""

from dataclasses import dataclass

from trueno.graph.node import TensorNode
from trueno.graph.ops.attention import Attention
from trueno.graph.ops.layout import Reshape
from trueno.graph.ops.rows import RmsNorm
from trueno.graph.passes.rewriter import Norm, Rewriter


@dataclass(frozen=True)
class FusedHeadNorms:
    """Cached attention that first normalizes each head of q, k or v."""

    q: Norm | None = None
    k: Norm | None = None
    v: Norm | None = None
    results: tuple[int, ...] = ()
    label = "head norms + attention"

    @property
    def norms(self) -> dict[str, Norm]:
        return {name: norm for name in "qkv" if (norm := getattr(self, name))}

    @property
    def operands(self) -> tuple[int, ...]:
        return tuple(norm.gamma for norm in self.norms.values())


def _norm_between_reshapes(
    graph: Rewriter, index: int, user: TensorNode
) -> tuple[TensorNode, TensorNode, TensorNode] | None:
    """The nodes of reshape(rms_norm(reshape(...))) in their order, if `index` is the last."""
    joined = graph.private(index, user, Reshape)
    if joined is None:
        return None
    norm = graph.private(joined.inputs[0], joined, RmsNorm)
    if norm is None or norm.fused:
        return None
    heads = graph.fusable(norm.inputs[0])
    if heads is None or not isinstance(heads.operation, Reshape):
        return None
    return heads, norm, joined


def _head_norms(graph: Rewriter, node: TensorNode) -> None:
    """Cached attention whose q, k or v is reshape(rms_norm(reshape(...))), head by head."""
    if not isinstance(node.operation, Attention) or not node.operation.cache:
        return
    inputs, norms = list(node.inputs), {}
    absorbed: dict[int, TensorNode] = {}
    cache, names = node.operation.cache, "q" + node.operation.new_heads
    if cache.value_dim != cache.head_dim:
        names = names.removesuffix("v")
    for place, name in enumerate(names):
        if not (found := _norm_between_reshapes(graph, inputs[place], node)):
            continue
        heads, norm, joined = found
        is_by_head = heads.shape[-1] == cache.head_dim
        if is_by_head and graph.shapes[heads.inputs[0]] == joined.shape:
            inputs[place], norms[name] = heads.inputs[0], Norm(norm.inputs[1], norm.operation.eps)
            absorbed |= {joined.index: joined, norm.index: norm}
            # k and v may be two norms of the same heads.
            if graph.users[heads.index] <= absorbed.keys() and heads.index not in graph.outputs:
                absorbed[heads.index] = heads
    if norms:
        fused = FusedHeadNorms(**norms, results=(node.index,))
        graph.merge(node, list(absorbed.values()), inputs=tuple(inputs), fused=fused)


RULES = (_head_norms,)
