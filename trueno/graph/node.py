"""What a graph is made of."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

from trueno.graph.op import FurtherResult
from trueno.graph.released import OpParams, TensorOp, operation_from, params_of
from trueno.graph.value import Resident
from trueno.quant.host import Shape
from trueno.quant.tensor import HostTensor


class Fused(Protocol):
    """What fusion attaches to a node. Every number is the index of a node."""

    @property
    def operands(self) -> tuple[int, ...]: ...
    @property
    def results(self) -> tuple[int, ...]: ...
    @property
    def label(self) -> str: ...


@dataclass(frozen=True, repr=False, eq=False, init=False)
class TensorNode:
    """A leaf (`op` is `TensorOp.NONE`), or an op on the nodes whose indices are `inputs`."""

    index: int
    shape: Shape
    dtype: str
    inputs: tuple[int, ...]
    name: str | None
    value: HostTensor | Resident | None
    fused: Fused | None
    #: The op's record, whose fields are its attributes. None for a leaf.
    operation: Any
    #: The nodes that stand for the op's results after the first.
    further_results: tuple[int, ...]

    def __init__(
        self,
        index: int,
        op: TensorOp = TensorOp.NONE,
        shape: Shape = (),
        dtype: str = "f32",
        inputs: tuple[int, ...] = (),
        params: OpParams | None = None,
        name: str | None = None,
        value: HostTensor | Resident | None = None,
        fused: Fused | None = None,
        operation: Any = None,
        further_results: tuple[int, ...] = (),
    ) -> None:
        """`op` and `params` are another way to give the `operation`."""
        if operation is None and op is not TensorOp.NONE:
            operation = operation_from(op, params or OpParams())
        fields = vars(self)  # The class is frozen.
        fields.update(index=index, shape=shape, dtype=dtype, inputs=inputs, name=name, value=value)
        fields.update(fused=fused, operation=operation, further_results=further_results)

    @property
    def op(self) -> TensorOp:
        """Which op it is."""
        return TensorOp.NONE if self.is_leaf else TensorOp(self.operation.name)

    @property
    def params(self) -> OpParams:
        """The attributes of `operation` that `OpParams` has fields for."""
        return params_of(self.operation)

    @property
    def is_leaf(self) -> bool:
        return self.operation is None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def label(self) -> str:
        """What to call the node in a message or a drawing."""
        if self.is_leaf:
            return self.name or ("input" if self.value is None else "constant")
        return str((self.fused or self.operation).label)

    @property
    def reads(self) -> tuple[int, ...]:
        """`inputs`, and whatever fusion has added to them."""
        return tuple(dict.fromkeys(self.inputs + (self.fused.operands if self.fused else ())))

    @property
    def has_side_effects(self) -> bool:
        """Whether it writes to an input, such as a KV cache, so that no pass may drop it."""
        return bool(self.operation and self.operation.writes)

    def __repr__(self) -> str:
        operands = f"({', '.join(f'%{index}' for index in self.reads)})" if self.inputs else ""
        return f"%{self.index} = {self.label}{operands}: {self.dtype}{list(self.shape)}"


def runs(node: TensorNode) -> bool:
    """Whether a dispatcher is called for it."""
    return not (node.is_leaf or isinstance(node.operation, FurtherResult))
