"""Fusion around matrix products. Every number in `node.fused` is the index of a node."""

from dataclasses import dataclass, replace

from trueno.graph.node import TensorNode, doing
from trueno.graph.node import TensorOp as Op
from trueno.graph.ops.activations import swiglu
from trueno.graph.ops.products import MulMat
from trueno.graph.passes.rewriter import Norm, Rewriter

_MAX_PRODUCTS = 3


@dataclass(frozen=True)
class Product:
    """x @ weight.T + bias + residual, which is the value of node `result`."""

    weight: int
    result: int
    bias: int | None = None
    residual: int | None = None


@dataclass(frozen=True)
class FusedProducts:
    """Products that read one x. If `gated`, the node's value is silu(first) * second."""

    products: tuple[Product, ...]
    gated: bool = False
    norm: Norm | None = None

    @property
    def operands(self) -> tuple[int, ...]:
        indices = [index for p in self.products for index in (p.weight, p.bias, p.residual)]
        indices.append(self.norm.gamma if self.norm else None)
        return tuple(index for index in indices if index is not None)

    @property
    def results(self) -> tuple[int, ...]:
        return tuple(product.result for product in self.products[self.gated :])

    @property
    def label(self) -> str:
        count = len(self.products)
        parts = {
            "rms_norm": self.norm,
            "mul_mat" if count == 1 else f"{count} mul_mats": True,
            "bias": any(product.bias is not None for product in self.products),
            "swiglu": self.gated,
            "residual": any(product.residual is not None for product in self.products),
        }
        return " + ".join(name for name, present in parts.items() if present)


def products_of(node: TensorNode) -> FusedProducts:
    """What a MUL_MAT node computes, fused or not."""
    if isinstance(node.fused, FusedProducts):
        return node.fused
    return FusedProducts((Product(node.inputs[1], node.index),))


def _either_order(node: TensorNode) -> list[tuple[int, int]]:
    a, b = node.inputs
    return [] if a == b else [(a, b), (b, a)]


def _transposed(graph: Rewriter, node: TensorNode) -> None:
    """x @ w.T, spelled out."""
    if node.op is Op.MATMUL and graph.supports(Op.MUL_MAT):
        x, b = node.inputs
        view = graph.fusable(b)
        if view and view.op is Op.TRANSPOSE and view.operation.order(view.shape) == [1, 0]:
            absorbed = [view] if graph.private(b, node) and x != b else []
            graph.merge(node, absorbed, **doing(MulMat()), inputs=(x, view.inputs[0]))


def _swiglu(graph: Rewriter, node: TensorNode) -> None:
    """silu(a) * b, spelled out."""
    if node.op is Op.MUL and graph.supports(Op.SWIGLU):
        for gate, up in _either_order(node):
            if silu := graph.private(gate, node, Op.SILU):
                return graph.merge(node, [silu], **doing(swiglu), inputs=(silu.inputs[0], up))


def _epilogue(graph: Rewriter, node: TensorNode) -> None:
    """A product plus a bias, then plus a residual."""
    if node.op is not Op.ADD:
        return
    for index, other in _either_order(node):
        source = graph.private(index, node, Op.MUL_MAT)
        if source is None or source.shape != node.shape:
            continue
        (product,) = products_of(source).products
        if product.residual is not None:
            continue
        if graph.shapes[other] == node.shape[-1:] and product.bias is None:
            product = replace(product, bias=other, result=node.index)
        elif graph.shapes[other] == node.shape:
            product = replace(product, residual=other, result=node.index)
        else:
            continue
        fused = FusedProducts((product,))
        return graph.merge(node, [source], **doing(MulMat()), inputs=source.inputs, fused=fused)


def _plain_product(node: TensorNode | None) -> Product | None:
    if node is None or node.op is not Op.MUL_MAT:
        return None
    product, *others = products_of(node).products
    return None if others or product.residual is not None else product


def _gate(graph: Rewriter, node: TensorNode) -> None:
    """SwiGLU of two products of one x."""
    if node.op is not Op.SWIGLU or not _either_order(node):
        return
    gate, up = (graph.private(index, node) for index in node.inputs)
    first, second = _plain_product(gate), _plain_product(up)
    if not (gate and up and first and second):
        return
    if gate.inputs[0] == up.inputs[0] and gate.shape == up.shape:
        fused = FusedProducts((first, replace(second, result=node.index)), gated=True)
        graph.merge(node, [gate, up], **doing(MulMat()), inputs=gate.inputs, fused=fused)


def _siblings(graph: Rewriter, node: TensorNode) -> None:
    """Products of one x, such as Q, K and V. They move up to the first of them."""
    if not (first := _plain_product(node)):
        return
    x = node.inputs[0]
    products, absorbed = [first], []
    for index in sorted(graph.users[x], key=graph.place):
        other = graph.fusable(index) if graph.is_before(node.index, index) else None
        product = _plain_product(other)
        if not (other and product) or other.inputs[0] != x or len(products) == _MAX_PRODUCTS:
            continue
        if all(graph.is_before(i, node.index) for i in other.reads):
            products.append(product)
            absorbed.append(other)
    if absorbed:
        graph.merge(node, absorbed, fused=FusedProducts(tuple(products)))


def _norm(graph: Rewriter, node: TensorNode) -> None:
    """An RMS norm that only feeds products, as their x."""
    if node.op is not Op.RMS_NORM or node.index in graph.outputs:
        return
    users = [graph.fusable(index) for index in graph.users[node.index]]
    products = [
        user
        for user in users
        if user and user.op is Op.MUL_MAT and node.index not in products_of(user).operands
        if products_of(user).norm is None
    ]
    if len(products) == len(users):
        x, gamma = node.inputs
        for user in products:
            fused = replace(products_of(user), norm=Norm(gamma, node.operation.eps))
            absorbed = [node] if user is products[-1] else []
            graph.merge(user, absorbed, inputs=(x, user.inputs[1]), fused=fused)


RULES = (_transposed, _swiglu, _epilogue, _gate, _siblings, _norm)
