"""A chain of maps as a function that a hand-written kernel calls, such as a product's epilogue."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from trueno.core.expr import ORIGIN, Expr, Place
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
    #: Each op, and the numbers of its inputs: the arguments come first, and then the steps.
    steps: tuple[tuple[Indexed, tuple[int, ...]], ...]

    @classmethod
    def of(cls, steps: Sequence[TensorNode], arguments: Sequence[int]) -> Self:
        """`steps` are in order, and are ops that keep places and check nothing. `arguments` are
        the indices of the f32 nodes that they read. The last value is returned."""
        numbers = {index: n for n, index in enumerate([*arguments, *(x.index for x in steps)])}
        numbered = [(x.operation, tuple(numbers[index] for index in x.inputs)) for x in steps]
        return cls(len(arguments), tuple(numbered))

    def source(self, language: str, name: str) -> str:
        return PRINTERS[language]().function(name, *self.expression())

    def expression(self) -> tuple[list[Expr], Expr]:
        """A symbol for each argument, and the result in terms of those."""
        arguments = [Expr("symbol", "f32") for _ in range(self.arguments)]
        values = list(arguments)
        for op, inputs in self.steps:
            values.append(op.element((ORIGIN,), *(_Known(values[n]) for n in inputs)))
        return arguments, values[-1]
