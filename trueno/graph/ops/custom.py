"""The op that runs a user's `CustomOp`."""

from collections.abc import Mapping
from dataclasses import field
from typing import Any

from trueno.core.errors import InvalidValueError
from trueno.graph.custom import CustomOp
from trueno.graph.op import MANY, Array, Op
from trueno.graph.rules import ANY, common_dtype, require
from trueno.graph.value import Result, Spec
from trueno.quant.host import as_shape


class Custom(Op):
    custom: CustomOp
    scalars: Mapping[str, int | float] = field(default_factory=dict, hash=False)
    arity = (0, MANY)

    def __post_init__(self) -> None:
        if not isinstance(self.custom, CustomOp):
            raise InvalidValueError("custom: params.custom must be a CustomOp")

    @property
    def label(self) -> str:
        return self.custom.name

    def rule(self, *inputs: Spec) -> Result:
        op = self.custom
        require(len(inputs) == len(op.inputs), f"takes the inputs {op.inputs}, not {len(inputs)}")
        for x in inputs:
            common_dtype([x], ANY)
        return Result(as_shape(op.shape(*(x.shape for x in inputs))), op.dtype)

    def numpy(self, *inputs: Array) -> Any:
        assert self.custom.numpy
        named = dict(zip(self.custom.inputs, inputs, strict=True))
        return self.custom.numpy(**named, **self.scalars)
