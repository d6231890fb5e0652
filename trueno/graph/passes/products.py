"""Fusion around products. Every number in `node.fused` is the index of a node."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from trueno.core.dtypes import BASIC_TYPES
from trueno.graph.node import TensorNode
from trueno.graph.op import Map, Op
from trueno.graph.ops.convolution import Conv
from trueno.graph.ops.elementwise import add
from trueno.graph.ops.experts import Experts
from trueno.graph.ops.layout import Transpose
from trueno.graph.ops.products import Matmul, MulMat
from trueno.graph.ops.rows import RmsNorm
from trueno.graph.passes.rewriter import Norm, Rewriter
from trueno.quant.host import Shape

_MAX_PRODUCTS = 4
# WebGPU promises a kernel eight buffers, of which a product takes up to five, and a norm three.
_PRODUCT_TERMS, _NORM_TERMS = 3, 5
_MAX_STEPS = 24


@dataclass(frozen=True)
class Product:
    """A product with `weight`, and its epilogue, whose value is that of node `result`.

    The epilogue adds `addend`, and then computes `steps`, which are maps.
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
        stored = self.products[1:] if self.gated else self.products
        return tuple(product.result for product in stored)

    @property
    def label(self) -> str:
        count = len(self.products)
        names = ["rms_norm"] if self.norm else []
        names.append(self.name if count == 1 else f"{count} {self.name}s")
        if any(product.addend is not None for product in self.products):
            names.append("add")
        names += [step.label for p in self.products for step in p.steps]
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
        return " + ".join(["rms_norm", *(step.label for step in self.steps)])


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
    sizes = (1,) * (len(result) - len(term)) + term
    token_axes = len(result) - axes
    period, width = math.prod(sizes[:token_axes]), math.prod(sizes[token_axes:])
    # Among the axes of tokens, only the first may broadcast. Those of a row do all or none.
    first = next((axis for axis in range(token_axes) if sizes[axis] != 1), token_axes)
    repeats = sizes[first:token_axes] == result[first:token_axes]
    fills_rows = width in (1, math.prod(result[token_axes:]))
    return (period, width) if repeats and fills_rows else None


def _transposed_matrix(graph: Rewriter, index: int) -> TensorNode | None:
    view = graph.fusable(index)
    if view is None or not isinstance(view.operation, Transpose):
        return None
    return view if view.operation.order(view.shape) == [1, 0] else None


def _transposed(graph: Rewriter, node: TensorNode) -> None:
    """x @ w.T, spelled out, and a.T @ vector, which is vector @ a. Neither moves its matrix."""
    if not (isinstance(node.operation, Matmul) and graph.supports(MulMat)):
        return
    left, right = node.inputs
    operation: Op
    if view := _transposed_matrix(graph, right):
        operation, other = MulMat(), left
    elif len(graph.shapes[right]) == 1 and (view := _transposed_matrix(graph, left)):
        operation, other = Matmul(), right
    else:
        return
    absorbed = [view] if graph.private(view.index, node) and left != right else []
    graph.merge(node, absorbed, operation=operation, inputs=(other, view.inputs[0]))


def _maps_after(
    graph: Rewriter, node: TensorNode, most_terms: int, fits: Callable[[Shape], object]
) -> list[TensorNode]:
    """The longest run of maps that follow from `node`, of which others read only the last.

    `fits` says which shapes the kernel can read as their other operands. A scalar is an operand
    like any other, so that another value of it needs no other kernel.
    """
    run: list[TensorNode] = []
    complete = 0
    inside = {node.index}
    while len(run) < _MAX_STEPS and graph.outputs.isdisjoint(inside):
        readers = {user for index in inside for user in graph.users[index]} - inside
        step = graph.fusable(min(readers, key=graph.place)) if readers else None
        if step is None or not _is_plain_map(step) or step.shape != node.shape:
            break
        terms = _terms(node.index, [*run, step])
        if len(terms) > most_terms:
            break
        if not all(graph.dtypes[term] == "f32" and fits(graph.shapes[term]) for term in terms):
            break
        run.append(step)
        inside.add(step.index)
        if readers == {step.index} and step.dtype == "f32":
            complete = len(run)
    return run[:complete]


def _is_plain_map(node: TensorNode) -> bool:
    """Whether a hand-written kernel can compute it as part of a function."""
    is_map = isinstance(node.operation, Map) and not node.fused
    return is_map and not node.operation.checks and node.dtype in BASIC_TYPES


def _terms(value: int, steps: list[TensorNode]) -> tuple[int, ...]:
    """What `steps` read besides `value` and each other."""
    inside = {value, *(step.index for step in steps)}
    return tuple(dict.fromkeys(i for step in steps for i in step.inputs if i not in inside))


def _epilogue(graph: Rewriter, node: TensorNode) -> None:
    """A product, and the maps after it: a bias, a residual, an activation."""
    if node.fused or not isinstance(node.operation, MulMat | Matmul | Conv | Experts):
        return
    axes = row_axes(node, graph.shapes[node.inputs[1]])
    maps = _maps_after(
        graph, node, _PRODUCT_TERMS, lambda term: term_layout(term, node.shape, axes)
    )
    if not maps:
        return
    first, last = maps[0], maps[-1]
    value, addend, steps = node.index, None, maps
    others = _terms(node.index, [first])
    if first.operation == add and others and graph.users[node.index] == {first.index}:
        value, addend, steps = first.index, others[0], maps[1:]
    terms = _terms(value, steps)
    product = Product(node.inputs[1], last.index, addend, tuple(steps), (value, *terms), terms)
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
    products = []
    for index in graph.users[node.index]:
        user = graph.fusable(index)
        if user is None or not isinstance(user.operation, MulMat | Experts):
            return
        if products_of(user).norm or node.index in (*user.inputs[1:], *products_of(user).operands):
            return
        products.append(user)
    x, gamma = node.inputs
    for user in products:
        fused = replace(products_of(user), norm=Norm(gamma, node.operation.eps))
        absorbed = [node] if user is products[-1] else []
        graph.merge(user, absorbed, inputs=(x, *user.inputs[1:]), fused=fused)


def _norm_and_maps(graph: Rewriter, node: TensorNode) -> None:
    """A norm that no product took, and the maps after it: a residual, a gate, a scale."""
    if not isinstance(node.operation, RmsNorm) or node.fused:
        return
    maps = _maps_after(
        graph, node, _NORM_TERMS, lambda term: term == node.shape or math.prod(term) == 1
    )
    if maps:
        *absorbed, last = node, *maps
        arguments = (node.index, *_terms(node.index, maps))
        fused = FusedNormMaps(tuple(maps), arguments, (last.index,))
        graph.merge(last, absorbed, operation=node.operation, inputs=node.inputs, fused=fused)


RULES = (_transposed, _epilogue, _gate, _siblings, _norm, _norm_and_maps)
