"""The pages of a KV cache on the CPU.

The cache is (kv heads, pages), and a page has 16 tokens of one head:

    keys     (head_dim, 16 tokens)    a lane is a token, so a score needs no sum across lanes
    values   (16 tokens, value_dim)   a lane is a value of the head, as in the result

In q8_0, the keys and the values are each followed by their float16 steps, one for each 32 values of
a head, in the same order. A latent cache has only the keys.
"""

import math
from dataclasses import dataclass

from trueno.backends.cpu.llvm.code import Code
from trueno.backends.cpu.llvm.instructions import ROUNDER, from_half, largest_size, to_half
from trueno.backends.cpu.llvm.values import Pointer, Value
from trueno.graph.cache import PAGE_TOKENS, token_bytes
from trueno.quant.formats import FORMATS

_BLOCK = FORMATS["q8_0"].block_size
_STORED_KINDS = {"f32": "f32", "f16": "i16", "q8_0": "i8"}


@dataclass(frozen=True)
class Pages:
    head_dim: int
    value_dim: int
    dtype: str
    latent: bool = False

    @property
    def key_bytes(self) -> int:
        return FORMATS[self.dtype].nbytes((PAGE_TOKENS, self.head_dim))

    @property
    def page_bytes(self) -> int:
        if self.has_steps:
            sizes = self.head_dim, self.dtype, self.value_dim, self.latent
            return PAGE_TOKENS * token_bytes(1, *sizes)
        # Temporary pages have heads of any size, which `token_bytes` would refuse.
        values = 0 if self.latent else self.value_dim
        return FORMATS[self.dtype].nbytes((PAGE_TOKENS, self.head_dim + values))

    @property
    def has_steps(self) -> bool:
        return self.dtype == "q8_0"

    def page(self, code: Code, head: Value, number: Value) -> Pointer:
        index = head * code.integer("pool_pages") + number
        return code.buffer("cache", "i8") + index * self.page_bytes

    def keys(self, code: Code, page: Pointer, dim: Value) -> Value:
        """The value at `dim` of each of its keys."""
        stored = (self._items(page) + dim * PAGE_TOKENS).load(PAGE_TOKENS)
        if not self.has_steps:
            return self._widened(code, stored)
        steps = (self._steps(page, self.head_dim) + dim // _BLOCK * PAGE_TOKENS).load(PAGE_TOKENS)
        return stored * from_half(code, steps)

    def can_read(self, count: int) -> bool:
        """Whether `values` can go through a head, `count` at a time."""
        fits_blocks = count % _BLOCK == 0 or _BLOCK % count == 0
        return self.value_dim % count == 0 and (fits_blocks or not self.has_steps)

    def values(self, code: Code, page: Pointer, token: Value, first: Value, count: int) -> Value:
        """`count` of a token's values, from `first` on."""
        half, at = page + self.key_bytes, token * self.value_dim + first
        stored = (self._items(half) + at).load(count)
        if not self.has_steps:
            return self._widened(code, stored)
        steps = (self._steps(half, self.value_dim) + at // _BLOCK).load(max(count // _BLOCK, 1))
        return stored * from_half(code, steps).shuffle([n // _BLOCK for n in range(count)])

    def store_key(self, code: Code, page: Pointer, token: Value, head: Pointer) -> None:
        for first in code.range(0, self.head_dim, self._store_width):
            stored, step = self._narrowed(code, (head + first).load(self._store_width))
            if step is not None:
                self._steps(page, self.head_dim)[token + first // _BLOCK * PAGE_TOKENS] = step
            for n in range(stored.lanes):
                self._items(page)[token + (first + n) * PAGE_TOKENS] = stored.lane(n)

    def store_value(self, code: Code, page: Pointer, token: Value, head: Pointer) -> None:
        half = page + self.key_bytes
        for first in code.range(0, self.value_dim, self._store_width):
            at = token * self.value_dim + first
            stored, step = self._narrowed(code, (head + first).load(self._store_width))
            if step is not None:
                self._steps(half, self.value_dim)[at // _BLOCK] = step
            self._items(half)[at] = stored

    @property
    def _store_width(self) -> int:
        return math.gcd(self.head_dim, self.value_dim, _BLOCK)

    def _narrowed(self, code: Code, x: Value) -> tuple[Value, Value | None]:
        """As it is stored, with its step if it has one."""
        if not self.has_steps:
            return to_half(code, x) if self.dtype == "f16" else x, None
        step = largest_size(x) / 127
        levels = (x / step.max(1e-32) + ROUNDER).view("i32").to("i8")
        return levels, to_half(code, step)

    def _widened(self, code: Code, stored: Value) -> Value:
        return from_half(code, stored) if self.dtype == "f16" else stored

    def _items(self, half: Pointer) -> Pointer:
        return half.of(_STORED_KINDS[self.dtype])

    def _steps(self, half: Pointer, size: int) -> Pointer:
        return (half + PAGE_TOKENS * size).of("i16")


def page_of(code: Code, sequence: Value, position: Value) -> tuple[Value, Value]:
    """The number of a page that is safe to read, and whether it is the one that the table names."""
    entry = sequence * code.integer("table_pages") + position // PAGE_TOKENS
    page = code.buffer("pages", "i32")[entry].to("i64")
    exists = page.is_below(code.integer("pool_pages"))
    code.report(~exists, code.integer("page_check"), page)
    return exists.where(page, 0), exists
