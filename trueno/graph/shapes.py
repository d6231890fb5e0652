"""Shape rules. Each checks an op's inputs and gives the shape and type of its result."""

import math
from collections.abc import Sequence
from itertools import zip_longest

from trueno.core.errors import InvalidTypeError, InvalidValueError, OutOfRangeError
from trueno.graph.cache import Rotary
from trueno.graph.node import OpParams, TensorNode
from trueno.quant.host import Shape, as_shape
from trueno.quant.tensor import PLAIN_TYPES

Result = tuple[Shape, str]

#: A head's values and a tile of keys must fit in the shared memory of a workgroup.
MAX_HEAD_DIM = 512


def _require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidValueError(message)


def _floats(*nodes: TensorNode) -> None:
    for node in nodes:
        if node.dtype != "f32":
            use = "ids and positions" if node.dtype == "i32" else "mul_mat's or get_rows' weights"
            raise InvalidTypeError(f"needs f32, but an input is {node.dtype}, which is for {use}")


def _integers(name: str, node: TensorNode) -> None:
    if node.dtype != "i32":
        raise InvalidTypeError(f'{name} is {node.dtype}; create it with dtype="i32"')


def _plain(node: TensorNode) -> str:
    if node.dtype not in PLAIN_TYPES:
        _floats(node)
    return node.dtype


def _has_axes(name: str, node: TensorNode, count: int) -> None:
    _require(len(node.shape) >= count, f"{name} has shape {node.shape}, not {count} or more axes")


def _weights(w: TensorNode) -> Shape:
    _require(len(w.shape) == 2, f"w has shape {w.shape}, but must be (rows, columns)")
    _require(w.dtype != "i32", "w is i32, but must be f32 or a weight format")
    return w.shape


def axis_index(axis: int, shape: Shape) -> int:
    if not -len(shape) <= axis < len(shape):
        raise OutOfRangeError(f"axis {axis} is out of range for shape {shape}")
    return axis % len(shape)


def broadcast(a: Shape, b: Shape) -> Shape:
    pairs = list(zip_longest(a[::-1], b[::-1], fillvalue=1))[::-1]
    _require(all(m == n or 1 in (m, n) for m, n in pairs), f"shapes {a} and {b} do not broadcast")
    return tuple(n if m == 1 else m for m, n in pairs)


def elementwise(params: OpParams, *inputs: TensorNode) -> Result:
    _floats(*inputs)
    return broadcast(inputs[0].shape, inputs[-1].shape), "f32"


def dot(params: OpParams, a: TensorNode, b: TensorNode) -> Result:
    _floats(a, b)
    _require(
        len(a.shape) == 1 and a.shape == b.shape,
        f"needs two vectors of one length, not {a.shape} and {b.shape}; matmul takes matrices",
    )
    return (), "f32"


def reduction(params: OpParams, x: TensorNode) -> Result:
    _floats(x)
    if params.axis is None:
        return (), "f32"
    axis = axis_index(params.axis, x.shape)
    return x.shape[:axis] + x.shape[axis + 1 :], "f32"


def extreme(params: OpParams, x: TensorNode) -> Result:
    shape, dtype = reduction(params, x)
    _require(x.size or not math.prod(shape), f"shape {x.shape} has no values to choose from")
    return shape, dtype


def argmax(params: OpParams, x: TensorNode) -> Result:
    return extreme(params, x)[0], "i32"


def along_rows(params: OpParams, x: TensorNode, *gains: TensorNode) -> Result:
    _floats(x, *gains)
    _has_axes("x", x, 1)
    _require(0 <= params.eps < math.inf, f"eps must be finite and not negative, not {params.eps}")
    for name, gain in zip(("gamma", "beta"), gains, strict=False):
        _require(
            gain.shape == x.shape[-1:],
            f"x has {x.shape[-1]} columns but {name} has shape {gain.shape}",
        )
    return x.shape, "f32"


def matmul(params: OpParams, a: TensorNode, b: TensorNode) -> Result:
    _floats(a, b)
    _has_axes("a", a, 1)
    _has_axes("b", b, 1)
    depth, columns = b.shape[-2:][0], b.shape[-2:][1:]
    _require(
        a.shape[-1] == depth,
        f"a {a.shape} has {a.shape[-1]} columns but b {b.shape} has {depth} rows",
    )
    return broadcast(a.shape[:-2], b.shape[:-2]) + a.shape[-2:-1] + columns, "f32"


def mul_mat(params: OpParams, x: TensorNode, w: TensorNode) -> Result:
    _floats(x)
    _has_axes("x", x, 1)
    rows, columns = _weights(w)
    _require(x.shape[-1] == columns, f"x has {x.shape[-1]} columns but w has {columns}")
    return (*x.shape[:-1], rows), "f32"


def get_rows(params: OpParams, w: TensorNode, ids: TensorNode) -> Result:
    _integers("ids", ids)
    rows, columns = _weights(w)
    _require(rows or not ids.size, "w has no rows")
    return (*ids.shape, columns), "f32"


def _head_dim(name: str, x: TensorNode, heads: int) -> int:
    _has_axes(name, x, 2)
    _require(
        heads > 0 and x.shape[-1] % heads == 0,
        f"{name} has {x.shape[-1]} columns, which do not divide into {heads} heads",
    )
    return x.shape[-1] // heads


