"""Ties, exact values and the edges of types: NumPy's result, or an error."""

import numpy as np
import pytest

import trueno
from tests.support import targets
from tests.tracing.support import assert_as_numpy, has_wide_types

#: The last of them has no 64-bit types.
on_each_backend = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] if name == "vulkan" else [])
        for name in targets.select("cpu", "native", "vulkan", "vulkan-gpu-tiles")
    ],
)
in_both_precisions = pytest.mark.parametrize("float32", [False, True])


def added_at(n):
    totals = np.zeros(1, int)
    np.add.at(totals, n * 0, n)
    return totals


EXACT = {
    "average": (lambda n: np.average(n, weights=n * 0 + 50_000), [60_000, 70_000]),
    "trapezoid": (lambda n: np.trapezoid(n, n), [0, 2**17]),
    "percentile": (lambda x: np.percentile(x, [90, 33, 7]), [7.0] * 10),
    "mean of equals": (lambda x: (x.mean(), np.median(x)), np.full(41, 7, np.float32)),
    "median with an infinity": (np.median, [1, np.inf]),
    "histogram": (np.histogram, [0, 30, 100]),
    "linspace": (lambda x: np.linspace(x[0], x[1], 11), [0.0, 100.0]),
    "whole powers": (lambda n: ((10.0**n).astype(int), (n * n * 1.0) ** (n * 0 + 0.5)), [2, 3, 9]),
    "whole logarithms": (lambda x: (np.log10(x), np.cbrt(x)), [1e3, 1e6, 1e9]),
    "round": (lambda n: (np.round(n, -1), n.round(-2)), [123456789, 25, 35, -25, -35, 250, -151]),
    "float16": (lambda x: x.astype(np.float16).astype(float), [2049, 2051, 7e4, 1e-8, 0.1]),
    "float16 sums": (lambda x: x + 1, np.array([2048, 2050], np.float16)),
    "convolve": (lambda x: np.convolve(x, [1, np.inf]), [1.0, 2, 3]),
    "interp": (lambda x: np.interp(x, [0, 1, 2], [5, np.inf, 5]), [0.0, 2.0]),
    "nanmin": (np.nanmin, np.array([-(2**31), 5], np.int32)),
    "isclose": (lambda n: np.isclose(n, -n), np.array([-(2**31) + 1, 0], np.int32)),
}


@on_each_backend
@in_both_precisions
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("case", EXACT)
def test_what_is_exact_in_numpy_is_exact(name, case, float32):
    function, values = EXACT[case]
    device = targets.shared_device(name)
    jitted = trueno.jit(function, device=device, float32=float32)
    tolerance = 1e-7 if case == "average" else 0
    assert_as_numpy(device, function, np.array(values), tolerance=tolerance, jitted=jitted)


@pytest.mark.parametrize("name", targets.select("cpu", "native"))
def test_two_million_weights_in_one_bin_add_up(name):
    def total(x, w):
        return np.histogram(x, 1, (0, 1), weights=w)[0]

    count, function = 2_000_000, trueno.jit(total, device=targets.shared_device(name))
    found = function(np.zeros(count, np.float32), np.full(count, 0.1, np.float32))
    np.testing.assert_allclose(found, [200_000], 1e-6)


def assigns_some(a):
    a[0] = 0
    a[2:4][1] = 1700000000
    a[a < -5] = 3
    np.copyto(a, 4, where=a == 2)


@on_each_backend
def test_what_is_not_assigned_keeps_the_bits_that_float32_lacks(name):
    device = targets.shared_device(name)
    values = np.array([1, 1700000001, 0.1, 1700000001, -7.1, 2, np.nan, 1e300])
    jitted = trueno.jit(assigns_some, device=device, float32=True)
    assert_as_numpy(device, assigns_some, values, tolerance=0, jitted=jitted)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda n: n, [2**31]),
        (lambda n: n * n // 2, [70_000]),
        (lambda n: n.sum(), [2**30] * 4),
        (lambda n: (n * 1e6).astype(int), [70_000]),
        (lambda n: n.astype(np.uint32) - 1, [0]),
        (lambda n: np.ptp(n), [-2_000_000_000, 2_000_000_000]),
        (lambda n: abs(n), [-(2**31)]),
        (lambda n: np.round(n, -1), [2**31 - 1]),
        (added_at, [2**30] * 4),
    ],
)
@on_each_backend
def test_a_large_integer_is_right_or_else_fails_the_run(name, function, values):
    device, values = targets.shared_device(name), np.array(values)
    if has_wide_types(device):
        assert_as_numpy(device, function, values)
        return
    jitted = trueno.jit(lambda n: function(n) + 0, device=device)
    with pytest.raises(trueno.TruenoError, match=r"does not fit|out of range for i32"):
        jitted(values)
    assert np.isfinite(jitted(np.full(len(values), 9))).all()


@pytest.mark.parametrize(
    ("function", "index", "message"),
    [
        (lambda n: np.arange(11)[n], 11, "index 11 is out of range"),
        (lambda n: np.array([7.0])[n], 5, "index 5 is out of range"),
        (lambda n: np.broadcast_to(n * 2, (3,))[n], 5, "index 5 is out of range"),
        (lambda n: np.ones((1, 3))[n, 2], -2, "index -2 is out of range"),
        (lambda n: n.__setitem__(n, 1), 5, "index 5 is out"),
        (lambda n: 2**n, -1, "exponent -1 is out of range"),
        (lambda n: n[n > -1].max(), -1, "needs a value"),
    ],
)
@on_each_backend
def test_what_numpy_refuses_for_its_values_fails_the_run(name, function, index, message):
    jitted = trueno.jit(function, device=targets.shared_device(name))
    with pytest.raises(trueno.TruenoError, match=message):
        jitted(np.array([index], np.int32))
    jitted(np.array([0], np.int32))


def test_an_index_past_32_bits_does_not_wrap_into_range():
    jitted = trueno.jit(lambda x, i: x[i], device=targets.shared_device("native"))
    with pytest.raises(trueno.TruenoError, match="out of range"):
        jitted(np.ones(3), np.array([2**32 + 1]))


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32, np.float64])
@pytest.mark.parametrize("name", targets.select("native"))
def test_a_sort_keeps_ties_in_order_at_the_edges_of_a_type(name, dtype, rng):
    if np.dtype(dtype).kind == "i":
        edges = [np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).max - 1, -1, 0]
    else:
        edges = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, 1 + np.finfo(dtype).eps, -2]

    def orders(x):
        few = np.argsort(x[:, 1:], kind="stable")[:, :70]
        return np.argsort(x, kind="stable"), few, np.sort(x[:, :9])

    x = rng.choice(np.array(edges, dtype), (3, 257))
    assert_as_numpy(targets.shared_device(name), orders, x, tolerance=0)
