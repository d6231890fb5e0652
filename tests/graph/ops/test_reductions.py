import numpy as np
import pytest

from tests.support import oracles
from tests.support.guards import apply, assert_close, compute

SIZES = (1, 3, 63, 65, 257)
REDUCTIONS = ("sum", "mean", "max", "min", "argmax")


@pytest.mark.parametrize("axis", [None, 0, 1, -1])
@pytest.mark.parametrize("shape", [(1, 1), (3, 257), (257, 3), (63, 65, 3), (2, 9001)])
def test_reductions(device, normal, shape, axis):
    x = normal(*shape)
    results = compute(device, lambda b: [getattr(b, op)(b.upload(x), axis) for op in REDUCTIONS])
    for op, result in zip(REDUCTIONS, results, strict=True):
        assert result.dtype == (np.int32 if op == "argmax" else np.float32)
        assert_close(result, getattr(oracles.wide(x), op)(axis), 3e-5 if op == "sum" else 1e-6)


@pytest.mark.parametrize("size", [*SIZES, 20000])
def test_dot(device, normal, size):
    a, b = normal(size), normal(size)
    assert_close(apply(device, "dot", a, b), oracles.wide(a) @ b, 3e-5)


def test_dot_of_1024_ones(device):
    assert apply(device, "dot", np.ones(1024), np.ones(1024)) == 1024


def test_a_sum_of_ten_million_values_is_accurate(device, rng):
    x = rng.random(10**7, np.float32)
    assert_close(apply(device, "sum", x), x.sum(dtype=np.float64), 3e-7)


def test_argmax_takes_the_first_of_equal_values_and_nan_wins(device):
    x = np.full(20000, -np.inf, np.float32)
    assert apply(device, "argmax", x) == 0
    x[[19000, 300, 9000]] = 2
    assert apply(device, "argmax", x) == 300
    x[[12000, 15000]] = np.nan
    assert apply(device, "argmax", x) == 12000
    assert np.isnan(apply(device, "max", x))
    assert np.isnan(apply(device, "min", x))


@pytest.mark.parametrize("columns", [*SIZES, 64, 1536, 5001])
def test_ops_along_rows(device, normal, columns):
    x, gamma, beta = 3 * normal(2, 3, columns) + 1, normal(columns), normal(columns)
    assert_close(apply(device, "softmax", x), np.exp(oracles.log_softmax(x)), 1e-6)
    assert_close(apply(device, "log_softmax", x), oracles.log_softmax(x))
    assert_close(apply(device, "rms_norm", x, gamma, eps=0.1), oracles.rms_norm(x, gamma, 0.1))
    expected = oracles.layer_norm(x, gamma, beta, 0.1)
    assert_close(apply(device, "layer_norm", x, gamma, beta, eps=0.1), expected)


def test_softmax_is_finite_at_extremes(device):
    x = np.float32([[45, -45, 0], [1e4, -1e4, 1e4], [-1e4, -1e4, -1e4], [0, -np.inf, 0]])
    assert_close(apply(device, "softmax", x), np.exp(oracles.log_softmax(x)), 1e-6)
    assert_close(apply(device, "log_softmax", x[:3]), oracles.log_softmax(x[:3]))


def test_norms_hold_values_whose_squares_overflow_f16(device, normal):
    x, ones = 23000 * normal(2, 576), np.ones(576)
    assert_close(apply(device, "rms_norm", x, ones, eps=1e-5), oracles.rms_norm(x, ones, 1e-5))


def test_layer_norm_does_not_cancel_around_a_large_mean(device, normal):
    x, ones = normal(3, 384) + 1000, np.ones(384)
    expected = oracles.layer_norm(x, ones, ones, 1e-5)
    assert_close(apply(device, "layer_norm", x, ones, ones), expected, 3e-4)
