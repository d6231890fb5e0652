"""`KernelDispatch`: the methods that users override, and the walk that calls them.

trueno's own dispatchers override none of them. They define `_lower`, to which each one leads, and
which goes by the node's record.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from trueno.core.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from trueno.graph.builder import ComputeGraph
from trueno.graph.methods.base import graph_of
from trueno.graph.node import TensorNode, runs
from trueno.graph.op import RECORDS, FurtherResult, Op
from trueno.graph.passes.decompose import decompose
from trueno.graph.released import TensorOp, method_name
from trueno.quant.formats import element_type
from trueno.quant.tensor import HostTensor, host_tensor


class KernelDispatch:
    """A method for each op or family of ops. All take `(node, out, *inputs)`.

    `out` and the inputs are whatever `storage` returns: NumPy arrays here, and `Buffer`s in the
    dispatcher of a backend.
    """

    #: Whether `_lower` takes nodes that fusion has merged.
    _fuses = False

    def storage(self, node: TensorNode) -> Any:
        """What stands for the value of `node`. It is asked once for each node."""
        if node.value is not None:
            return node.value
        return np.zeros(node.shape, element_type(node.dtype).numpy)

    def supports(self, node: TensorNode) -> bool:
        """Whether to dispatch this node. If not, it is replaced by the ops that it is made of."""
        record = type(node.operation)
        return method_name(record) != "dispatch_op" or self._overrides(record)

    def supports_fusion(self, op: TensorOp) -> bool:
        """Whether nodes of this op may be merged with others, and arrive with `node.fused`."""
        return self._fuses and not self._overrides(RECORDS.get(op.value, FurtherResult))

    def dispatch_mul_mat(self, node: TensorNode, out: Any, x: Any, weight: Any, /) -> None:
        self._lower(node, out, x, weight)

    def dispatch_rms_norm(self, node: TensorNode, out: Any, x: Any, gamma: Any, /) -> None:
        self._lower(node, out, x, gamma)

    def dispatch_layer_norm(
        self, node: TensorNode, out: Any, x: Any, gamma: Any, beta: Any, /
    ) -> None:
        self._lower(node, out, x, gamma, beta)

    def dispatch_add(self, node: TensorNode, out: Any, a: Any, b: Any, /) -> None:
        self._lower(node, out, a, b)

    def dispatch_mul(self, node: TensorNode, out: Any, a: Any, b: Any, /) -> None:
        self._lower(node, out, a, b)

    def dispatch_silu(self, node: TensorNode, out: Any, x: Any, /) -> None:
        self._lower(node, out, x)

    def dispatch_unary(self, node: TensorNode, out: Any, x: Any, /) -> None:
        """Every elementwise op of one input but SILU."""
        self._lower(node, out, x)

    def dispatch_binary(self, node: TensorNode, out: Any, a: Any, b: Any, /) -> None:
        """Every elementwise op of two inputs but ADD and MUL."""
        self._lower(node, out, a, b)

    def dispatch_reduce(self, node: TensorNode, out: Any, *inputs: Any) -> None:
        """DOT, SUM, MEAN, MAX, MIN, ARGMAX and the other reductions."""
        self._lower(node, out, *inputs)

    def dispatch_softmax(self, node: TensorNode, out: Any, x: Any, /) -> None:
        """SOFT_MAX and LOG_SOFT_MAX."""
        self._lower(node, out, x)

    def dispatch_matmul(self, node: TensorNode, out: Any, a: Any, b: Any, /) -> None:
        self._lower(node, out, a, b)

    def dispatch_get_rows(self, node: TensorNode, out: Any, weight: Any, ids: Any, /) -> None:
        self._lower(node, out, weight, ids)

    def dispatch_rope(self, node: TensorNode, out: Any, x: Any, positions: Any, /) -> None:
        self._lower(node, out, x, positions)

    def dispatch_attention(
        self, node: TensorNode, out: Any, q: Any, k: Any, v: Any, /, *extra: Any
    ) -> None:
        """`extra` is nothing, a mask, or a cache's keys, values, positions and pages."""
        self._lower(node, out, q, k, v, *extra)

    def dispatch_copy(self, node: TensorNode, out: Any, x: Any, /) -> None:
        self._lower(node, out, x)

    def dispatch_reshape(self, node: TensorNode, out: Any, x: Any, /) -> None:
        self._lower(node, out, x)

    def dispatch_layout(self, node: TensorNode, out: Any, *inputs: Any) -> None:
        """TRANSPOSE, SLICE, CONCAT and broadcasts."""
        self._lower(node, out, *inputs)

    def dispatch_custom(self, node: TensorNode, out: Any, *inputs: Any) -> None:
        """A `CustomOp`, which is `node.params.custom`."""
        self._lower(node, out, *inputs)

    def dispatch_op(self, node: TensorNode, out: Any, *inputs: Any) -> None:
        """Any other op, whose attributes are in `node.operation`. If it has several results, `out`
        is a tuple."""
        self._lower(node, out, *inputs)

    def _lower(self, node: TensorNode, out: Any, *inputs: Any) -> None:
        raise UnsupportedError(
            f"{type(self).__name__} cannot run {node.op.name} ({node.label}): "
            f"it does not override {method_name(type(node.operation))}"
        )

    def _overrides(self, record: type[Op]) -> bool:
        name = method_name(record)
        return getattr(type(self), name) is not getattr(KernelDispatch, name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def may_fuse(dispatcher: KernelDispatch, record: type[Op]) -> bool:
    """`supports_fusion`, asked of a record."""
    try:
        op = TensorOp(record.name)
    except ValueError:  # It was defined outside `graph/ops`, so users have no name for it.
        return dispatcher._fuses and not dispatcher._overrides(record)
    return dispatcher.supports_fusion(op)


def walk(steps: Iterable[TensorNode], dispatcher: KernelDispatch, values: Mapping[int, Any]) -> int:
    """Dispatch the ops among `steps`, in order, and count them."""
    ops = [node for node in steps if runs(node)]
    for node in ops:
        method = getattr(dispatcher, method_name(type(node.operation)))
        outs = tuple(values[index] for index in (node.index, *node.further_results))
        method(node, outs if len(outs) > 1 else outs[0], *(values[i] for i in node.inputs))
    return len(ops)


def fitted(name: str, node: TensorNode, data: object) -> HostTensor:
    """A copy of `data` in the type of the leaf `node`, whose shape it must have."""
    tensor = host_tensor(data, node.dtype)
    if tensor.shape != node.shape:
        raise InvalidValueError(f"{name} has shape {node.shape}, but the data has {tensor.shape}")
    return tensor


def execute_graph(
    graph: ComputeGraph, dispatcher: KernelDispatch, inputs: Mapping[str, object] | None = None
) -> int:
    """Call `dispatcher` for each op of `graph`, in order and unfused. Returns how many.

    `inputs` gives arrays for named inputs, for a dispatcher that computes on the host.
    """
    if not isinstance(graph, ComputeGraph) or not isinstance(dispatcher, KernelDispatch):
        raise InvalidTypeError("execute_graph takes a ComputeGraph and a KernelDispatch instance")
    leaves = graph_of(graph).inputs
    steps = decompose(graph.nodes, graph.nodes, {}, dispatcher.supports).nodes
    values = {node.index: dispatcher.storage(node) for node in steps}
    for name, data in (inputs or {}).items():
        if name not in leaves:
            raise InvalidValueError(f"unknown input {name!r}; the graph has {list(leaves)}")
        values[leaves[name]] = fitted(f"input {name!r}", graph.nodes[leaves[name]], data)
    return walk(steps, dispatcher, values)
