"""The op methods that `ComputeGraph` and `GpuCommandBatch` share."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

from trueno.core.errors import InvalidTypeError, InvalidValueError
from trueno.graph.cache import CacheView
from trueno.graph.custom import CustomOp
from trueno.graph.node import NodeId, OpParams, Resident, real_number, whole_number
from trueno.graph.node import TensorOp as Op
from trueno.quant.host import as_shape

Id = TypeVar("Id", bound=NodeId)


class OpMethods(ABC, Generic[Id]):
    """Each method checks its shapes, adds one node, and returns the node's id."""

    @abstractmethod
    def _add(self, op: Op, inputs: Sequence[NodeId | Resident], params: OpParams) -> Id: ...

    def _op(self, op: Op, /, *inputs: NodeId | Resident, **params: Any) -> Id:
        return self._add(op, inputs, OpParams(**params))

    def relu(self, x: Id) -> Id:
        return self._op(Op.RELU, x)

    def leaky_relu(self, x: Id, negative_slope: float = 0.01) -> Id:
        return self._op(Op.LEAKY_RELU, x, negative_slope=negative_slope)

    def elu(self, x: Id, alpha: float = 1.0) -> Id:
        return self._op(Op.ELU, x, alpha=alpha)

    def sigmoid(self, x: Id) -> Id:
        return self._op(Op.SIGMOID, x)

    def tanh(self, x: Id) -> Id:
        return self._op(Op.TANH, x)

    def silu(self, x: Id) -> Id:
        return self._op(Op.SILU, x)

    swish = silu

    def gelu(self, x: Id, approximate: str = "none") -> Id:
        if approximate not in ("none", "tanh"):
            raise InvalidValueError(f"gelu: approximate is {approximate!r}; use 'none' or 'tanh'")
        return self._op(Op.GELU if approximate == "none" else Op.GELU_TANH, x)

    def exp(self, x: Id) -> Id:
        return self._op(Op.EXP, x)

    def sqrt(self, x: Id) -> Id:
        return self._op(Op.SQRT, x)

    def clip(self, x: Id, low: float | None = None, high: float | None = None) -> Id:
        low, high = -math.inf if low is None else low, math.inf if high is None else high
        return self._op(Op.CLIP, x, low=low, high=high)

    def scale(self, x: Id, factor: float) -> Id:
        return self._op(Op.SCALE, x, factor=factor)

    def add(self, a: Id, b: Id) -> Id:
        return self._op(Op.ADD, a, b)

    def sub(self, a: Id, b: Id) -> Id:
        return self._op(Op.SUB, a, b)

    def mul(self, a: Id, b: Id) -> Id:
        return self._op(Op.MUL, a, b)

    def div(self, a: Id, b: Id) -> Id:
        return self._op(Op.DIV, a, b)

    def swiglu(self, gate: Id, up: Id) -> Id:
        """silu(gate) * up."""
        return self._op(Op.SWIGLU, gate, up)

    def dot(self, a: Id, b: Id) -> Id:
        """The inner product of two vectors."""
        return self._op(Op.DOT, a, b)

    def sum(self, x: Id, axis: int | None = None) -> Id:
        return self._op(Op.SUM, x, axis=axis)

    def mean(self, x: Id, axis: int | None = None) -> Id:
        return self._op(Op.MEAN, x, axis=axis)

    def max(self, x: Id, axis: int | None = None) -> Id:
        return self._op(Op.MAX, x, axis=axis)

    def min(self, x: Id, axis: int | None = None) -> Id:
        return self._op(Op.MIN, x, axis=axis)

    def argmax(self, x: Id, axis: int | None = None) -> Id:
        """The index of the first largest value, as i32."""
        return self._op(Op.ARGMAX, x, axis=axis)

    def softmax(self, x: Id) -> Id:
        return self._op(Op.SOFT_MAX, x)

    def log_softmax(self, x: Id) -> Id:
        return self._op(Op.LOG_SOFT_MAX, x)

    def rms_norm(self, x: Id, gamma: Id, eps: float = 1e-6) -> Id:
        return self._op(Op.RMS_NORM, x, gamma, eps=eps)

    def layer_norm(self, x: Id, gamma: Id, beta: Id, eps: float = 1e-5) -> Id:
        return self._op(Op.LAYER_NORM, x, gamma, beta, eps=eps)

    def matmul(self, a: Id, b: Id) -> Id:
        """a @ b, with batch axes that broadcast."""
        return self._op(Op.MATMUL, a, b)

    def mul_mat(self, x: Id, w: Id) -> Id:
        """x @ w.T, for `w` in any weight format."""
        return self._op(Op.MUL_MAT, x, w)

    def get_rows(self, w: Id, ids: Id) -> Id:
        """w[ids] as float32, for `w` in any weight format."""
        return self._op(Op.GET_ROWS, w, ids)

    def rope(
        self, x: Id, positions: Id, heads: int = 1, theta: float = 10000.0, style: str = "normal"
    ) -> Id:
        """Rotate each head of (..., tokens, heads * head_dim) by its token's position.

        "normal" pairs the values (2i, 2i + 1) of a head, and "neox" (i, i + head_dim / 2).
        """
        return self._op(Op.ROPE, x, positions, heads=heads, theta=theta, style=style)

    def attention(
        self,
        q: Id,
        k: Id,
        v: Id,
        heads: int = 1,
        kv_heads: int | None = None,
        causal: bool = True,
        mask: Id | None = None,
        cache: CacheView | None = None,
    ) -> Id:
        """Scaled dot-product attention on (..., tokens, heads * head_dim).

        With `causal`, the queries are the last tokens of the keys' sequence. `mask` broadcasts
        to (..., heads, queries, keys): f32 is added to the scores, and i32 hides keys where it
        is 0. `cache`, from `KvCache.at`, rotates q and k, stores k and v, and attends to all
        that it holds up to each row's position.
        """
        inputs: list[NodeId | Resident] = [q, k, v] if mask is None else [q, k, v, mask]
        if cache is not None:
            if not isinstance(cache, CacheView):
                raise InvalidTypeError(f"attention: cache is {cache!r}; pass KvCache.at(positions)")
            inputs += [cache.keys, cache.values, cache.positions, cache.pages]
        settings = cache and cache.settings
        return self._op(
            Op.ATTENTION, *inputs, heads=heads, kv_heads=kv_heads, causal=causal, cache=settings
        )

    def reshape(self, x: Id, shape: int | Iterable[int]) -> Id:
        """The same values in another shape, in which one size may be -1. It copies nothing."""
        return self._op(Op.RESHAPE, x, shape=as_shape(shape, smallest=-1))

    def transpose(self, x: Id, axes: Iterable[int] | None = None) -> Id:
        if axes is not None:
            listed = axes if isinstance(axes, Iterable) else [axes]
            axes = tuple(whole_number("an axis", axis) for axis in listed)
        return self._op(Op.TRANSPOSE, x, axes=axes)

    def slice(
        self,
        x: Id,
        start: int | None = None,
        stop: int | None = None,
        step: int = 1,
        *,
        axis: int = 0,
    ) -> Id:
        """`start:stop:step` along one axis, as in Python. The step is positive."""
        return self._op(Op.SLICE, x, start=start, stop=stop, step=step, axis=axis)

    def concat(self, tensors: Iterable[Id], axis: int = 0) -> Id:
        if not isinstance(tensors, Iterable):
            raise InvalidTypeError(f"concat: takes a list of tensors, not {tensors!r}")
        return self._op(Op.CONCAT, *tensors, axis=axis)

    def copy(self, x: Id) -> Id:
        return self._op(Op.COPY, x)

    def apply(self, op: CustomOp, /, *inputs: Id, **scalars: float) -> Id:
        """Queue a `CustomOp`. Its kernel receives `scalars` by name."""
        if not isinstance(op, CustomOp):
            raise InvalidTypeError(f"apply: takes a CustomOp, not {op!r}")
        if taken := sorted(scalars.keys() & {"out", "size", "groups", *op.inputs}):
            raise InvalidValueError(f"{op.name}: the name {taken[0]!r} is taken; rename the scalar")
        checked = {
            name: (whole_number if isinstance(v, numbers.Integral) else real_number)(name, v)
            for name, v in scalars.items()
        }
        return self._op(Op.CUSTOM, *inputs, custom=op, scalars=checked)
