"""What a product's kernels take, and the names under which they take it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from trueno.kernels.lowering.epilogue import Epilogue
from trueno.quant.formats import FORMATS
from trueno.quant.layout import GROUP, plane_groups
from trueno.runtime.buffer import Buffer, parts_of

Buffers = dict[str, Buffer | None]
_LOAD_BYTES = 16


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


@dataclass(frozen=True)
class Routing:
    """Which of a stack of `experts` matrices each row of a result comes from."""

    ids: Buffer
    experts: int
    #: The rows of the result that each row of x gives.
    choices: int

    @property
    def tokens(self) -> int:
        """Those that chose, and so the most that one expert can get."""
        return math.prod(self.ids.shape[:-1])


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
        """The weights that a thread decodes at once: a group, or one load of floats."""
        return GROUP if self.is_quantized else _LOAD_BYTES // FORMATS[self.weight.dtype].block_bytes

    @property
    def has_whole_units(self) -> bool:
        return self.weight.shape[-1] % self.unit == 0

    def pieces(self) -> list[Self]:
        """Those that weights above the binding limit are split into: by expert, or by row."""
        parts = parts_of(self.weight)
        if self.routing:
            return [replace(self, weight=part, first_expert=first) for first, part in parts]
        return [
            replace(self, weight=part, epilogue=replace(self.epilogue, first=first))
            for first, part in parts
        ]

    def params(self, name: str) -> dict[str, int]:
        return {f"{name}_rows": self.rows, f"{name}_plane": plane_groups(self.weight.shape)}


def chosen_bytes(matrices: Sequence[Matrix]) -> int | None:
    """The most that a product with experts must read of them, or None without experts."""
    routing = matrices[0].routing
    if not routing:
        return None
    chosen = min(routing.ids.size, routing.experts)
    return sum(matrix.weight.nbytes for matrix in matrices) * chosen // routing.experts
