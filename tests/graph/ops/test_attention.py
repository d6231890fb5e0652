import numpy as np
import pytest

import trueno
from tests.support import oracles, targets
from tests.support.guards import apply, assert_close, compute
from trueno.kernels import tiles


@pytest.mark.parametrize("style", ["normal", "neox"])
@pytest.mark.parametrize(("heads", "head_dim"), [(1, 2), (3, 6), (2, 128)])
def test_rope_is_accurate_at_any_position(device, normal, style, heads, head_dim):
    x, positions = normal(2, 5, heads * head_dim), np.int32([0, 1, 4095, 131071, 2**24 - 1])
    result = apply(device, "rope", x, positions, heads=heads, theta=1e6, style=style)
    assert_close(result, oracles.rope(x, positions, heads, 1e6, style))


def test_rope_takes_positions_for_each_batch_row(device, normal):
    x, positions = normal(2, 3, 8), np.int32([[0, 1, 2], [7, 8, 9]])
    assert_close(apply(device, "rope", x, positions), oracles.rope(x, positions, 1, 1e4, "normal"))


@pytest.mark.parametrize("wrong", [-1, 2**24])
def test_a_position_out_of_range_is_an_error(device, normal, wrong):
    with pytest.raises(trueno.TruenoError, match=f"rope: position {wrong} is out of range"):
        apply(device, "rope", normal(2, 8), np.int32([0, wrong]))


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads", "kv_heads", "head_dim"),
    [
        ((), 1, 1, 1, 1, 1),
        ((), 3, 3, 3, 1, 3),
        ((2,), 63, 63, 4, 2, 32),
        ((), 65, 257, 2, 2, 32),
        ((), 20, 3, 1, 1, 32),
        ((2, 1), 5, 17, 1, 1, 65),
        ((), 4, 4, 12, 2, 128),
        ((), 9, 9, 1, 1, 257),
    ],
)
def test_attention(device, normal, batch, queries, keys, heads, kv_heads, head_dim):
    q = normal(*batch, queries, heads * head_dim)
    k, v = normal(2, *batch, keys, kv_heads * head_dim)
    for causal in (True, False):
        result = apply(device, "attention", q, k, v, heads=heads, kv_heads=kv_heads, causal=causal)
        assert_close(result, oracles.attention(q, k, v, heads, kv_heads, causal))


def test_attention_is_finite_with_huge_scores(device, normal):
    q, k, v = normal(3, 40, 32)
    expected = oracles.attention(100 * q, 100 * k, v, 1, 1)
    assert_close(apply(device, "attention", 100 * q, 100 * k, v), expected, 1e-3)


@pytest.mark.parametrize("dtype", ["f32", "i32"])
@pytest.mark.parametrize("shape", [(2, 1, 1, 21), (5, 21), (2, 3, 5, 21), (3, 5, 1)])
def test_masks_broadcast_as_in_pytorch(device, rng, normal, shape, dtype):
    q, (k, v) = normal(2, 5, 96), normal(2, 2, 21, 96)
    keep = rng.random(shape) < 0.6
    bias = np.where(keep, normal(*shape) if dtype == "f32" else 0, -np.inf)

    def build(b):
        mask = b.upload(bias if dtype == "f32" else keep, dtype)
        return b.attention(*map(b.upload, (q, k, v)), heads=3, causal=False, mask=mask)

    assert_close(compute(device, build), oracles.attention(q, k, v, 3, 3, False, bias))


class Sequence:
    """Random q, k and v, and what attention with a cache should make of them."""

    def __init__(self, normal, tokens, heads, kv_heads, head_dim, style="normal", dtype="f32"):
        self.heads, self.kv_heads = heads, kv_heads
        self.settings = {"kv_heads": kv_heads, "head_dim": head_dim, "style": style, "dtype": dtype}
        q, (k, v) = normal(tokens, heads * head_dim), normal(2, tokens, kv_heads * head_dim)
        self.inputs, positions = (q, k, v), np.arange(tokens)
        q, k = (oracles.rope(x, positions, n, 1e4, style) for x, n in ((q, heads), (k, kv_heads)))
        self.rotated = (q, *(x.astype(np.float16 if dtype == "f16" else float) for x in (k, v)))

    def expected(self, start, stop):
        q, k, v = self.rotated
        return oracles.attention(q[start:stop], k[:stop], v[:stop], self.heads, self.kv_heads)

    def feed(self, device, cache, start, stop, pages=None):
        rows = [x[start:stop] for x in self.inputs]
        return attend(device, cache, rows, range(start, stop), pages, self.heads, self.kv_heads)


