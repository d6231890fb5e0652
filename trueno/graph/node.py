"""What a graph is made of."""

import math
import numbers
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import TYPE_CHECKING, Any, Self

from trueno.core.errors import InvalidTypeError
from trueno.quant.host import Shape
from trueno.quant.tensor import HostTensor

if TYPE_CHECKING:
    from trueno.graph.cache import CacheSettings
    from trueno.graph.custom import CustomOp
    from trueno.graph.fused import Fused


class TensorOp(Enum):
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
    cache: "CacheSettings | None" = None
    custom: "CustomOp | None" = None
    scalars: Mapping[str, int | float] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for name, kind in _PARAM_TYPES.items():
            value = getattr(self, name)
            if kind is float:
                object.__setattr__(self, name, real_number(name, value))
            elif kind is int or (kind == int | None and value is not None):
                object.__setattr__(self, name, whole_number(name, value))

    def __repr__(self) -> str:
        defaults = vars(OpParams())
        changed = (f"{k}={v!r}" for k, v in vars(self).items() if v != defaults[k])
        return f"OpParams({', '.join(changed)})"


_PARAM_TYPES: dict[str, object] = {each.name: each.type for each in fields(OpParams)}


def real_number(name: str, value: Any) -> float:
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()
    if not isinstance(value, numbers.Real) or isinstance(value, NodeId):
        raise InvalidTypeError(f"{name} must be a number, not {value!r}")
    return float(value)


def whole_number(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, NodeId):
        raise InvalidTypeError(f"{name} must be a whole number, not {value!r}")
    return operator.index(value)


class Resident:
    """A tensor that already lives on a device. A graph needs only its shape and type."""

    shape: Shape
    dtype: str


@dataclass(frozen=True, repr=False, eq=False)
class TensorNode:
    """A leaf (`op` is `TensorOp.NONE`), or an op on the nodes whose indices are `inputs`."""

    index: int
    op: TensorOp
    shape: Shape
    dtype: str = "f32"
    inputs: tuple[int, ...] = ()
    params: OpParams = field(default_factory=OpParams)
    name: str | None = None
    value: HostTensor | Resident | None = None
    fused: "Fused | None" = None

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
        if self.fused:
            return self.fused.label
        return self.params.custom.name if self.params.custom else str(self.op.value)

    @property
    def reads(self) -> tuple[int, ...]:
        """`inputs`, and whatever fusion has added to them."""
        return tuple(dict.fromkeys(self.inputs + (self.fused.operands if self.fused else ())))

    @property
    def has_side_effects(self) -> bool:
        """Whether it writes to a KV cache, so that no pass may drop or move it."""
        return self.params.cache is not None

    def __repr__(self) -> str:
        operands = f"({', '.join(f'%{index}' for index in self.reads)})" if self.inputs else ""
        return f"%{self.index} = {self.label}{operands}: {self.dtype}{list(self.shape)}"


class NodeId(int):
    """The index of a node in `graph.nodes`, which remembers its graph, shape and type."""

    noun = "node ID"
    shape: Shape
    dtype: str
    _owner: object

    @classmethod
    def _of(cls, node: TensorNode, owner: object) -> Self:
        made = cls(node.index)
        made.shape, made.dtype, made._owner = node.shape, node.dtype, owner
        return made

    def __repr__(self) -> str:
        return f"{type(self).__name__}({int(self)}, {self.dtype}{list(self.shape)})"
