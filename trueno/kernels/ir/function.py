"""A chain of maps as a function that a hand-written kernel calls, such as a product's epilogue."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from trueno.graph.expr import ORIGIN, Expr, Place, parameter
from trueno.graph.node import TensorNode
from trueno.graph.op import Indexed
from trueno.kernels.ir.printers import PRINTERS


@dataclass(frozen=True)
class _Known:
    value: Expr
    shape, size = (), 1

    @property
    def dtype(self) -> str:
        return self.value.dtype

    def __getitem__(self, at: Place) -> Expr:
        return self.value


@dataclass(frozen=True)
class Function:
    """Equal chains are equal values, wherever they stand in a graph."""

    arguments: int
    #: An op and the numbers of its inputs, arguments first; or a scalar's dtype and bytes.
    steps: tuple[tuple[Indexed, tuple[int, ...]] | tuple[str, bytes], ...]

    @classmethod
    def of(cls, steps: Sequence[TensorNode], arguments: Sequence[int]) -> Self:
        """`steps` are in order: scalar constants, and ops that keep places and check nothing.
        `arguments` are the indices of the f32 nodes that they read. The last value is returned."""
        numbers = {index: n for n, index in enumerate([*arguments, *(x.index for x in steps)])}
        return cls(
            len(arguments),
            tuple(
                (step.dtype, step.value.astype(np.float64).tobytes())
                if isinstance(step.value, np.ndarray)
                else (step.operation, tuple(numbers[index] for index in step.inputs))
                for step in steps
            ),
        )

    def source(self, language: str, name: str) -> str:
        """Its scalars are part of the text."""
        return PRINTERS[language]().function(name, *self.expression())

    def expression(self) -> tuple[list[Expr], Expr]:
        """A symbol for each argument, and the result in terms of those."""
        arguments = [Expr("symbol", "f32") for _ in range(self.arguments)]
        values = list(arguments)
        for step in self.steps:
            match step:
                case str(dtype), bytes(raw):
                    # Through a variable, or WGSL would evaluate, and might refuse, an op on it.
                    values.append(Expr("copy", dtype, (parameter(np.frombuffer(raw)[0], dtype),)))
                case Indexed() as op, tuple(inputs):
                    values.append(op.element((ORIGIN,), *(_Known(values[n]) for n in inputs)))
        return arguments, values[-1]
