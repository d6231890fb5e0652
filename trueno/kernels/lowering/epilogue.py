"""What follows a product inside its kernel. Every backend reads a node's epilogues from here."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from trueno.graph.node import TensorNode
from trueno.graph.passes.products import Product, products_of, term_layout
from trueno.kernels.ir.function import Function
from trueno.runtime.buffer import Buffer
from trueno.runtime.recorder import Recorder


class Term(NamedTuple):
    """An operand of an epilogue. It repeats after `period` tokens, with `width` values for each."""

    values: Buffer
    period: int
    width: int
    #: False if a token is known to have one value, which the threads of a row then share.
    by_column: bool = True


class EpilogueForm(NamedTuple):
    """All of an epilogue that a kernel's code depends on."""

    #: Each one's name, and its `by_column`. The addend is first.
    terms: tuple[tuple[str, bool], ...]
    function: Function | None
    gated: bool
    stores: bool

    @property
    def adds(self) -> bool:
        return "addend" in dict(self.terms)

    @property
    def function_terms(self) -> list[str]:
        return [name for name, _ in self.terms if name != "addend"]

    @property
    def arguments(self) -> list[str]:
        """Of the function. "value" is the product with its addend."""
        first = ["value", "gate"] if self.gated else ["value"]
        return first + self.function_terms


@dataclass(frozen=True)
class Epilogue:
    """out = function(product + addend, the gate if `gated`, *terms), `stride` values to a token."""

    #: None for a gate whose values stay in registers.
    out: Buffer | None
    stride: int
    addend: Term | None = None
    function: Function | None = None
    terms: tuple[Term, ...] = ()
    gated: bool = False
    #: The column of `out` that the product's first row gives.
    first: int = 0

    @property
    def named_terms(self) -> dict[str, Term]:
        """The addend, if there is one, and then the function's terms."""
        terms = {f"term{number}": term for number, term in enumerate(self.terms)}
        return {"addend": self.addend, **terms} if self.addend else terms

    @property
    def form(self) -> EpilogueForm:
        terms = tuple((name, term.by_column) for name, term in self.named_terms.items())
        return EpilogueForm(terms, self.function, self.gated, stores=self.out is not None)

    def buffers(self, matrix: str) -> dict[str, Buffer]:
        """By the names under which a kernel finds them for the matrix called `matrix`."""
        buffers = {f"{matrix}_{name}": term.values for name, term in self.named_terms.items()}
        if self.out:
            buffers[f"{matrix}_out"] = self.out
        return buffers

    def params(self, matrix: str) -> dict[str, int]:
        params = {f"{matrix}_first": self.first, f"{matrix}_stride": self.stride}
        for name, term in self.named_terms.items():
            params[f"{matrix}_{name}_period"] = term.period
            params[f"{matrix}_{name}_width"] = term.width
        return params

    def with_gate_in(self, gate: Buffer) -> Self:
        """For a gate that an earlier launch has stored, which makes it one more term."""
        term = Term(gate, gate.size // self.stride, self.stride)
        return replace(self, terms=(term, *self.terms), gated=False)


def epilogues_of(
    recorder: Recorder, node: TensorNode, out: Buffer, row_axes: int = 1
) -> list[Epilogue]:
    """One for each product that is fused into `node`, whose own result is `out`.

    The last `row_axes` axes of a result come from the right operand, and the others count tokens.
    """
    fused = products_of(node)
    if fused.gated:
        gate, gated = (_decoded(recorder, product, out, row_axes) for product in fused.products)
        return [replace(gate, out=None), replace(gated, gated=True)]
    epilogues = []
    for product in fused.products:
        result = out if product.result == node.index else recorder.buffer(product.result)
        epilogues.append(_decoded(recorder, product, result, row_axes))
    return epilogues


def _decoded(recorder: Recorder, product: Product, out: Buffer, row_axes: int) -> Epilogue:
    stride = math.prod(out.shape[len(out.shape) - row_axes :])

    def term(index: int) -> Term:
        values = recorder.buffer(index)
        layout = term_layout(values.shape, out.shape, row_axes)
        assert layout, "only a term that broadcasts simply is fused"
        period, width = layout
        return Term(values, period, width, by_column=width == stride)

    return Epilogue(
        out,
        stride,
        addend=None if product.addend is None else term(product.addend),
        function=Function.of(product.steps, product.arguments) if product.steps else None,
        terms=tuple(term(index) for index in product.terms),
    )
