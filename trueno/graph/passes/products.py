"""Fusion around products. Every number in `node.fused` is the index of a node."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from trueno.graph.node import TensorNode
from trueno.graph.op import Map
from trueno.graph.ops.convolution import Conv
from trueno.graph.ops.elementwise import add
from trueno.graph.ops.experts import Experts
from trueno.graph.ops.layout import Transpose
from trueno.graph.ops.products import Matmul, MulMat
from trueno.graph.ops.rows import RmsNorm
from trueno.graph.passes.chains import is_scalar
from trueno.graph.passes.rewriter import Norm, Rewriter
from trueno.quant.host import Shape

_MAX_PRODUCTS = 4
# WebGPU promises a kernel eight buffers, of which a product takes up to five.
_MAX_TERMS = 3
_MAX_STEPS = 24


@dataclass(frozen=True)
class Product:
    """A product with `weight`, and its epilogue, whose value is that of node `result`.

    The epilogue adds `addend`, and then computes `steps`, which are maps and scalars.
    """

    weight: int
    result: int
    addend: int | None = None
    steps: tuple[TensorNode, ...] = ()
    #: What the steps read: the product with its addend, the gate if there is one, and `terms`.
    arguments: tuple[int, ...] = ()
    terms: tuple[int, ...] = ()


@dataclass(frozen=True)
class FusedProducts:
    """Products that read one x. If `gated`, the first only feeds the epilogue of the second."""

    products: tuple[Product, ...]
    name: str
    gated: bool = False
    norm: Norm | None = None

    @property
    def operands(self) -> tuple[int, ...]:
        indices = [index for p in self.products for index in (p.weight, p.addend, *p.terms)]
        indices.append(self.norm.gamma if self.norm else None)
        return tuple(index for index in indices if index is not None)

    @property
    def results(self) -> tuple[int, ...]:
        return tuple(product.result for product in self.products[self.gated :])

    @property
    def label(self) -> str:
        count = len(self.products)
        names = ["rms_norm"] * bool(self.norm)
        names.append(self.name if count == 1 else f"{count} {self.name}s")
        names += ["add"] * any(product.addend is not None for product in self.products)
        names += [step.label for p in self.products for step in p.steps if not step.is_leaf]
        return " + ".join(names)


@dataclass(frozen=True)
class FusedNormMaps:
    """An RMS norm, and `steps` after it, which read `arguments`: the norm, then the `operands`."""

    steps: tuple[TensorNode, ...]
    arguments: tuple[int, ...]
    results: tuple[int]

    @property
    def operands(self) -> tuple[int, ...]:
        return self.arguments[1:]

    @property
    def label(self) -> str:
        return " + ".join(["rms_norm", *(step.label for step in self.steps if not step.is_leaf)])


def products_of(node: TensorNode) -> FusedProducts:
    """What a node that is a product computes, fused or not."""
    if isinstance(node.fused, FusedProducts):
        return node.fused
    return FusedProducts((Product(node.inputs[1], node.index),), node.operation.name)


def row_axes(node: TensorNode, right: Shape) -> int:
    """How many of a product's last axes come from its `right` operand. Tokens make the others."""
    if isinstance(node.operation, Conv):
        return len(node.shape) - 2
    return 0 if isinstance(node.operation, Matmul) and len(right) == 1 else 1


def term_layout(term: Shape, result: Shape, axes: int) -> tuple[int, int] | None:
    """After how many tokens `term` repeats, and its values for each, if it broadcasts so simply."""
    sizes, split = (1,) * (len(result) - len(term)) + term, len(result) - axes
    first = next((axis for axis in range(split) if sizes[axis] != 1), split)
    period, width = math.prod(sizes[:split]), math.prod(sizes[split:])
    fits = sizes[first:split] == result[first:split] and width in (1, math.prod(result[split:]))
    return (period, width) if fits else None


def _transposed(graph: Rewriter, node: TensorNode) -> None:
    """x @ w.T, spelled out."""
    if isinstance(node.operation, Matmul) and graph.supports(MulMat):
        x, b = node.inputs
        view = graph.fusable(b)
        if (
            view
            and isinstance(view.operation, Transpose)
            and view.operation.order(view.shape) == [1, 0]
        ):
            absorbed = [view] if graph.private(b, node) and x != b else []
            graph.merge(node, absorbed, operation=MulMat(), inputs=(x, view.inputs[0]))


def _maps_after(
    graph: Rewriter, node: TensorNode, fits: Callable[[Shape], object]
) -> list[TensorNode]:
    """The longest run of maps that follow from `node`, of which others read only the last.

    `fits` says which shapes the kernel can read as their other operands.
    """
    run, inside, terms, best = [node], {node.index}, set(), 1
    while len(run) <= _MAX_STEPS and run[-1].index not in graph.outputs:
        readers = set().union(*(graph.users[index] for index in inside)) - inside
        if not readers:
            break
        step = graph.fusable(min(readers, key=graph.place))
        if not step or step.fused or not isinstance(step.operation, Map) or step.operation.checks:
            break
        outside = [i for i in step.inputs if i not in inside and not _is_scalar(graph, i)]
        terms.update(outside)
        fit = all(graph.dtypes[i] == "f32" and fits(graph.shapes[i]) for i in outside)
        if step.shape != node.shape or len(terms) > _MAX_TERMS or not fit:
            break
        run.append(step)
        inside.add(step.index)
        if readers == {step.index} and step.dtype == "f32":
            best = len(run)
    return run[1:best]


