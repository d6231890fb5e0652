"""`KvCache`: the keys and values of one attention layer, in pages on a device."""

from collections.abc import Sequence

import numpy as np

from trueno.core.errors import InvalidValueError, OutOfMemoryError
from trueno.core.numbers import ceil_div, real_number, whole_number
from trueno.graph.cache import PAGE_TOKENS, CacheSettings, CacheView, Rotary, token_bytes
from trueno.graph.value import Value
from trueno.runtime.buffer import Buffer
from trueno.runtime.device import Device
from trueno.runtime.executor import executor_of


class KvCache:
    """Room for `tokens` tokens, and the rotary embedding to apply on the way in.

    `dtype` is "f16", "f32" or "q8_0". `frequencies` (radians per position, one for each pair of a
    head) replaces `theta` for scaled embeddings, and `magnitude` multiplies the rotated values.
    With n frequencies, only the first 2n values of a head turn.

    A head of values has `value_dim` of them, which may be fewer than `head_dim`. In a `latent`
    cache they are the last ones of the rotated key, so only the keys are stored.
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
        value_dim: int | None = None,
        latent: bool = False,
    ) -> None:
        value_dim = head_dim if value_dim is None else value_dim
        names = ("tokens", "kv_heads", "head_dim", "value_dim")
        for name, value in zip(names, (tokens, kv_heads, head_dim, value_dim), strict=True):
            if whole_number(name, value) < 1:
                raise InvalidValueError(f"{name} must be at least 1, not {value}")
        head_bytes = token_bytes(1, int(head_dim), dtype, int(value_dim), latent)
        check_addressable(device, tokens, head_bytes)
        if frequencies is None:
            frequencies = Rotary.from_theta(
                head_dim, real_number("theta", theta), style
            ).frequencies
        if 2 * len(frequencies) > head_dim:
            raise InvalidValueError(
                f"a head of {head_dim} takes at most {head_dim // 2} frequencies, "
                f"not {len(frequencies)}"
            )
        rotary = Rotary(tuple(map(float, frequencies)), style, real_number("magnitude", magnitude))
        pages = ceil_div(int(tokens), PAGE_TOKENS)
        self._settings = CacheSettings(
            pages, int(kv_heads), int(head_dim), dtype, rotary, int(value_dim), bool(latent)
        )
        shape = (int(kv_heads), pages, PAGE_TOKENS * head_bytes // 4)
        executor = executor_of(device)
        self._words = executor.worker.call(executor.empty, shape, "i32", True)
        self._pages_in_order: Buffer | None = None

    @staticmethod
    def most_tokens(
        device: Device,
        head_dim: int,
        dtype: str = "f16",
        *,
        value_dim: int | None = None,
        latent: bool = False,
    ) -> int:
        """The largest cache that the device can address. One above a binding is split by heads."""
        return addressable(device, token_bytes(1, head_dim, dtype, value_dim, latent))

    def at(
        self, positions: Value, pages: Value | None = None, starts: Value | None = None
    ) -> CacheView:
        """The `cache=` argument of an `attention` whose rows are at `positions`.

        `pages` lists the 16-token pages of the rows' sequence, or has a row of pages for each of
        several sequences. Sequence s then has the rows `starts[s]:starts[s + 1]`, or without
        `starts` the row s. Without `pages`, the cache is one sequence. A position of -1 marks a
        row of padding.
        """
        if pages is not None:
            return CacheView(self._words, positions, pages, starts, self._settings)
        if self._pages_in_order is None:
            self._pages_in_order = self._words.device.upload(np.arange(self._settings.pages), "i32")
        return CacheView(self._words, positions, self._pages_in_order, starts, self._settings)

    def __repr__(self) -> str:
        held = self._settings
        return (
            f"KvCache({held.pages * PAGE_TOKENS} tokens, {held.kv_heads} heads of "
            f"{held.head_dim}, {held.dtype})"
        )


def addressable(device: Device, head_bytes: int) -> int:
    """The tokens of the largest cache in which each takes `head_bytes` for one head."""
    return executor_of(device).limits.binding_bytes // head_bytes // PAGE_TOKENS * PAGE_TOKENS


def check_addressable(device: Device, tokens: int, head_bytes: int) -> None:
    if tokens > (most := addressable(device, head_bytes)):
        raise OutOfMemoryError(
            f"a KV cache of {tokens:,} tokens does not fit {device.info.name}: each head must "
            f"lie in one buffer, which holds at most {most:,}"
        )


def words_of(cache: KvCache) -> Buffer:
    """Its memory, as (kv heads, pages, words)."""
    return cache._words
