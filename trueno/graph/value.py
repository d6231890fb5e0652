"""What ops need to know of their inputs, and the base of the handles that they are called on."""

import math
import weakref
from typing import Any, NamedTuple, Protocol

from trueno.core.errors import StateError
from trueno.quant.host import Shape


class Spec(Protocol):
    """A tensor's shape and dtype, which is all that a rule may depend on."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> str: ...
    @property
    def size(self) -> int: ...


class Result(NamedTuple):
    shape: Shape
    dtype: str = "f32"

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Resident:
    """A tensor that already lives on a device. A graph needs only its shape and type."""

    shape: Shape
    dtype: str


class Value:
    """Names a node of one graph. `graph/handle.py` makes it act as an array."""

    noun = "node ID"

    def __init__(self, graph: Any, index: int, shape: Shape, dtype: str) -> None:
        # Weakly, so that a handle that is kept keeps no weights alive.
        self._graph, self._index = weakref.ref(graph), index
        self.shape, self.dtype = shape, dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __int__(self) -> int:
        return self._index

    def __hash__(self) -> int:
        return hash(self._index)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Value):
            return self._index == other._index and self._graph is other._graph
        return isinstance(other, int) and self._index == other

    def __format__(self, spec: str) -> str:
        return format(self._index, spec) if spec else repr(self)

    def __copy__(self) -> "Value":
        return self

    def __deepcopy__(self, memo: object) -> "Value":
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._index}, {self.dtype}{list(self.shape)})"


def belongs_to(value: Value, graph: object) -> bool:
    return value._graph() is graph


def graph_behind(*values: object) -> Any:
    """The `Graph` of the first handle among `values`."""
    value = next(value for value in values if isinstance(value, Value))
    if (graph := value._graph()) is None:
        raise StateError(f"{value!r} is from a batch or graph that no longer exists")
    return graph
