"""On the CPU, `jit` reads large arrays where they are, and hands its results over uncopied."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

import trueno
from tests.support import targets
from tests.support.guards import assert_close, compute


@pytest.fixture
def native():
    return targets.shared_device("native")


def with_slack(values):
    """A copy that ends at the start of a page."""
    raw = np.frombuffer(mmap.mmap(-1, values.nbytes + 8192), np.uint8)
    start = (64 - values.nbytes) % 4096
    copy = raw[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_large_matrix_is_not_copied_and_later_calls_do_not_see_it(native, normal, dtype):
    product = trueno.jit(lambda a, x: a @ x, device=native)
    a, x = with_slack(normal(300, 200).astype(dtype)), normal(200).astype(dtype)
    product(a, x)
    before = native.stats.bytes_uploaded
    assert_close(product(a, x), a @ x, 1e-4)
    assert native.stats.bytes_uploaded - before < a.nbytes // 100
    strided = normal(300, 400).astype(dtype)[:, ::2]
    assert_close(product(strided, x), strided @ x, 1e-4)


def test_results_share_memory_with_nothing(native, normal):
    function = trueno.jit(lambda x, y: (x, (z := y + 1), z, y * 2), device=native)
    x, y = with_slack(normal(200, 200)), with_slack(normal(200, 200))
    first, second = function(x, y), function(y, x)
    for found, expected in zip(first, (x, y + 1, y + 1, y * 2), strict=True):
        np.testing.assert_array_equal(found, expected)
    assert not np.shares_memory(first[3], second[3])
    assert first[3].flags.writeable and y.flags.writeable


@pytest.mark.skipif(sys.platform != "linux", reason="it calls mprotect")
def test_an_array_that_ends_at_a_forbidden_page_is_safe(native):
    page, memory = mmap.PAGESIZE, mmap.mmap(-1, 33 * mmap.PAGESIZE)
    x = np.frombuffer(memory, np.float32, 8 * page)[3:]
    x[:] = 1
    end = ctypes.c_void_p(x.ctypes.data + x.nbytes)
    assert ctypes.CDLL(None).mprotect(end, ctypes.c_size_t(page), 0) == 0
    assert trueno.jit(lambda x: (x + 1).sum(), device=native)(x) == 2 * x.size


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1027,), (1027, 4099)),
        ((1, 3), (3, 65)),
        ((2, 1, 63), (2, 63, 257)),
        ((257, 1027), (1027,)),
        ((100_003,), (100_003,)),
        ((1, 0), (0, 5)),
    ],
)
def test_products_with_a_vector(native, normal, left, right):
    a, b = normal(*left), normal(*right)
    expected = a.astype(np.float64) @ b
    bias = normal(*expected.shape[-1:] or [1]).reshape(expected.shape[-1:])
    found = compute(native, lambda g: g.upload(a) @ g.upload(b) + g.upload(bias), fused=True)
    assert_close(found, expected + bias, 1e-4)


def test_a_transposed_matrix_times_a_vector_is_one_launch(native, normal):
    product, a, x = trueno.jit(lambda a, x: a.T @ x, device=native), normal(70, 33), normal(70)
    before = native.stats.launches
    assert_close(product(a, x), a.T.astype(np.float64) @ x, 1e-4)
    assert native.stats.launches - before == 1