def attend(device, cache, inputs, positions, pages, heads, kv_heads):
    def build(b):
        view = cache.at(
            b.upload(positions, "i32"), None if pages is None else b.upload(pages, "i32")
        )
        return b.attention(*map(b.upload, inputs), heads=heads, kv_heads=kv_heads, cache=view)

    return compute(device, build)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "style", "dtype"),
    [
        (6, 2, 64, "normal", "f32"),
        (2, 1, 128, "neox", "f16"),
        (3, 3, 8, "neox", "f32"),
        (2, 2, 80, "normal", "f16"),
    ],
)
def test_a_cache_gives_the_same_in_chunks_and_token_by_token(
    device, normal, heads, kv_heads, head_dim, style, dtype
):
    sequence = Sequence(normal, 150, heads, kv_heads, head_dim, style, dtype)
    cache = trueno.KvCache(device, 150, **sequence.settings)
    for start, stop in ((0, 1), (1, 2), (2, 19), (19, 20), (20, 148), (148, 149), (149, 150)):
        result = sequence.feed(device, cache, start, stop)
        assert_close(result, sequence.expected(start, stop), 1e-3 if dtype == "f16" else 1e-5)


def test_positions_may_be_computed_in_the_memory_of_a_large_temporary(device, normal):
    sequence = Sequence(normal, 2, 1, 1, 8)
    cache = trueno.KvCache(device, 16, **sequence.settings)
    sequence.feed(device, cache, 0, 1)

    def build(b):
        one_hot = b.upload(np.eye(1, 40_000, 1))
        large = b.add(b.copy(one_hot), b.copy(one_hot))
        position = b.argmax(b.slice(large, 0, 2, axis=-1), -1)
        rows = [b.upload(x[1:]) for x in sequence.inputs]
        return b.attention(*rows, heads=1, cache=cache.at(position))

    assert_close(compute(device, build, fused=True), sequence.expected(1, 2))


def test_sequences_share_a_pool_of_pages_and_padding_writes_nothing(device, normal):
    first, second = (Sequence(normal, 40, 6, 2, 64) for _ in range(2))
    cache, pages = trueno.KvCache(device, 96, **first.settings), [[4, 1, 3], [0, 0, 0], [5, 0, 2]]
    first.feed(device, cache, 0, 31, pages[0])
    second.feed(device, cache, 0, 5, pages[2])
    for a, b in ((31, 5), (32, 6)):
        rows = [[x[a], x[0], y[b]] for x, y in zip(first.inputs, second.inputs, strict=True)]
        result = attend(device, cache, rows, [a, -1, b], pages, 6, 2)
        assert_close(result, [*first.expected(a, a + 1), np.zeros(384), *second.expected(b, b + 1)])


@pytest.mark.parametrize(
    "choice",
    [{name: v} for name, values in tiles.CHOICES.items() for v in values if "attention" in name],
    ids=str,
)
def test_a_long_context_is_split_and_merged(gpu, normal, choice):
    sequence = Sequence(normal, 1100, 2, 1, 64)
    cache = trueno.KvCache(gpu, 4096, **sequence.settings)
    with targets.tiled(gpu, **choice):
        for start, stop in ((0, 1), (1, 32), (32, 33), (33, 1099), (1099, 1100)):
            before = gpu.stats.launches
            assert_close(sequence.feed(gpu, cache, start, stop), sequence.expected(start, stop))
            is_whole = stop == start + 1 and choice.get("attention_splits") == 1
            assert gpu.stats.launches - before == (1 if is_whole else 2)
        padding = attend(gpu, cache, [x[:1] for x in sequence.inputs], [-1], None, 2, 1)
        assert_close(padding, np.zeros((1, 128)))


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(
    ("position", "pages", "message"),
    [(32, [0, 1], "position 32"), (-2, [0, 1], "position -2"), (16, [0, 2], "page 2")],
)
def test_a_place_outside_the_cache_is_an_error(device, normal, rows, position, pages, message):
    cache = trueno.KvCache(device, 32, kv_heads=1, head_dim=8)
    with pytest.raises(trueno.TruenoError, match=f"attention: {message} is out of range"):
        attend(device, cache, normal(3, rows, 8), [0, position][-rows:], pages, 1, 1)
