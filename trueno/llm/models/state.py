"""What a layer remembers of a sequence."""

from dataclasses import dataclass
from math import prod

from trueno.graph.cache import Rotary, token_bytes


@dataclass(frozen=True)
class Kv:
    """The keys and values of every token, or of the last `window` of them."""

    kv_heads: int
    head_dim: int
    rotary: Rotary
    window: int | None = None
    #: As `KvCache` takes them.
    value_dim: int | None = None
    latent: bool = False
    #: Whether the layer reads plain float32 rows back by position, and no attention op does.
    is_plain: bool = False

    def stored_as(self, dtype: str) -> str:
        return "f32" if self.is_plain else dtype

    def head_bytes(self, dtype: str) -> int:
        return token_bytes(1, self.head_dim, self.stored_as(dtype), self.value_dim, self.latent)

    def bytes_per_token(self, dtype: str) -> int:
        return self.kv_heads * self.head_bytes(dtype)


@dataclass(frozen=True)
class SharedKv:
    """Nothing of its own: the layer reads the `Kv` of an earlier one."""

    layer: int


@dataclass(frozen=True)
class Recurrent:
    """A recurrent layer's float32 state, whose size does not grow with the sequence."""

    #: The convolution's last inputs: (taps - 1, channels).
    conv: tuple[int, int]
    #: (value heads, key size, value size), unless the layer is only a convolution.
    memory: tuple[int, int, int] | None = None

    @property
    def nbytes(self) -> int:
        return 4 * (prod(self.conv) + (prod(self.memory) if self.memory else 0))


LayerState = Kv | SharedKv | Recurrent
