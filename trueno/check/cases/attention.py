"""Rotary embeddings and attention."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from trueno.batch import BufferId
from trueno.check.case import ROTATED, Case
from trueno.check.random_batch import RandomBatch
from trueno.graph.cache import PADDING, PAGE_TOKENS

_HEADS, _KV_HEADS, _HEAD_DIM = 4, 2, 64


def cases() -> Iterator[Case]:
    def rope(style: str, b: RandomBatch) -> BufferId:
        return b.rope(b.normal(3, 128), b.integers([0, 7, 3001]), heads=2, style=style)

    def projections(b: RandomBatch, tokens: int) -> list[BufferId]:
        return b.heads(tokens, (_HEADS, _KV_HEADS, _KV_HEADS), _HEAD_DIM)

    def plain(masked: bool, b: RandomBatch) -> BufferId:
        q, k, v = projections(b, 37)
        mask = b.normal(37, 37) if masked else None
        return b.attention(q, k, v, _HEADS, _KV_HEADS, causal=not masked, mask=mask)

    def prompt(b: RandomBatch) -> BufferId:
        q, k, v = projections(b, 20)
        positions, pages = b.integers([*range(21, 40), PADDING]), b.integers([3, 0, 1])
        view = b.used_cache(64, _KV_HEADS, _HEAD_DIM).at(positions, pages)
        return b.attention(q, k, v, _HEADS, _KV_HEADS, cache=view)

    def sequences(b: RandomBatch) -> BufferId:
        def head_norm(x: BufferId) -> BufferId:
            normed = b.rms_norm(b.reshape(x, (-1, _HEAD_DIM)), b.positive(_HEAD_DIM))
            return b.reshape(normed, x.shape)

        q, k, v = projections(b, 3)
        positions, pages = b.integers([17, 9, PADDING]), b.integers([[2, 1], [3, 0], [0, 0]])
        view = b.used_cache(64, _KV_HEADS, _HEAD_DIM, "f32", "neox").at(positions, pages)
        return b.attention(head_norm(q), head_norm(k), v, _HEADS, _KV_HEADS, cache=view)

    def decode(context: int, b: RandomBatch) -> BufferId:
        q, k, v = projections(b, 1)
        pages = b.integers(np.arange(context // PAGE_TOKENS)[::-1])
        view = b.used_cache(context, _KV_HEADS, _HEAD_DIM).at(b.integers([context - 3]), pages)
        return b.attention(q, k, v, _HEADS, _KV_HEADS, cache=view)

    yield Case("attention", "causal", partial(plain, False))
    yield Case("attention", "masked", partial(plain, True))
    yield Case("attention", "cached prompt", prompt, ROTATED)
    yield Case("attention", "cached decode", partial(decode, 64), ROTATED)
    yield Case("attention", "cached sequences, head norms, f32", sequences, ROTATED)
    yield Case("attention", "cached decode, long", partial(decode, 2048), ROTATED)
    split = {"attention_splits": 8}
    yield Case("attention", "cached decode, split", partial(decode, 2048), ROTATED, split)
    for style in ("normal", "neox"):
        yield Case("other ops", f"rope, {style}", partial(rope, style), ROTATED)
