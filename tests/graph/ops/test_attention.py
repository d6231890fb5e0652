import numpy as np
import pytest

import trueno
from tests.support import oracles, targets
from tests.support.guards import apply, assert_close, compute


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


@pytest.mark.parametrize(
    ("head_dim", "value_dim", "keys"),
    [
        (5, 32, 17),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in ((24, 3, 1300), (65, 32, 9))),
    ],
)
def test_values_may_have_another_size_than_keys(device, normal, head_dim, value_dim, keys):
    q, k, v = (
        normal(2, 3, 4 * head_dim),
        normal(2, keys, 2 * head_dim),
        normal(2, keys, 2 * value_dim),
    )
    result = apply(device, "attention", q, k, v, heads=4, kv_heads=2)
    assert_close(result, oracles.attention(q, k, v, 4, 2))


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


@pytest.mark.parametrize(("queries", "keys"), [(70, 70), (3, 1300), (4, 0)])
def test_a_window_a_scale_a_soft_cap_and_sinks(device, rng, normal, queries, keys):
    q, (k, v), sinks = normal(2, queries, 20), normal(2, 2, keys, 10), normal(4)
    keep = rng.random((2, 1, 1, keys)) < 0.9
    keep[0, ..., 200:900] = False
    options = {"window": keys - 20 if keys else 5, "scale": 0.7, "soft_cap": 2.0}

    def build(b):
        extra = {"mask": b.upload(keep, "bool"), "sinks": b.upload(sinks)}
        return b.attention(*map(b.upload, (q, k, v)), 4, 2, **extra, **options)

    bias = np.where(keep, 0, -np.inf)
    expected = oracles.attention(q, k, v, 4, 2, bias=bias, sinks=sinks, **options)
    assert_close(compute(device, build), expected)


def test_a_row_under_the_lowest_finite_mask_is_an_average_as_in_pytorch(device, normal):
    q, k, v = normal(3, 5, 96)
    mask = np.full((5, 5), np.finfo(np.float32).min)

    def build(b):
        return b.attention(*map(b.upload, (q, k, v)), heads=3, causal=False, mask=b.upload(mask))

    assert_close(compute(device, build), np.tile(v.mean(0), (5, 1)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "window must be at least 1"),
        ({"window": 2, "causal": False}, "needs causal=True"),
        ({"soft_cap": 0}, "soft_cap must be positive"),
        ({"scale": np.nan}, "scale must be finite"),
        ({"v": None}, "both k and v, or neither"),
        ({"k": None, "v": None}, "neither and a cache"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, message):
    batch = trueno.GpuCommandBatch(targets.shared_device("cpu"))
    x = batch.upload(np.ones((2, 8)))
    with pytest.raises(ValueError, match=message):
        batch.attention(**{"q": x, "k": x, "v": x, **options})
