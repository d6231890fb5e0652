"""Instructions that only make sense in a whole kernel: collectives, calls and address spaces."""

import numpy as np
import pytest

from .support import kernel

RANDOM = np.random.default_rng(0)


def test_warp_and_block_collectives(cupy):
    x, t = RANDOM.integers(-99, 99, 64, np.int32), np.arange(64)
    y = cupy.zeros((11, 64), np.int32)
    kernel("programs.collectives")((1,), (64,), (cupy.asarray(x), y))
    expected = [
        x[np.where(t % 16 >= 3, t - 3, t)],
        x[np.where(t % 8 < 5, t + 3, t)],
        x[t ^ 5],
        x[t // 8 * 8 + 1],
        np.packbits(x > 0, bitorder="little").view(np.int32).repeat(32),
        1 + t // 32,
        x.reshape(4, 16).sum(1).repeat(16),
        x.reshape(2, 32).min(1).repeat(32),
        np.full(64, (x > 0).sum()),
        np.full(64, x.sum()),
        np.where(t % 4 == 1, 0x22222222, 0),
    ]
    np.testing.assert_array_equal(y.get(), expected)


@pytest.mark.parametrize("k", [16, 32])
def test_int8_tensor_cores(cupy, k):
    a, b = (RANDOM.integers(-128, 128, (rows, 32), np.int8) for rows in (16, 8))
    c = RANDOM.integers(-999, 999, (16, 8), np.int32)
    d = cupy.asarray(c)
    kernel(f"programs.mma_s8_k{k}")((1,), (32,), (cupy.asarray(a), cupy.asarray(b), d))
    np.testing.assert_array_equal(d.get(), a[:, :k].astype(int) @ b[:, :k].T + c)


def test_f16_tensor_cores(cupy):
    a, b = (RANDOM.standard_normal((16, columns)).astype(np.float16) for columns in (16, 8))
    d = cupy.asarray(np.ones((16, 8), np.float32))
    kernel("programs.mma_f16")((1,), (32,), (cupy.asarray(a), cupy.asarray(b), d))
    np.testing.assert_allclose(d.get(), a.astype(float) @ b + 1, atol=1e-5)


def multiplied(cupy, name, a, b_columns, c):
    d = cupy.asarray(c)
    kernel(f"programs.{name}")((1,), (32,), (cupy.asarray(a), cupy.asarray(b_columns), d))
    return d.get()


def test_the_int8_shape_of_sm_75(cupy):
    a, b = RANDOM.integers(-128, 128, (2, 8, 16), np.int8)
    c = RANDOM.integers(-999, 999, (8, 8), np.int32)
    found = multiplied(cupy, "mma_s8_m8n8k16", a, b, c)
    np.testing.assert_array_equal(found, a.astype(int) @ b.T + c)


def test_the_f16_shape_of_sm_75(cupy):
    a, b = (RANDOM.standard_normal((rows, 8)).astype(np.float16) for rows in (16, 8))
    found = multiplied(cupy, "mma_f16_m16n8k8", a, b, np.ones((16, 8), np.float32))
    np.testing.assert_allclose(found, a.astype(float) @ b.T + 1, atol=1e-5)


@pytest.mark.parametrize("k", [4, 8])
def test_tf32_tensor_cores_keep_ten_bits_of_each_factor(cupy, k):
    def truncated(x):
        return (x.view(np.uint32) & 0xFFFFE000).view(np.float32).astype(float)

    a, b = (RANDOM.standard_normal((rows, k)).astype(np.float32) for rows in (16, 8))
    found = multiplied(cupy, f"mma_tf32_m16n8k{k}", a, b, np.ones((16, 8), np.float32))
    np.testing.assert_allclose(found, truncated(a) @ truncated(b).T + 1, atol=1e-5)


def test_structs_calls_and_generic_addresses(cupy):
    layout = np.dtype([("degree", "i1"), ("scale", "f8"), ("coefficients", "f4", 4)], align=True)
    polynomial = np.array([(4, 10, [1, 2, 3, 4])], layout)
    x, y = cupy.asarray(np.float32([5, 6, 7, 8])), cupy.empty(4, np.float32)
    kernel("programs.spaces")((1,), (4,), (polynomial, x, y))
    assert y.get().tolist() == [26, 11.5, 260, 50]


def test_indexed_branch(cupy):
    y = cupy.empty(4, np.int32)
    kernel("programs.jump_table")((1,), (4,), (y,))
    assert y.get().tolist() == [7, 8, 9, 7]


def test_the_cuda_math_library(cupy):
    x = (4 * RANDOM.standard_normal(256)).astype(np.float32)
    y = cupy.empty((9, 256), np.float32)
    kernel("programs.library_math")((1,), (256,), (cupy.asarray(x), y))
    half, x = x.astype(np.float16), x.astype(np.float64)
    expected = [
        np.exp(x),
        np.sin(x * 65536),
        np.tanh(x),
        np.abs(x) ** 1.5,
        np.log1p(np.abs(x)),
        np.round(x),
        np.cos(x * 1e12),
        x / (1 + np.exp(-x)),
        np.maximum(half * 3, -half),
    ]
    np.testing.assert_allclose(y.get(), expected, rtol=2e-6)
