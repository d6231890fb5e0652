"""`Graph`: a list of nodes in which every input comes before its use. Front ends wrap it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from trueno.core.dtypes import BASIC_TYPES
from trueno.core.errors import InvalidTypeError, InvalidValueError
from trueno.graph.node import TensorNode
from trueno.graph.op import FurtherResult, Op
from trueno.graph.value import Resident, Value, belongs_to
from trueno.quant.host import Shape
from trueno.quant.tensor import HostTensor, dtype_of, host_tensor


class Nodes(list[TensorNode]):
    """A list that a handle can index."""

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(int(index) if isinstance(index, Value) else index)


class Graph:
    #: The element types that NumPy's functions convert to, besides those of their operands.
    types = BASIC_TYPES

    def __init__(
        self,
        handle_type: type[Value],
        nodes: Iterable[TensorNode] = (),
        admit: Callable[[Op], None] = lambda operation: None,
    ) -> None:
        """`admit` may refuse an op as it is queued."""
        self.nodes = Nodes(nodes)
        self.inputs: dict[str, int] = {}
        self.outputs: dict[str, int] = {}
        self._handle_type, self._admit = handle_type, admit
        self._residents: dict[int, int] = {}

    def handle(self, index: int) -> Any:
        node = self.nodes[index]
        return self._handle_type(self, index, node.shape, node.dtype)

    def node(self, given: object) -> TensorNode:
        """The node of a handle, which must be this graph's."""
        noun = self._handle_type.noun
        if not isinstance(given, Value):
            raise InvalidTypeError(
                f"invalid {noun}: got {type(given).__name__}, not the id that an op, "
                "upload, import_buffer, input or constant returns"
            )
        if not belongs_to(given, self):
            raise InvalidValueError(f"invalid {noun}: {given!r} is from another batch or graph")
        node: TensorNode = self.nodes[given]
        return node

    def leaf(
        self,
        shape: Shape,
        dtype: str,
        name: str | None = None,
        value: HostTensor | Resident | None = None,
    ) -> Any:
        index = len(self.nodes)
        self.nodes.append(TensorNode(index, shape=shape, dtype=dtype, name=name, value=value))
        return self.handle(index)

    def constant(self, value: object, dtype: str | None = None) -> Any:
        """A copy of an array or a `QuantizedArray`, or a `Buffer`, which is not copied."""
        if not isinstance(value, Resident):
            tensor = host_tensor(value, dtype)
            return self.leaf(tensor.shape, dtype_of(tensor), value=tensor)
        if dtype not in (None, value.dtype):
            raise InvalidValueError(f"the Buffer is {value.dtype}, but dtype is {dtype!r}")
        if id(value) not in self._residents:
            self._residents[id(value)] = int(self.leaf(value.shape, value.dtype, value=value))
        return self.handle(self._residents[id(value)])

    def add(self, operation: Op, inputs: Sequence[object]) -> Any:
        """Queue an op. Returns the handle of its result, or a tuple if its rule gives a list."""
        self._admit(operation)
        fewest, most = operation.arity
        try:
            if not fewest <= len(inputs) <= most:
                wanted = fewest if fewest == most else f"{fewest} to {most}"
                raise InvalidValueError(f"takes {wanted} inputs, not {len(inputs)}")
            nodes = [self.node(x) for x in inputs]
            ruled = operation.rule(*nodes)
        except InvalidValueError as error:
            raise type(error)(f"{operation.label}: {error}") from None
        first, *further = ruled if isinstance(ruled, list) else [ruled]
        index = len(self.nodes)
        others = tuple(range(index + 1, index + 1 + len(further)))
        made = [
            TensorNode(
                index,
                shape=first.shape,
                dtype=first.dtype,
                inputs=tuple(node.index for node in nodes),
                operation=operation,
                further_results=others,
            )
        ]
        made += [
            TensorNode(other, shape=shape, dtype=dtype, inputs=(index,), operation=FurtherResult())
            for other, (shape, dtype) in zip(others, further, strict=True)
        ]
        self.nodes += made
        handles = tuple(self.handle(node.index) for node in made)
        return handles if isinstance(ruled, list) else handles[0]
