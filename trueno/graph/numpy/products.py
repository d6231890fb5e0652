"""Products of matrices, and `einsum`, which is brought to them."""

import math
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trueno.core.errors import InvalidValueError, UnsupportedError
from trueno.graph.numpy.reductions import listed_axes
from trueno.graph.numpy.table import alike, implements, reshaped, stretched, tensor
from trueno.graph.op import Tensor
from trueno.graph.ops.products import DoubleMatmul, Matmul, MulMat
from trueno.graph.rules import broadcast, require
from trueno.graph.value import Result
from trueno.quant.formats import is_packed


@dataclass(frozen=True)
class TransposedWeights:
    """`w.T` of packed weights, which no kernel can transpose. It serves in `x @ w.T` alone."""

    weights: Tensor
    __array_ufunc__ = None

    def __rmatmul__(self, x: object) -> Tensor:
        return MulMat()(tensor(x, self.weights, "f32"), self.weights)


def matmul(a: Any, b: Any) -> Tensor:
    a, b = alike((a, b))
    # A product's kernels share out its rows and columns, and two vectors have none.
    has_matrix = max(a.ndim, b.ndim) > 1
    if (a.dtype == "f32" and has_matrix) or is_packed(a.dtype) or is_packed(b.dtype):
        return Matmul()(a, b)
    shape = Matmul().rule(Result(a.shape), Result(b.shape)).shape
    if a.dtype != "f64" or min(a.ndim, b.ndim) == 1 or not (a.size and b.size):
        return tensor(Matmul().decompose(a, b), a, a.dtype)
    if b.ndim == 2:  # Then the batch is only more rows.
        a, b = reshaped(a, (1, -1, a.shape[-1])), b[None]
    else:
        a, b = (stretched(x, (*shape[:-2], *x.shape[-2:])) for x in (a, b))
        a, b = (reshaped(x, (-1, *x.shape[-2:])) for x in (a, b))
    return reshaped(DoubleMatmul()(a, b), shape)


@implements(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    a, b = alike((a, b))
    left, right = axes if isinstance(axes, Sequence) else (range(-axes, 0), range(axes))
    left, right = listed_axes(left, a.shape), listed_axes(right, b.shape)
    depth = [a.shape[axis] for axis in left]
    require(
        depth == [b.shape[axis] for axis in right],
        f"np.tensordot: the axes {left} of {a.shape} and {right} of {b.shape} differ in size",
    )
    a = np.moveaxis(a, left, range(-len(left), 0))
    b = np.moveaxis(b, right, range(len(right)))
    rows, columns = a.shape[: a.ndim - len(left)], b.shape[len(right) :]
    a = reshaped(a, (math.prod(rows), math.prod(depth)))
    b = reshaped(b, (math.prod(depth), math.prod(columns)))
    return reshaped(matmul(a, b), rows + columns)


@implements(np.dot)
def dot(a: Any, b: Any) -> Tensor:
    if not (np.ndim(a) and np.ndim(b)):
        return np.multiply(a, b)
    return matmul(a, b) if np.ndim(b) < 3 else tensordot(a, b, (-1, -2))


@implements(np.inner)
def inner(a: Any, b: Any, /) -> Tensor:
    return tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else np.multiply(a, b)


@implements(np.outer)
def outer(a: Any, b: Any) -> Tensor:
    return np.multiply.outer(np.ravel(a), np.ravel(b))


implements(np.vdot)(lambda a, b: matmul(np.ravel(a), np.ravel(b)))


@implements(np.einsum)
def einsum(subscripts: str, /, *operands: Any, optimize: object = False) -> Tensor:
    if not isinstance(subscripts, str):
        raise UnsupportedError("np.einsum: on a device, give the subscripts as one string")
    tensors = alike(operands)
    terms, wanted = _labels(subscripts, [x.ndim for x in tensors])
    waiting = [_without_repeats(x, labels) for x, labels in zip(tensors, terms, strict=True)]
    x, labels = waiting.pop(0)
    while waiting:
        y, others = waiting.pop(0)
        x, labels = _contract(x, labels, y, others, wanted + "".join(term for _, term in waiting))
    x, labels = _summed(x, labels, wanted)
    return tensor(_ordered(x, labels, wanted), x, tensors[0].dtype)


def _labels(subscripts: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """A letter for each axis of the operands and of the result. Those of "..." are not ASCII."""
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    terms = given.split(",")
    letters = given.replace("...", "").replace(",", "")
    extra = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=False)]
    fits = all(n >= 0 if "..." in t else n == 0 for t, n in zip(terms, extra, strict=False))
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in letters if letters.count(c) == 1))
    named = wanted.replace("...", "", 1)
    if not (
        fits
        and len(terms) == len(ranks)
        and set(letters) <= set(string.ascii_letters)
        and set(named) <= set(letters)
        and len(set(named)) == len(named)
        and ("..." in wanted or not max(extra))
    ):
        raise InvalidValueError(f"np.einsum: {subscripts!r} does not fit operands of {ranks} axes")
    rest = "".join(chr(256 + n) for n in range(max(extra)))
    terms = [t.replace("...", rest[len(rest) - n :]) for t, n in zip(terms, extra, strict=True)]
    return terms, wanted.replace("...", rest)


def _without_repeats(x: Tensor, labels: str) -> tuple[Tensor, str]:
    for label in labels:
        if labels.count(label) > 1:
            first, last = labels.index(label), labels.rindex(label)
            require(x.shape[first] == x.shape[last], f"np.einsum: the sizes of {label!r} differ")
            x = np.diagonal(x, 0, first, last)
            rest = labels[:first] + labels[first + 1 : last] + labels[last + 1 :]
            return _without_repeats(x, rest + label)
    return x, labels


def _summed(x: Tensor, labels: str, needed: str) -> tuple[Tensor, str]:
    axes = tuple(axis for axis, label in enumerate(labels) if label not in needed)
    return x.sum(axes) if axes else x, "".join(label for label in labels if label in needed)


def _ordered(x: Tensor, labels: str, order: str) -> Tensor:
    return x if labels == order else x.transpose([labels.index(label) for label in order])


def _contract(a: Tensor, left: str, b: Tensor, right: str, needed: str) -> tuple[Tensor, str]:
    """One batched matrix product."""
    (a, left), (b, right) = _summed(a, left, right + needed), _summed(b, right, left + needed)
    sizes = dict(zip(right, b.shape, strict=True))
    for label, size in zip(left, a.shape, strict=True):
        (sizes[label],) = broadcast((size,), (sizes.get(label, 1),))
    batch = "".join(c for c in left if c in right and c in needed)
    depth = "".join(c for c in left if c in right and c not in needed)
    rows = "".join(c for c in left if c not in right)
    columns = "".join(c for c in right if c not in left)

    def matrices(x: Tensor, labels: str, *groups: str) -> Tensor:
        x = _ordered(stretched(x, tuple(sizes[c] for c in labels)), labels, "".join(groups))
        return reshaped(x, [math.prod(sizes[c] for c in group) for group in groups])

    lead = [batch] if batch else []
    a, b = matrices(a, left, *lead, rows, depth), matrices(b, right, *lead, depth, columns)
    # With no rows and columns to tile, or nothing to add up, a generated kernel does better.
    product = matmul(a, b) if depth and (rows or columns) else Matmul().decompose(a, b)
    return reshaped(product, [sizes[c] for c in batch + rows + columns]), batch + rows + columns
