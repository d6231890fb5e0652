"""`ComputeGraph`: a list of nodes in which every input comes before its use."""

from collections.abc import Iterable, Sequence
from typing import Any

from trueno.core.errors import InvalidTypeError, InvalidValueError
from trueno.graph.drawing import Drawing
from trueno.graph.methods import OpMethods
from trueno.graph.node import NodeId, OpParams, Resident, TensorNode, TensorOp
from trueno.graph.table import OPS
from trueno.quant.host import as_shape
from trueno.quant.tensor import HostTensor, checked_dtype, dtype_of, host_tensor


class ComputeGraph(OpMethods[NodeId]):
    """Tensor ops to be compiled for a device, or walked by a `KernelDispatch`."""

    def __init__(self) -> None:
        self.nodes: list[TensorNode] = []
        self._inputs: dict[str, int] = {}
        self._outputs: dict[str, int] = {}
        self._residents: dict[int, NodeId] = {}
        self._id_type: type[NodeId] = NodeId
        # Ids carry this token and not the graph, so that a kept id keeps no weights alive.
        self._token = object()

    @property
    def n_leafs(self) -> int:
        return sum(node.is_leaf for node in self.nodes)

    @property
    def n_ops(self) -> int:
        return len(self.nodes) - self.n_leafs

    def input(self, name: str, shape: int | Iterable[int], dtype: str = "f32") -> NodeId:
        """A tensor that each run supplies under `name`."""
        return self.add_leaf(shape, dtype, name)

    def constant(self, value: object, dtype: str | None = None) -> NodeId:
        """A copy of an array or a `QuantizedArray`, or a `Buffer`, which is not copied."""
        if not isinstance(value, Resident):
            tensor = host_tensor(value, dtype)
            return self._leaf(tensor.shape, dtype_of(tensor), value=tensor)
        if dtype not in (None, value.dtype):
            raise InvalidValueError(f"the Buffer is {value.dtype}, but dtype is {dtype!r}")
        if id(value) not in self._residents:
            self._residents[id(value)] = self._leaf(value.shape, value.dtype, value=value)
        return self._residents[id(value)]

    def output(self, name: str, node: NodeId) -> NodeId:
        """Make `node` a result of each run, under `name`."""
        _check_name("output", name, self._outputs)
        self._outputs[name] = self._node(node).index
        return node

    def add_leaf(
        self, shape: int | Iterable[int], dtype: str = "f32", name: str | None = None
    ) -> NodeId:
        """An input. Without a name it is called "leaf" and its index, as in "leaf0"."""
        name = f"leaf{len(self.nodes)}" if name is None else name
        _check_name("input", name, self._inputs)
        leaf = self._leaf(as_shape(shape), checked_dtype(dtype), name=name)
        self._inputs[name] = int(leaf)
        return leaf

    def add_op(self, op: TensorOp, inputs: Iterable[int], params: OpParams | None = None) -> NodeId:
        """An op on earlier nodes, given by their ids or their plain indices."""
        if not isinstance(op, TensorOp) or op not in OPS:
            raise InvalidValueError(f"add_op: {op!r} is not an op; add_leaf adds leaves")
        if not isinstance(inputs, Iterable) or not isinstance(params, OpParams | None):
            raise InvalidTypeError("add_op: takes a TensorOp, a list of inputs and an OpParams")
        ids: list[Any] = list(inputs)
        for position, index in enumerate(ids):
            if type(index) is int:
                if not 0 <= index < len(self.nodes):
                    raise InvalidValueError(
                        f"{op.value}: input {index} is missing from a graph of "
                        f"{len(self.nodes)} nodes"
                    )
                ids[position] = self._id_type._of(self.nodes[index], self._token)
        return self._add(op, ids, params or OpParams())

    def draw(self) -> Drawing:
        """The graph as written. `Program.draw` shows it after fusion."""
        return Drawing.of(self.nodes, self._outputs)

    def _add(self, op: TensorOp, inputs: Sequence[NodeId | Resident], params: OpParams) -> NodeId:
        definition = OPS[op]
        fewest, most = definition.inputs
        try:
            if not fewest <= len(inputs) <= most:
                wanted = fewest if fewest == most else f"{fewest} to {most}"
                raise InvalidValueError(f"takes {wanted} inputs, not {len(inputs)}")
            if params.cache:
                inputs = [self.constant(x) if isinstance(x, Resident) else x for x in inputs]
            nodes = [self._node(x) for x in inputs]
            shape, dtype = definition.shape(params, *nodes)
        except InvalidValueError as error:
            name = params.custom.name if params.custom else op.value
            raise type(error)(f"{name}: {error}") from None
        indices = tuple(node.index for node in nodes)
        return self._append(TensorNode(len(self.nodes), op, shape, dtype, indices, params))

    def _leaf(
        self,
        shape: tuple[int, ...],
        dtype: str,
        name: str | None = None,
        value: HostTensor | Resident | None = None,
    ) -> NodeId:
        node = TensorNode(len(self.nodes), TensorOp.NONE, shape, dtype, name=name, value=value)
        return self._append(node)

    def _append(self, node: TensorNode) -> NodeId:
        self.nodes.append(node)
        return self._id_type._of(node, self._token)

    def _node(self, given: object) -> TensorNode:
        noun = self._id_type.noun
        if not isinstance(given, NodeId):
            raise InvalidTypeError(
                f"invalid {noun}: got {type(given).__name__}, not the id that an op, "
                "upload, import_buffer, input or constant returns"
            )
        if given._owner is not self._token:
            raise InvalidValueError(f"invalid {noun}: {given!r} is from another batch or graph")
        return self.nodes[given]

    def __repr__(self) -> str:
        return (
            f"ComputeGraph({self.n_ops} ops, {self.n_leafs} leaves, "
            f"inputs={list(self._inputs)}, outputs={list(self._outputs)})"
        )

    def _repr_markdown_(self) -> str:
        return self.draw()._repr_markdown_()


def _check_name(kind: str, name: object, taken: dict[str, int]) -> None:
    if not isinstance(name, str):
        raise InvalidTypeError(f"an {kind} is named by a string, not {name!r}")
    if name in taken:
        raise InvalidValueError(f"the graph already has an {kind} named {name!r}")
