"""What a product's kernels take, and the names under which they take it."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from trueno.kernels.ir.function import Function
from trueno.quant.formats import FORMATS
from trueno.quant.layout import GROUP, plane_groups
from trueno.runtime.buffer import Buffer, parts_of

Buffers = dict[str, Buffer | None]


@dataclass(frozen=True)
class Activations:
    """The x of a product, and the RMS norm that is still to be applied to it."""

    x: Buffer
    gamma: Buffer | None = None
    eps: float = 0.0

    @property
    def columns(self) -> int:
        return self.x.shape[-1]

    @property
    def tokens(self) -> int:
        return math.prod(self.x.shape[:-1])


class Term(NamedTuple):
    """An operand of an epilogue. It repeats after `period` tokens, with `width` values for each."""

    values: Buffer
    period: int
    width: int
    #: False if a token is known to have one value, which the threads of a row then share.
    by_column: bool = True


class Signature(NamedTuple):
    """What a template needs to know of an epilogue."""

    #: Each one's name, and its `by_column`.
    terms: tuple[tuple[str, bool], ...]
    function: Function | None
    gated: bool
    stores: bool

    @property
    def adds(self) -> bool:
        return "addend" in dict(self.terms)

    @property
    def arguments(self) -> list[str]:
        return [name for name, _ in self.terms if name != "addend"]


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

    def with_gate_in(self, gate: Buffer) -> Self:
        term = Term(gate, gate.size // self.stride, self.stride)
        return replace(self, terms=(term, *self.terms), gated=False)

    def buffers(self, name: str) -> Buffers:
        terms = {f"{name}_{key}": term.values for key, term in self._named.items()}
        return {**terms, f"{name}_out": self.out} if self.out else {**terms}

    def params(self, name: str) -> dict[str, int]:
        params = {f"{name}_first": self.first, f"{name}_stride": self.stride}
        for key, term in self._named.items():
            params |= {f"{name}_{key}_period": term.period, f"{name}_{key}_width": term.width}
        return params

    @property
    def signature(self) -> Signature:
        terms = tuple((key, term.by_column) for key, term in self._named.items())
        return Signature(terms, self.function, self.gated, self.out is not None)

    @property
    def _named(self) -> dict[str, Term]:
        terms = {f"term{number}": term for number, term in enumerate(self.terms)}
        return {"addend": self.addend, **terms} if self.addend else terms


@dataclass(frozen=True)
class Routing:
    """Which of a stack of `experts` matrices each row of a result comes from."""

    ids: Buffer
    experts: int
    #: The rows of the result that each row of x gives.
    choices: int


@dataclass(frozen=True)
class Matrix:
    """Weights (rows, columns), or with `routing` a stack of those, and the product's epilogue."""

    weight: Buffer
    epilogue: Epilogue
    routing: Routing | None = None
    first_expert: int = 0

    @property
    def rows(self) -> int:
        return self.weight.shape[-2]

    @property
    def is_quantized(self) -> bool:
        return FORMATS[self.weight.dtype].is_quantized

    @property
    def unit(self) -> int:
        """The weights that a thread decodes at once: a group, or 16 bytes of floats."""
        return GROUP if self.is_quantized else 16 // FORMATS[self.weight.dtype].block_bytes

    @property
    def has_whole_units(self) -> bool:
        return self.weight.shape[-1] % self.unit == 0

    def pieces(self) -> list[Self]:
        """Those that weights above the binding limit are split into."""
        return [
            replace(self, weight=part, first_expert=first)
            if self.routing
            else replace(self, weight=part, epilogue=replace(self.epilogue, first=first))
            for first, part in parts_of(self.weight)
        ]

    def params(self, name: str) -> dict[str, int]:
        return {f"{name}_rows": self.rows, f"{name}_plane": plane_groups(self.weight.shape)}
