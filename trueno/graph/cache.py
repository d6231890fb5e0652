"""What `attention` needs to know of a KV cache, and of the rotary embedding that comes with it."""

import math
from dataclasses import dataclass
from typing import Self

from trueno.core.errors import InvalidValueError
from trueno.graph.value import Resident, Value

#: Tokens in a page. Sixteen 16-byte pieces of a key make one coalesced 256-byte run.
PAGE_TOKENS = 16
#: The position of a row that only fills a batch: it writes nothing and gives zeros.
PADDING = -1
#: `rope` takes positions below this, which float32 holds exactly.
ROPE_POSITIONS = 2**24


@dataclass(frozen=True, repr=False)
class Rotary:
    """Pair i of a head turns by `position * frequencies[i]` radians, and grows by `magnitude`."""

    frequencies: tuple[float, ...]
    style: str = "normal"
    magnitude: float = 1.0

    def __post_init__(self) -> None:
        if self.style not in ("normal", "neox"):
            raise InvalidValueError(f"style is {self.style!r}; use 'normal' or 'neox'")

    @classmethod
    def from_theta(cls, head_dim: int, theta: float, style: str) -> Self:
        if not 0 < theta < math.inf:
            raise InvalidValueError(f"theta must be positive and finite, not {theta}")
        if head_dim % 2:
            raise InvalidValueError(f"a head of {head_dim} values cannot be split into pairs")
        return cls(tuple(theta ** (-i / head_dim) for i in range(0, head_dim, 2)), style)

    def __repr__(self) -> str:
        return f"Rotary({self.style}, {len(self.frequencies)} pairs)"


@dataclass(frozen=True)
class CacheSettings:
    rotary: Rotary
    dtype: str


@dataclass(frozen=True)
class CacheView:
    """A cache, and where in it the rows of one `attention` belong.

    `pages` maps a sequence's positions to pages of the cache. With the shape (pages,), all rows
    belong to one sequence; with (rows, pages), each row is the next token of its own sequence.
    """

    keys: Resident
    values: Resident
    positions: Value
    pages: Value | Resident
    settings: CacheSettings
