"""The methods for maps, reductions, rows, layout and users' own ops."""

import math
import numbers
from collections.abc import Iterable
from typing import cast

from trueno.core.errors import InvalidTypeError, InvalidValueError
from trueno.core.numbers import real_number, whole_number
from trueno.graph.custom import CustomOp
from trueno.graph.methods.base import Builder, Id, graph_of, queue
from trueno.graph.numpy.indexing import updated
from trueno.graph.numpy.ordering import top_k
from trueno.graph.numpy.reductions import Axes, reduce
from trueno.graph.ops import activations, elementwise, functions, layout, reductions, rows
from trueno.graph.ops.custom import Custom
from trueno.graph.value import Value
from trueno.quant.host import as_shape


class TensorMethods(Builder[Id]):
    def relu(self, x: Id) -> Id:
        """max(x, 0)."""
        return queue(self, activations.relu, x)

    def leaky_relu(self, x: Id, negative_slope: float = 0.01) -> Id:
        """x, or negative_slope * x below 0."""
        return queue(self, activations.LeakyRelu(negative_slope), x)

    def elu(self, x: Id, alpha: float = 1.0) -> Id:
        """x, or alpha * (exp(x) - 1) below 0."""
        return queue(self, activations.Elu(alpha), x)

    def sigmoid(self, x: Id) -> Id:
        """1 / (1 + exp(-x))."""
        return queue(self, activations.sigmoid, x)

    def tanh(self, x: Id) -> Id:
        """The hyperbolic tangent."""
        return queue(self, functions.tanh, x)

    def silu(self, x: Id) -> Id:
        """x * sigmoid(x)."""
        return queue(self, activations.silu, x)

    swish = silu

    def gelu(self, x: Id, approximate: str = "none") -> Id:
        """x times the normal distribution up to x, exactly or in its "tanh" form."""
        if approximate not in ("none", "tanh"):
            raise InvalidValueError(f"gelu: approximate is {approximate!r}; use 'none' or 'tanh'")
        return queue(self, activations.gelu if approximate == "none" else activations.gelu_tanh, x)

    def erf(self, x: Id) -> Id:
        """The error function."""
        return queue(self, functions.erf, x)

    def exp(self, x: Id) -> Id:
        """e ** x."""
        return queue(self, functions.exp, x)

    def sqrt(self, x: Id) -> Id:
        """The square root."""
        return queue(self, functions.sqrt, x)

    def clip(self, x: Id, low: float | None = None, high: float | None = None) -> Id:
        """x, raised to `low` and lowered to `high`."""
        low, high = -math.inf if low is None else low, math.inf if high is None else high
        return queue(self, activations.Clip(low, high), x)

    def scale(self, x: Id, factor: float) -> Id:
        """x * factor."""
        return queue(self, activations.Scale(factor), x)

    def add(self, a: Id, b: Id) -> Id:
        """a + b, for two tensors of one dtype. They broadcast, as in all elementwise ops."""
        return queue(self, elementwise.add, a, b)

    def sub(self, a: Id, b: Id) -> Id:
        """a - b."""
        return queue(self, elementwise.sub, a, b)

    def mul(self, a: Id, b: Id) -> Id:
        """a * b."""
        return queue(self, elementwise.mul, a, b)

    def div(self, a: Id, b: Id) -> Id:
        """a / b."""
        return queue(self, elementwise.div, a, b)

    def swiglu(self, gate: Id, up: Id) -> Id:
        """silu(gate) * up."""
        return queue(self, activations.swiglu, gate, up)

    def dot(self, a: Id, b: Id) -> Id:
        """The inner product of two vectors."""
        return queue(self, reductions.Dot(), a, b)

    def sum(self, x: Id, axis: Axes = None, keepdims: bool = False) -> Id:
        """The sum over an axis, several, or all."""
        return _reduced(self, reductions.Sum, x, axis, keepdims)

    def mean(self, x: Id, axis: Axes = None, keepdims: bool = False) -> Id:
        """The mean over an axis, several, or all."""
        return _reduced(self, reductions.Mean, x, axis, keepdims)

    def max(self, x: Id, axis: Axes = None, keepdims: bool = False) -> Id:
        """The largest value, or NaN if there is one."""
        return _reduced(self, reductions.Max, x, axis, keepdims)

    def min(self, x: Id, axis: Axes = None, keepdims: bool = False) -> Id:
        """The smallest value, or NaN if there is one."""
        return _reduced(self, reductions.Min, x, axis, keepdims)

    def argmax(self, x: Id, axis: int | None = None, keepdims: bool = False) -> Id:
        """The index of the first largest value, as i32."""
        return _reduced(self, reductions.Argmax, x, axis, keepdims)

    def topk(self, x: Id, k: int, axis: int = -1, largest: bool = True) -> tuple[Id, Id]:
        """The `k` largest or smallest values in order, and their indices. Ties go to the first."""
        graph_of(self).node(x)
        return top_k(x, whole_number("k", k), whole_number("axis", axis), largest)

    def scatter(self, x: Id, key: object, value: object, combine: str = "set") -> Id:
        """What `x[key] = value` would leave in `x`. With `combine`, one of "add", "multiply",
        "maximum" and "minimum", what `np.add.at(x, key, value)` and its like would."""
        graph_of(self).node(x)
        return cast(Id, updated(x, key, value, combine))

    def softmax(self, x: Id) -> Id:
        """exp(x) over its sum along the last axis."""
        return queue(self, rows.Softmax(), x)

    def log_softmax(self, x: Id) -> Id:
        """The logarithm of `softmax`."""
        return queue(self, rows.LogSoftmax(), x)

    def rms_norm(self, x: Id, gamma: Id, eps: float = 1e-6) -> Id:
        """x / sqrt(mean(x * x) + eps) * gamma, along the last axis."""
        return queue(self, rows.RmsNorm(eps), x, gamma)

    def layer_norm(self, x: Id, gamma: Id, beta: Id, eps: float = 1e-5) -> Id:
        """rms_norm(x - mean(x), gamma, eps) + beta."""
        return queue(self, rows.LayerNorm(eps), x, gamma, beta)

    def reshape(self, x: Id, shape: int | Iterable[int]) -> Id:
        """The same values in another shape, in which one size may be -1. It copies nothing."""
        return queue(self, layout.Reshape(as_shape(shape, smallest=-1)), x)

    def transpose(self, x: Id, axes: Iterable[int] | None = None) -> Id:
        """The axes in another order, or reversed."""
        if axes is not None:
            listed = axes if isinstance(axes, Iterable) else [axes]
            axes = tuple(whole_number("an axis", axis) for axis in listed)
        return queue(self, layout.Transpose(axes), x)

    def slice(
        self,
        x: Id,
        start: int | None = None,
        stop: int | None = None,
        step: int = 1,
        *,
        axis: int = 0,
    ) -> Id:
        """`start:stop:step` along one axis, as in Python."""
        return queue(self, layout.Slice(start, stop, step, axis), x)

    def concat(self, tensors: Iterable[Id], axis: int = 0) -> Id:
        """The tensors, end to end along an axis."""
        if not isinstance(tensors, Iterable) or isinstance(tensors, Value):
            raise InvalidTypeError(f"concat: takes a list of tensors, not {tensors!r}")
        return queue(self, layout.Concat(axis), *tensors)

    def copy(self, x: Id) -> Id:
        """The same values."""
        return queue(self, layout.Copy(), x)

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
        return queue(self, Custom(op, checked), *inputs)


def _reduced(
    builder: Builder[Id], record: type[reductions.AlongAxis], x: Id, axis: Axes, keepdims: bool
) -> Id:
    graph_of(builder).node(x)
    return cast(Id, reduce(record, x, axis, keepdims))
