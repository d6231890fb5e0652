"""What a graph is made of."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from typing import Any, Protocol, cast

from trueno.core.numbers import check_fields
from trueno.graph.custom import CustomOp
from trueno.graph.op import RECORDS, FurtherResult, Op
from trueno.graph.value import Resident
from trueno.quant.host import Shape
from trueno.quant.tensor import HostTensor


class TensorOp(Enum):
    """Which op a node is. An op that is not listed goes by its name, as `TensorOp("where")`."""

    NONE = "none"
    RELU = "relu"
    LEAKY_RELU = "leaky_relu"
    ELU = "elu"
    SIGMOID = "sigmoid"
    TANH = "tanh"
    SILU = "silu"
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"
    EXP = "exp"
    SQRT = "sqrt"
    CLIP = "clip"
    SCALE = "scale"
    ADD = "add"
    SUB = "sub"
    MUL = "mul"
    DIV = "div"
    SWIGLU = "swiglu"
    DOT = "dot"
    SUM = "sum"
    MEAN = "mean"
    MAX = "max"
    MIN = "min"
    ARGMAX = "argmax"
    SOFT_MAX = "softmax"
    LOG_SOFT_MAX = "log_softmax"
    RMS_NORM = "rms_norm"
    LAYER_NORM = "layer_norm"
    MATMUL = "matmul"
    MUL_MAT = "mul_mat"
    GET_ROWS = "get_rows"
    ROPE = "rope"
    ATTENTION = "attention"
    RESHAPE = "reshape"
    TRANSPOSE = "transpose"
    SLICE = "slice"
    CONCAT = "concat"
    COPY = "copy"
    CUSTOM = "custom"

    @classmethod
    def _missing_(cls, value: object) -> "TensorOp | None":
        return _unlisted(value) if value in RECORDS or value == FurtherResult.name else None


@cache
def _unlisted(name: str) -> TensorOp:
    member = object.__new__(TensorOp)
    member._name_, member._value_ = name.upper(), name
    return member


@dataclass(frozen=True, repr=False, kw_only=True)
class OpParams:
    """The arguments of an op that are not tensors. Each op reads the fields that it needs."""

    eps: float = 1e-6
    negative_slope: float = 0.01
    alpha: float = 1.0
    factor: float = 1.0
    low: float = -math.inf
    high: float = math.inf
    axis: int | None = None
    axes: tuple[int, ...] | None = None
    shape: Shape = ()
    start: int | None = None
    stop: int | None = None
    step: int = 1
    heads: int = 1
    kv_heads: int | None = None
    causal: bool = True
    theta: float = 10000.0
    style: str = "normal"
    cache: Any = None
    custom: CustomOp | None = None
    scalars: Mapping[str, int | float] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        check_fields(self)

    def __repr__(self) -> str:
        changed = (f"{k}={v!r}" for k, v in vars(self).items() if v != vars(_NO_PARAMS)[k])
        return f"OpParams({', '.join(changed)})"


_NO_PARAMS = OpParams()


def operation_from(op: TensorOp, params: OpParams) -> Op:
    """`op`, with those of `params` that its record has attributes for."""
    record = RECORDS[op.value]
    fields = cast(Any, record).__dataclass_fields__
    return record(**{name: value for name, value in vars(params).items() if name in fields})


def _params_of(operation: Op) -> OpParams:
    listed = operation.name.upper() in TensorOp.__members__ or operation.method != "op"
    shared = {k: v for k, v in vars(operation).items() if listed and k in vars(_NO_PARAMS)}
    return OpParams(**shared) if shared else _NO_PARAMS


class Fused(Protocol):
    """What fusion attaches to a node. Every number is the index of a node."""

    @property
    def operands(self) -> tuple[int, ...]: ...
    @property
    def results(self) -> tuple[int, ...]: ...
    @property
    def label(self) -> str: ...


@dataclass(frozen=True, repr=False, eq=False)
class TensorNode:
    """A leaf (`op` is `TensorOp.NONE`), or an op on the nodes whose indices are `inputs`."""

    index: int
    op: TensorOp
    shape: Shape
    dtype: str = "f32"
    inputs: tuple[int, ...] = ()
    params: OpParams = field(default_factory=lambda: _NO_PARAMS)
    name: str | None = None
    value: HostTensor | Resident | None = None
    fused: Fused | None = None
    #: The op's record, whose fields are its attributes. None for a leaf.
    operation: Any = None
    #: The nodes that stand for the op's results after the first.
    further_results: tuple[int, ...] = ()

    @property
    def is_leaf(self) -> bool:
        return self.op is TensorOp.NONE

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def label(self) -> str:
        """What to call the node in a message or a drawing."""
        if self.is_leaf:
            return self.name or ("input" if self.value is None else "constant")
        source = self.fused or self.operation
        return str(source.label if source else self.op.value)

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


def doing(operation: Op) -> dict[str, Any]:
    """The fields of a node that follow from its operation."""
    op = TensorOp(operation.name)
    return {"op": op, "operation": operation, "params": _params_of(operation)}


def runs(node: TensorNode) -> bool:
    """Whether a dispatcher is called for it."""
    return not (node.is_leaf or isinstance(node.operation, FurtherResult))
