"""Rotary embeddings, attention and recurrent layers: every kernel, with each option."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from trueno.batch import BufferId
from trueno.check.case import ROTATED, Case
from trueno.check.random_batch import RandomBatch
from trueno.graph.cache import PADDING, PAGE_TOKENS
from trueno.graph.ops.paged import remembered
from trueno.runtime.kv_cache import KvCache
from trueno.runtime.recurrent_state import RecurrentState

_HEADS, _KV_HEADS, _HEAD_DIM = 4, 2, 64
# A value on the edge between two levels of q8_0 may fall to either side.
_QUANTIZED = 2e-2


def cases() -> Iterator[Case]:
    case = partial(Case, "attention")
    yield case("causal", partial(_plain, False))
    yield case("masked", partial(_plain, True))
    yield case("cached prompts", partial(_prompts, "f16"), ROTATED)
    yield case("cached decode", partial(_decode, 64, "f16"), ROTATED)
    yield case("cached sequences, head norms, f32, window, cap and sinks", _sequences, ROTATED)
    yield case("cached decode, long", partial(_decode, 2048, "f16"), ROTATED)
    yield case("paged rows", _paged_rows)
    split = {"attention_splits": 8}
    yield case("cached decode, split", partial(_decode, 2048, "f16"), ROTATED, split)
    yield case("q8_0 prompts", partial(_prompts, "q8_0"), _QUANTIZED)
    yield case("q8_0 decode", partial(_decode, 64, "q8_0"), _QUANTIZED)
    yield case("gated delta", _gated_delta)
    yield case("Mamba-2", _mamba2)
    for style in ("normal", "neox"):
        yield Case("other ops", f"rope, {style}", partial(_rope, style), ROTATED)


def _rope(style: str, b: RandomBatch) -> BufferId:
    return b.rope(b.normal(3, 128), b.integers([0, 7, 3001]), heads=2, style=style)


def _projections(b: RandomBatch, tokens: int) -> list[BufferId]:
    return b.heads(tokens, (_HEADS, _KV_HEADS, _KV_HEADS), _HEAD_DIM)


def _plain(masked: bool, b: RandomBatch) -> BufferId:
    q, k, v = _projections(b, 37)
    mask = b.normal(37, 37) if masked else None
    return b.attention(q, k, v, _HEADS, _KV_HEADS, causal=not masked, mask=mask)


def _prompts(dtype: str, b: RandomBatch) -> BufferId:
    q, k, v = _projections(b, 21)
    positions, pages = b.integers([*range(21, 40), 9, PADDING]), b.integers([[3, 0, 1], [2, 0, 0]])
    view = b.used_cache(64, _KV_HEADS, _HEAD_DIM, dtype).at(
        positions, pages, b.integers([0, 19, 20])
    )
    return b.attention(q, k, v, _HEADS, _KV_HEADS, cache=view)


def _sequences(b: RandomBatch) -> BufferId:
    def head_norm(x: BufferId) -> BufferId:
        normed = b.rms_norm(b.reshape(x, (-1, _HEAD_DIM)), b.positive(_HEAD_DIM))
        return b.reshape(normed, x.shape)

    q, k, v = map(head_norm, _projections(b, 3))
    positions, pages = b.integers([17, 9, PADDING]), b.integers([[2, 1], [3, 0], [0, 0]])
    view = b.used_cache(64, _KV_HEADS, _HEAD_DIM, "f32", "neox").at(positions, pages)
    return b.attention(
        q, k, v, _HEADS, _KV_HEADS, cache=view, window=11, soft_cap=2, sinks=b.normal(_HEADS)
    )


def _decode(context: int, dtype: str, b: RandomBatch) -> BufferId:
    q, k, v = _projections(b, 1)
    pages = b.integers(np.arange(context // PAGE_TOKENS)[::-1])
    view = b.used_cache(context, _KV_HEADS, _HEAD_DIM, dtype).at(b.integers([context - 3]), pages)
    return b.attention(q, k, v, _HEADS, _KV_HEADS, cache=view)


def _paged_rows(b: RandomBatch) -> BufferId:
    """Two sequences store their rows, and read some of them back."""
    cache = KvCache(b.device, 64, kv_heads=1, head_dim=40, dtype="f32", frequencies=(), latent=True)
    positions = [*range(19), 0, 1, PADDING]
    view = cache.at(b.integers(positions), b.integers([[3, 1], [0, 2]]), b.integers([0, 19, 21]))
    wanted = b.integers(b.rng.integers(19, size=(len(positions), 5)))
    recalled: BufferId = remembered(b.normal(len(positions), 40), wanted, view)
    return recalled


def _gated_delta(b: RandomBatch) -> list[BufferId]:
    """Two prompts, and then a token of each."""
    channels = (2 * _KV_HEADS + _HEADS) * _HEAD_DIM
    state = RecurrentState(b.device, 2, conv=(3, channels), memory=(_HEADS, _HEAD_DIM, _HEAD_DIM))
    weights = b.normal(channels, 4), b.normal(_HEADS), b.upload(-np.geomspace(0.01, 1, _HEADS))
    results = []
    for places in ([*range(19), 0, 1, PADDING], [1, 0], [0, 19, 21]), ([2, 19], [0, 1]):
        x, a, gate = (b.normal(len(places[0]), width) for width in (channels, _HEADS, _HEADS))
        view = state.at(*map(b.integers, places))
        results.append(b.gated_delta(x, a, gate, *weights, key_heads=_KV_HEADS, state=view))
    return results


def _mamba2(b: RandomBatch) -> list[BufferId]:
    """A prompt, and then one token."""
    channels = (2 * _KV_HEADS + _HEADS) * _HEAD_DIM
    state = RecurrentState(b.device, 1, conv=(3, channels), memory=(_HEADS, _HEAD_DIM, _HEAD_DIM))
    rates = b.upload(-np.geomspace(0.01, 1, _HEADS))
    weights = b.normal(channels, 4), b.normal(channels), b.normal(_HEADS), rates, b.normal(_HEADS)
    results = []
    for positions in [*range(19), PADDING], [19]:
        x, dt = b.normal(len(positions), channels), b.normal(len(positions), _HEADS)
        view = state.at(b.integers(positions))
        results.append(b.mamba2(x, dt, *weights, groups=_KV_HEADS, state=view))
    return results
