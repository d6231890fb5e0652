"""`KvCache`: the keys and values of one attention layer, in pages on a device."""

from collections.abc import Sequence

import numpy as np

from trueno.core.errors import InvalidValueError
from trueno.core.numbers import real_number, whole_number
from trueno.graph.cache import PAGE_TOKENS, CacheSettings, CacheView, Rotary
from trueno.graph.value import Value
from trueno.runtime.buffer import Buffer
from trueno.runtime.device import Device
from trueno.runtime.executor import executor_of
from trueno.runtime.memory import ceil_div


class KvCache:
    """Room for `tokens` tokens, and the rotary embedding to apply on the way in.

    `frequencies` (radians per position, one for each pair of a head) replaces `theta` for scaled
    embeddings, and `magnitude` multiplies the rotated values.
    """

    def __init__(
        self,
        device: Device,
        tokens: int,
        *,
        kv_heads: int,
        head_dim: int,
        dtype: str = "f16",
        theta: float = 10000.0,
        style: str = "normal",
        frequencies: Sequence[float] | None = None,
        magnitude: float = 1.0,
    ) -> None:
        for name, value in (("tokens", tokens), ("kv_heads", kv_heads), ("head_dim", head_dim)):
            if whole_number(name, value) < 1:
                raise InvalidValueError(f"{name} must be at least 1, not {value}")
        if head_dim % 8:
            raise InvalidValueError(f"a KV cache needs heads of a multiple of 8, not {head_dim}")
        if dtype not in ("f16", "f32"):
            raise InvalidValueError(f"a KV cache holds 'f16' or 'f32', not {dtype!r}")
        if frequencies is None:
            frequencies = Rotary.from_theta(
                head_dim, real_number("theta", theta), style
            ).frequencies
        if 2 * len(frequencies) != head_dim:
            raise InvalidValueError(
                f"a head of {head_dim} needs {head_dim // 2} frequencies, not {len(frequencies)}"
            )
        rotary = Rotary(tuple(map(float, frequencies)), style, real_number("magnitude", magnitude))
        self._settings = CacheSettings(rotary, dtype)
        shape = (ceil_div(tokens, PAGE_TOKENS), kv_heads, PAGE_TOKENS, head_dim)
        executor = executor_of(device)
        self._keys, self._values = (
            executor.worker.call(executor.empty, shape, dtype, True) for _ in range(2)
        )
        self._pages_in_order: Buffer | None = None

    def at(self, positions: Value, pages: Value | None = None) -> CacheView:
        """The `cache=` argument of an `attention` whose rows are at `positions`.

        `pages` lists the 16-token pages of the rows' sequence, or has a row of pages for each
        row when every row continues a sequence of its own. Without it, the cache is one sequence.
        A position of -1 marks a row of padding.
        """
        if pages is not None:
            return CacheView(self._keys, self._values, positions, pages, self._settings)
        if self._pages_in_order is None:
            self._pages_in_order = self._keys.device.upload(np.arange(self._keys.shape[0]), "i32")
        return CacheView(self._keys, self._values, positions, self._pages_in_order, self._settings)

    def __repr__(self) -> str:
        pages, heads, _, head_dim = self._keys.shape
        return (
            f"KvCache({pages * PAGE_TOKENS} tokens, {heads} heads of {head_dim}, "
            f"{self._settings.dtype})"
        )
