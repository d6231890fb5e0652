"""Matrix products, and lookups in a matrix of weights."""

from typing import Any

from trueno.graph.op import Array, Op
from trueno.graph.rules import (
    broadcast,
    check_range,
    common_dtype,
    floats,
    has_axes,
    integers,
    require,
)
from trueno.graph.tensor import Tensor
from trueno.graph.value import Result, Spec
from trueno.quant.formats import is_packed
from trueno.quant.host import Shape


def check_weights(name: str, w: Spec, *axes: str) -> Shape:
    require(
        len(w.shape) == len(axes), f"{name} has shape {w.shape}, but must be ({', '.join(axes)})"
    )
    require(
        w.dtype == "f32" or is_packed(w.dtype),
        f"{name} is {w.dtype}, but must be f32 or a weight format",
    )
    return w.shape


class Matmul(Op):
    """a @ b, with batch axes that broadcast."""

    arity = (2, 2)

    def rule(self, a: Spec, b: Spec) -> Result:
        floats(a, b)
        has_axes("a", a, 1)
        has_axes("b", b, 1)
        depth, columns = b.shape[-2:][0], b.shape[-2:][1:]
        require(
            a.shape[-1] == depth,
            f"a {a.shape} has {a.shape[-1]} columns but b {b.shape} has {depth} rows",
        )
        return Result(broadcast(a.shape[:-2], b.shape[:-2]) + a.shape[-2:-1] + columns)

    def numpy(self, a: Array, b: Array) -> Any:
        return a @ b

    def decompose(self, a: Tensor, b: Tensor) -> Tensor:
        """For any dtype that adds and multiplies."""
        if b.ndim == 1:
            return (a * b).sum(-1)
        return (a[..., None] * (b if a.ndim == 1 else b[..., None, :, :])).sum(-2)


class DoubleMatmul(Op):
    """a @ b in f64, for (batch, rows, depth) and (batch, depth, columns).

    It is apart from `Matmul`, whose kernels, epilogues and tiles are all made for f32.
    """

    arity = (2, 2)

    def rule(self, a: Spec, b: Spec) -> Result:
        common_dtype((a, b), ("f64",))
        require(
            len(a.shape) == len(b.shape) == 3 and (a.shape[0], a.shape[2]) == b.shape[:2],
            f"a {a.shape} and b {b.shape} are not two batches of matrices that fit",
        )
        return Result((*a.shape[:2], b.shape[2]), "f64")

    def numpy(self, a: Array, b: Array) -> Any:
        return a @ b


class MulMat(Op):
    """x @ w.T, for `w` in any weight format."""

    arity = (2, 2)

    def rule(self, x: Spec, w: Spec) -> Result:
        floats(x)
        has_axes("x", x, 1)
        rows, columns = check_weights("w", w, "rows", "columns")
        require(x.shape[-1] == columns, f"x has {x.shape[-1]} columns but w has {columns}")
        return Result((*x.shape[:-1], rows))

    def numpy(self, x: Array, w: Array) -> Any:
        return x @ w.T


class GetRows(Op):
    """w[ids] as float32, for `w` in any weight format."""

    arity = (2, 2)

    def rule(self, w: Spec, ids: Spec) -> Result:
        integers("ids", ids)
        rows, columns = check_weights("w", w, "rows", "columns")
        require(rows or not ids.size, "w has no rows")
        return Result((*ids.shape, columns))

    def numpy(self, w: Array, ids: Array) -> Any:
        check_range("get_rows: id", ids, len(w))
        return w[ids]
