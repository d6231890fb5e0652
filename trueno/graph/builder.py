"""`ComputeGraph`: the front end with named inputs and outputs."""

from collections.abc import Iterable
from typing import Any, cast

from trueno.core.errors import InvalidTypeError, InvalidValueError
from trueno.graph.drawing import Drawing
from trueno.graph.graph import Graph
from trueno.graph.handle import NodeId
from trueno.graph.methods import OpMethods
from trueno.graph.methods.base import graph_of, queue
from trueno.graph.node import runs
from trueno.graph.op import RECORDS
from trueno.graph.released import OpParams, TensorOp, operation_from
from trueno.quant.host import as_shape
from trueno.quant.tensor import checked_dtype


class ComputeGraph(OpMethods[NodeId]):
    """Tensor ops to be compiled for a device, or walked by a `KernelDispatch`."""

    def __init__(self) -> None:
        super().__init__(Graph(NodeId))
        #: A `TensorNode` for each leaf and op, which its handle indexes.
        self.nodes = graph_of(self).nodes

    @property
    def n_leafs(self) -> int:
        """The number of inputs and constants."""
        return sum(node.is_leaf for node in self.nodes)

    @property
    def n_ops(self) -> int:
        """The number of ops, as they were written."""
        return sum(map(runs, self.nodes))

    def input(self, name: str, shape: int | Iterable[int], dtype: str = "f32") -> NodeId:
        """A tensor that each run supplies under `name`."""
        return self.add_leaf(shape, dtype, name)

    def constant(self, value: object, dtype: str | None = None) -> NodeId:
        """A copy of an array or a `QuantizedArray`, or a `Buffer`, which is not copied."""
        return cast(NodeId, graph_of(self).constant(value, dtype))

    def output(self, name: str, node: NodeId) -> NodeId:
        """Make `node` a result of each run, under `name`."""
        graph = graph_of(self)
        _check_name("output", name, graph.outputs)
        graph.outputs[name] = graph.node(node).index
        return node

    def add_leaf(
        self, shape: int | Iterable[int], dtype: str = "f32", name: str | None = None
    ) -> NodeId:
        """An input. Without a name it is called "leaf" and its index, as in "leaf0"."""
        graph = graph_of(self)
        name = f"leaf{len(self.nodes)}" if name is None else name
        _check_name("input", name, graph.inputs)
        leaf: NodeId = graph.leaf(as_shape(shape), checked_dtype(dtype), name=name)
        graph.inputs[name] = int(leaf)
        return leaf

    def add_op(
        self, op: TensorOp, inputs: Iterable[NodeId | int], params: OpParams | None = None
    ) -> NodeId:
        """An op on earlier nodes, given by their handles or their plain indices."""
        if not isinstance(op, TensorOp) or op.value not in RECORDS:
            raise InvalidValueError(f"add_op: {op!r} is not an op; add_leaf adds leaves")
        listed = isinstance(inputs, Iterable) and not isinstance(inputs, NodeId)
        if not listed or not isinstance(params, OpParams | None):
            raise InvalidTypeError("add_op: takes a TensorOp, a list of inputs and an OpParams")
        ids: list[Any] = list(inputs)
        for position, index in enumerate(ids):
            if type(index) is int:
                if not 0 <= index < len(self.nodes):
                    raise InvalidValueError(
                        f"{op.value}: input {index} is missing from a graph of "
                        f"{len(self.nodes)} nodes"
                    )
                ids[position] = graph_of(self).handle(index)
        return queue(self, operation_from(op, params or OpParams()), *ids)

    def draw(self) -> Drawing:
        """The graph as written. `Program.draw` shows it after fusion."""
        return Drawing.of(self.nodes, graph_of(self).outputs)

    def __repr__(self) -> str:
        graph = graph_of(self)
        return (
            f"ComputeGraph({self.n_ops} ops, {self.n_leafs} leaves, "
            f"inputs={list(graph.inputs)}, outputs={list(graph.outputs)})"
        )

    def _repr_markdown_(self) -> str:
        return self.draw().markdown


def _check_name(kind: str, name: object, taken: dict[str, int]) -> None:
    if not isinstance(name, str):
        raise InvalidTypeError(f"an {kind} is named by a string, not {name!r}")
    if name in taken:
        raise InvalidValueError(f"the graph already has an {kind} named {name!r}")
