"""The names that released programs know ops by, worked out from the records.

trueno itself sees only records, as `node.operation`. Nothing here needs a change for a new op.
"""

import importlib
import math
import pkgutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, cast

from trueno.core.numbers import check_fields
from trueno.graph import ops
from trueno.graph.custom import CustomOp
from trueno.graph.op import RECORDS, FurtherResult, Map, Op, Reduction
from trueno.graph.ops.layout import View
from trueno.quant.host import Shape

#: The `dispatch_` method of each op that does not go to the method of its family.
_METHODS = {
    **{name: name for name in ("mul_mat", "matmul", "get_rows", "rms_norm", "layer_norm")},
    **{name: name for name in ("rope", "attention", "add", "mul", "silu", "softmax")},
    **{name: name for name in ("copy", "reshape", "custom")},
    "log_softmax": "softmax",
    "concat": "layout",
    "arange": "op",
    "windows": "op",
}
_MAP_METHODS = {(1, 1): "unary", (2, 2): "binary"}


def _other_ops(listed: Collection[object]) -> dict[str, str]:
    """A member of `TensorOp` for each op that it does not list."""
    for module in pkgutil.iter_modules(ops.__path__):
        importlib.import_module(f"{ops.__name__}.{module.name}")
    return {name.upper(): name for name in (*RECORDS, FurtherResult.name) if name not in listed}


class TensorOp(Enum):
    """Which op a node is. One that is not listed goes by its name, as `TensorOp("where")`."""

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

    vars().update(_other_ops(listed=vars().values()))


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


def params_of(operation: Op | None) -> OpParams:
    """The attributes of an op that `OpParams` has fields for. A leaf has none."""
    if operation is None:
        return _NO_PARAMS
    # A newer op may mean something else by an attribute of the same name.
    if method_name(type(operation)) == "dispatch_op":
        return _NO_PARAMS
    return OpParams(**{name: x for name, x in vars(operation).items() if name in vars(_NO_PARAMS)})


def method_name(record: type[Op]) -> str:
    """The method of `KernelDispatch` that an op goes to."""
    if record.name in _METHODS:
        family = _METHODS[record.name]
    elif issubclass(record, Map):
        family = _MAP_METHODS.get(record.arity, "op")
    elif issubclass(record, Reduction):
        family = "reduce"
    elif issubclass(record, View):
        family = "layout"
    else:
        family = "op"
    return f"dispatch_{family}"
