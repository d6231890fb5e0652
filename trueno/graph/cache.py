"""What ops know of the state that sequences keep between steps, and of rotary embeddings."""

import math
from dataclasses import dataclass, replace
from typing import Self

from trueno.core.errors import InvalidValueError
from trueno.graph.value import Resident, Value
from trueno.quant.formats import FORMATS

#: Tokens in a page. Sixteen 16-byte pieces of a key make one coalesced 256-byte run.
PAGE_TOKENS = 16
#: The position of a row that only fills a batch: it writes nothing and gives zeros.
PADDING = -1
#: `rope` takes positions below this, which float32 holds exactly.
ROPE_POSITIONS = 2**24
CACHE_DTYPES = ("f16", "f32", "q8_0")
#: In text, a row's position says where it is stored, which keys it sees, and how far it turns. In
#: and after a picture these differ, and a row has a *place* with these columns instead: its
#: position, the first and the last position of its picture, and its angle along each of three axes.
POSITION, SPAN_FIRST, SPAN_LAST, FIRST_ANGLE, PLACE_SIZE = 0, 1, 2, 3, 6


def token_bytes(
    kv_heads: int, head_dim: int, dtype: str, value_dim: int | None = None, latent: bool = False
) -> int:
    """What a cache takes for the keys and the values of one token. See `KvCache`."""
    value_dim = value_dim or head_dim
    if dtype not in CACHE_DTYPES:
        raise InvalidValueError(f"a KV cache holds 'f16', 'f32' or 'q8_0', not {dtype!r}")
    if value_dim > head_dim:
        raise InvalidValueError(
            f"a KV cache's value_dim, {value_dim}, cannot be above its head_dim, {head_dim}"
        )
    for size in (head_dim, value_dim):
        if size % (multiple := 32 if dtype == "q8_0" else 8):
            raise InvalidValueError(
                f"a KV cache needs heads of a multiple of {multiple}, not {size}, to hold {dtype}"
            )
    stored = head_dim if latent else head_dim + value_dim
    if dtype == "q8_0":
        # Each block of a key has a word for its own step and that of a block of values.
        return kv_heads * (stored + 4 * (head_dim // multiple))
    return FORMATS[dtype].nbytes((kv_heads, stored))


@dataclass(frozen=True, repr=False)
class Rotary:
    """Pair i of a head turns by `position * frequencies[i]` radians, and grows by `magnitude`.

    The pairs are the first values of the head. Any others stay as they are.
    """

    frequencies: tuple[float, ...]
    style: str = "normal"
    magnitude: float = 1.0
    #: Which of a place's angles each pair turns by. Without any, all take the first.
    axes: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.style not in ("normal", "neox"):
            raise InvalidValueError(f"style is {self.style!r}; use 'normal' or 'neox'")
        if not all(map(math.isfinite, (*self.frequencies, self.magnitude))):
            raise InvalidValueError("frequencies and magnitude must be finite")

    @classmethod
    def from_theta(cls, head_dim: int, theta: float, style: str) -> Self:
        if not 0 < theta < math.inf:
            raise InvalidValueError(f"theta must be positive and finite, not {theta}")
        if head_dim % 2:
            raise InvalidValueError(f"a head of {head_dim} values cannot be split into pairs")
        return cls(tuple(theta ** (-i / head_dim) for i in range(0, head_dim, 2)), style)

    @property
    def axis_of_pairs(self) -> tuple[int, ...]:
        return self.axes or (0,) * len(self.frequencies)

    @property
    def halves(self) -> tuple[slice, slice]:
        """Where in a head the first values of the pairs are, and the second."""
        pairs = len(self.frequencies)
        if self.style == "neox":
            return slice(pairs), slice(pairs, 2 * pairs)
        return slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)

    def __repr__(self) -> str:
        return f"Rotary({self.style}, {len(self.frequencies)} pairs)"


@dataclass(frozen=True)
class CacheSettings:
    pages: int
    kv_heads: int
    head_dim: int
    dtype: str
    rotary: Rotary
    value_dim: int
    #: Whether a value is the end of its key, and so is not stored.
    latent: bool
    #: The values that each row has in `positions`: 1, or `PLACE_SIZE`.
    place_size: int = 1
    #: Whether a row sees all of its place's span, as well as the keys before it.
    sees_span: bool = False


@dataclass(frozen=True)
class CacheView:
    """A cache, and where in it the rows of one `attention` belong. See `KvCache.at`."""

    #: (kv heads, pages, words). The layout of a page is the backend's own.
    words: Resident
    positions: Value
    pages: Value | Resident
    starts: Value | None
    settings: CacheSettings

    def placed(self, places: Value, axes: tuple[int, ...], sees_span: bool) -> Self:
        """The same rows with their `places`, end to end. A span must lie within one step."""
        rotary = replace(self.settings.rotary, axes=axes)
        settings = replace(self.settings, rotary=rotary, place_size=PLACE_SIZE, sees_span=sees_span)
        return replace(self, positions=places, settings=settings)


@dataclass(frozen=True)
class StateView:
    """A recurrent state, and which of its slots the rows continue. See `RecurrentState.at`."""

    history: Resident
    memory: Resident | None
    positions: Value
    slots: Value | Resident
    starts: Value | None