def rope(params: OpParams, x: TensorNode, positions: TensorNode) -> Result:
    _floats(x)
    _integers("positions", positions)
    Rotary.from_theta(_head_dim("x", x, params.heads), params.theta, params.style)
    _require(
        positions.shape in (x.shape[:-1], x.shape[-2:-1]),
        f"x {x.shape} has {x.shape[-2]} tokens but positions has shape {positions.shape}",
    )
    return x.shape, "f32"


def attention(
    params: OpParams, q: TensorNode, k: TensorNode, v: TensorNode, *extra: TensorNode
) -> Result:
    _floats(q, k, v)
    heads = params.heads
    kv_heads = heads if params.kv_heads is None else params.kv_heads
    head_dim, key_dim = _head_dim("q", q, heads), _head_dim("k", k, kv_heads)
    _require(heads % kv_heads == 0, f"{heads} heads cannot share {kv_heads} kv_heads evenly")
    _require(head_dim == key_dim, f"a head of q has {head_dim} values but one of k has {key_dim}")
    _require(head_dim <= MAX_HEAD_DIM, f"heads have {head_dim} values; the limit is {MAX_HEAD_DIM}")
    _require(k.shape == v.shape, f"k has shape {k.shape} but v has {v.shape}")
    _require(q.shape[:-2] == k.shape[:-2], f"q {q.shape} and k {k.shape} differ in batch axes")
    if params.cache:
        _require(params.causal, "a cache is always causal")
        _require(len(extra) == 4, "a cache brings keys, values, positions and pages, and no mask")
        _cached_rows(q, k, (kv_heads, head_dim), *extra)
    elif extra:
        _require(len(extra) == 1, f"takes q, k, v and a mask, not {3 + len(extra)} inputs")
        _plain(extra[0])
        scores = (*q.shape[:-2], heads, q.shape[-2], k.shape[-2])
        _require(
            broadcast(extra[0].shape, scores) == scores,
            f"mask {extra[0].shape} does not broadcast to (..., heads, queries, keys) {scores}",
        )
    return q.shape, "f32"


def _cached_rows(q: TensorNode, k: TensorNode, heads: Shape, *cache: TensorNode) -> None:
    keys, _, positions, pages = cache
    _integers("positions", positions)
    _integers("pages", pages)
    _require(
        len(q.shape) == 2 and q.shape[:1] == k.shape[:1] == positions.shape,
        f"with a cache, q {q.shape}, k {k.shape} and positions {positions.shape} "
        "need one row for each token",
    )
    held = keys.shape[1::2]
    _require(held == heads, f"the cache holds (kv_heads, head_dim) {held} but k has {heads}")
    _require(
        pages.shape and pages.shape[:-1] in ((), positions.shape),
        f"pages has shape {pages.shape}, not (pages,) or ({q.shape[0]}, pages)",
    )


def reshape(params: OpParams, x: TensorNode) -> Result:
    shape = as_shape(params.shape, smallest=-1)
    known = math.prod(size for size in shape if size != -1)
    if shape.count(-1) == 1 and known:
        shape = tuple(x.size // known if size == -1 else size for size in shape)
    _require(
        -1 not in shape and math.prod(shape) == x.size,
        f"x {x.shape} has {x.size} values, which do not fill shape {params.shape}",
    )
    return shape, _plain(x)


def permutation(params: OpParams, shape: Shape) -> Sequence[int]:
    if params.axes is None:
        return range(len(shape))[::-1]
    axes = [axis_index(axis, shape) for axis in params.axes]
    _require(
        sorted(axes) == list(range(len(shape))),
        f"axes {params.axes} must name each axis of shape {shape} once",
    )
    return axes


def transpose(params: OpParams, x: TensorNode) -> Result:
    return tuple(x.shape[axis] for axis in permutation(params, x.shape)), _plain(x)


def slice_range(params: OpParams, shape: Shape) -> tuple[int, range]:
    """The axis of a slice, and the indices that it keeps."""
    _require(params.step > 0, f"step must be positive, not {params.step}")
    axis = axis_index(params.axis or 0, shape)
    return axis, range(shape[axis])[params.start : params.stop : params.step]


def sliced(params: OpParams, x: TensorNode) -> Result:
    axis, kept = slice_range(params, x.shape)
    return (*x.shape[:axis], len(kept), *x.shape[axis + 1 :]), _plain(x)


def concat(params: OpParams, first: TensorNode, *others: TensorNode) -> Result:
    axis = axis_index(params.axis or 0, first.shape)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for x in others:
        _require(x.dtype == first.dtype, f"cannot join {first.dtype} and {x.dtype}")
        _require(
            (len(x.shape), x.shape[:axis], x.shape[axis + 1 :])
            == (len(first.shape), before, after),
            f"shapes {first.shape} and {x.shape} differ outside axis {axis}",
        )
    return (*before, sum(x.shape[axis] for x in (first, *others)), *after), _plain(first)


def copy(params: OpParams, x: TensorNode) -> Result:
    return x.shape, _plain(x)


def custom(params: OpParams, *inputs: TensorNode) -> Result:
    op = params.custom
    if op is None:
        raise InvalidValueError("params.custom must be a CustomOp")
    _require(len(inputs) == len(op.inputs), f"takes the inputs {op.inputs}, not {len(inputs)}")
    for node in inputs:
        _plain(node)
    return as_shape(op.shape(*(node.shape for node in inputs))), op.dtype