def _is_scalar(graph: Rewriter, index: int) -> bool:
    return index in graph.nodes and is_scalar(graph.nodes[index])


def _operands(
    graph: Rewriter, value: int, steps: list[TensorNode]
) -> tuple[list[TensorNode], tuple[int, ...]]:
    """The scalars and the other tensors that `steps` read besides `value` and each other."""
    inside = {value, *(step.index for step in steps)}
    outside = dict.fromkeys(i for step in steps for i in step.inputs if i not in inside)
    scalars = [graph.nodes[i] for i in outside if _is_scalar(graph, i)]
    return scalars, tuple(i for i in outside if not _is_scalar(graph, i))


def _epilogue(graph: Rewriter, node: TensorNode) -> None:
    """A product, and the maps after it: a bias, a residual, an activation."""
    if node.fused or not isinstance(node.operation, MulMat | Matmul | Conv | Experts):
        return
    axes = row_axes(node, graph.shapes[node.inputs[1]])
    if not (maps := _maps_after(graph, node, lambda term: term_layout(term, node.shape, axes))):
        return
    value, addend, steps = node.index, None, maps
    if maps[0].operation == add and graph.users[value] == {maps[0].index}:
        others = [i for i in maps[0].inputs if i != value and not _is_scalar(graph, i)]
        if others:
            value, addend, steps = maps[0].index, others[0], maps[1:]
    scalars, terms = _operands(graph, value, steps)
    last = maps[-1]
    product = Product(
        node.inputs[1], last.index, addend, (*scalars, *steps), (value, *terms), terms
    )
    fused = FusedProducts((product,), node.operation.name)
    graph.merge(last, [node, *maps[:-1]], operation=node.operation, inputs=node.inputs, fused=fused)


def _lone_product(node: TensorNode | None) -> Product | None:
    if node is None or not isinstance(node.operation, MulMat):
        return None
    product, *others = products_of(node).products
    return None if others else product


def _gate(graph: Rewriter, node: TensorNode) -> None:
    """A product whose epilogue takes another of the same x, as SwiGLU's does."""
    if not (second := _lone_product(node)):
        return
    for index in set(second.terms) - {second.addend, *node.inputs}:
        other = graph.private(index, node)
        first = _lone_product(other)
        if not other or not first or first.steps:
            continue
        if (other.inputs[0], other.shape) == (node.inputs[0], node.shape):
            terms = tuple(term for term in second.terms if term != index)
            second = replace(second, arguments=(second.arguments[0], index, *terms), terms=terms)
            fused = replace(products_of(node), products=(first, second), gated=True)
            return graph.merge(node, [other], fused=fused)


def _siblings(graph: Rewriter, node: TensorNode) -> None:
    """Products of one x, such as Q, K and V. They move up to the first of them."""
    if not (first := _lone_product(node)):
        return
    x = node.inputs[0]
    products, absorbed = [first], []
    for index in sorted(graph.users[x], key=graph.place):
        other = graph.fusable(index) if graph.is_before(node.index, index) else None
        product = _lone_product(other)
        if not (other and product) or other.inputs[0] != x or len(products) == _MAX_PRODUCTS:
            continue
        if all(graph.is_before(i, node.index) for i in other.reads):
            products.append(product)
            absorbed.append(other)
    if absorbed:
        graph.merge(node, absorbed, fused=replace(products_of(node), products=tuple(products)))


def _norm(graph: Rewriter, node: TensorNode) -> None:
    """An RMS norm that only feeds products with weights, as their x."""
    if not isinstance(node.operation, RmsNorm) or node.index in graph.outputs:
        return
    users = [graph.fusable(index) for index in graph.users[node.index]]
    products = [
        user
        for user in users
        if user and isinstance(user.operation, MulMat | Experts) and not products_of(user).norm
        if node.index not in (*user.inputs[1:], *products_of(user).operands)
    ]
    if len(products) == len(users):
        x, gamma = node.inputs
        for user in products:
            fused = replace(products_of(user), norm=Norm(gamma, node.operation.eps))
            absorbed = [node] if user is products[-1] else []
            graph.merge(user, absorbed, inputs=(x, *user.inputs[1:]), fused=fused)


def _norm_and_maps(graph: Rewriter, node: TensorNode) -> None:
    """A norm that no product took, and the maps after it: a residual, a gate, a scale."""
    if not isinstance(node.operation, RmsNorm) or node.fused:
        return
    if maps := _maps_after(graph, node, lambda term: term == node.shape or math.prod(term) == 1):
        *absorbed, last = node, *maps
        scalars, terms = _operands(graph, node.index, maps)
        fused = FusedNormMaps((*scalars, *maps), (node.index, *terms), (last.index,))
        graph.merge(last, absorbed, operation=node.operation, inputs=node.inputs, fused=fused)


RULES = (_transposed, _epilogue, _gate, _siblings, _norm, _norm_and_maps)
