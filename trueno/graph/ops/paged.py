"""Rows that a layer keeps for each token, in pages, and reads back by position.

They lie in the buffer of a latent float32 `KvCache` with one head, which no attention reads. So
they are paged, shared and evicted like any keys, and a new kind of layer needs no kernel for them.
"""

from typing import Any

import numpy as np

from trueno.core.expr import ORIGIN, Expr, Place, clamp, from_bits, parameter, position
from trueno.graph.cache import PADDING, PAGE_TOKENS, CacheView
from trueno.graph.op import Array, Indexed, Op, Operand, Tensor
from trueno.graph.rules import floats, integers, require
from trueno.graph.value import Result, Spec, graph_behind


class StoreRows(Op):
    """Writes row i of x to `slots[i]`, unless the buffer has no such slot. The result is x."""

    arity = (3, 3)

    @property
    def writes(self) -> tuple[int, ...]:
        return (1,)

    def rule(self, x: Spec, words: Spec, slots: Spec) -> Result:
        floats(x)
        integers("slots", slots)
        size = _row_size(words)
        require(x.shape == (slots.size, size), f"x {x.shape} is not {slots.size} rows of {size}")
        return Result(x.shape)

    def numpy(self, x: Array, words: Array, slots: Array) -> Array:
        rows = words.view(np.float32).reshape(-1, x.shape[1])
        exists = (slots >= 0) & (slots < len(rows))
        rows[slots[exists]] = x[exists]
        return x.copy()


class RecallRows(Indexed):
    """The row at each of `slots`, or at the nearest that the buffer has."""

    arity = (2, 2)
    is_view = True

    def rule(self, words: Spec, slots: Spec) -> Result:
        integers("slots", slots)
        return Result((*slots.shape, _row_size(words)))

    def numpy(self, words: Array, slots: Array) -> Any:
        rows = words.view(np.float32).reshape(-1, words.shape[-1] // PAGE_TOKENS)
        return rows.take(slots, axis=0, mode="clip")

    def element(self, at: Place, words: Operand, slots: Operand) -> Expr:
        count, size = words.shape[1] * PAGE_TOKENS, _row_size(words)
        slot = position(clamp(slots[at[:-1]], 0, parameter(count - 1, "i32")), count)
        return from_bits(words[ORIGIN, slot // PAGE_TOKENS, slot % PAGE_TOKENS * size + at[-1]])


def remembered(x: Tensor, wanted: Tensor, view: CacheView) -> Tensor:
    """Stores the rows of x. Then each gets the rows of its own sequence at the positions `wanted`.

    `wanted` is (tokens, n). A position after the row's own gives that one.
    """
    graph = graph_behind(x)
    positions: Tensor = view.positions
    tables: Tensor = view.pages
    starts: Tensor = view.starts
    words, sequences = graph.constant(view.words), np.arange(len(x), dtype=np.int32)
    if starts is not None:
        sequences = (sequences[:, None] >= starts[1:]).astype(np.int32).sum(axis=1)
    first_entry = np.minimum(sequences, len(tables) - 1)[:, None] * tables.shape[1]

    def slots_of(at: Tensor) -> Tensor:
        at = np.maximum(np.minimum(at, positions[:, None]), 0)
        return tables.reshape(-1)[first_entry + at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS

    StoreRows()(x, words, np.where(positions > PADDING, slots_of(positions[:, None])[:, 0], -1))
    return RecallRows()(words, slots_of(wanted))


def _row_size(words: Spec) -> int:
    integers("words", words)
    is_paged = len(words.shape) == 3 and words.shape[0] == 1 and words.size > 0
    require(
        is_paged and words.shape[2] % PAGE_TOKENS == 0, f"{words.shape} is not (1, pages, words)"
    )
    return words.shape[2] // PAGE_TOKENS
