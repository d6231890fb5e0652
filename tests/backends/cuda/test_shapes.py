"""The tiles that only large work, or another card, would reach."""

import numpy as np
import pytest

from tests.backends.cuda.plans import MULTIPROCESSORS, as_card, planned
from tests.graph.ops.test_products import assert_product
from tests.support import oracles, targets
from tests.support.guards import apply, assert_close
from tests.support.plans import product
from trueno.quant.random import random_weights
from trueno.runtime.executor import executor_of


@pytest.mark.parametrize("tokens", [1, 2, 8, 32, 128, 512])
@pytest.mark.parametrize("columns", [1536, 8960])
@pytest.mark.parametrize("dtype", ["q4_k", "q6_k"])
def test_a_matrix_of_1536_rows_fills_132_multiprocessors(cuda, dtype, columns, tokens):
    launch = planned(cuda, product(dtype, tokens, 1536, columns))[min(tokens - 1, 1)]
    # An SM runs one block of the GEMM at a time, so one more block could double its time.
    assert launch.grid >= MULTIPROCESSORS * (1 if launch.kernel.name == "gemv" else 0.5)
    assert launch.kernel.threads >= 128


@pytest.mark.parametrize("rows", [4096, 11008, 151936])
def test_a_gemv_that_quantizes_is_one_wave_of_blocks(cuda, rows):
    (launch,) = planned(cuda, product("q4_k", 1, rows, 4096))
    assert MULTIPROCESSORS <= launch.grid <= MULTIPROCESSORS * 512 // launch.kernel.threads


@pytest.mark.parametrize(
    ("architecture", "dtype", "tokens", "columns"),
    [
        (80, "q4_k", 131, 1280),
        (80, "q2_k", 70, 1280),
        (80, "q5_1", 9, 19 * 32),
        (80, "q8_0", 97, 35 * 32),
        (80, "f16", 131, 67 * 16),
        (80, "bf16", 9, 48),
        (75, "q4_k", 70, 1280),
        (61, "q2_k", 20, 768),
        (61, "q5_0", 131, 19 * 32),
    ],
)
def test_the_gemm_with_and_without_tensor_cores_whole_and_split(
    cuda, rng, normal, architecture, dtype, tokens, columns
):
    if architecture >= 80 > executor_of(cuda).driver.gpu.architecture:
        pytest.skip("this GPU has no such tensor cores")
    x, w = normal(tokens, columns), random_weights(rng, dtype, (130, columns))
    _, gemm, *finish = planned(cuda, product(dtype, tokens, 130, columns), architecture)
    assert dict(gemm.kernel.defines)["MMA"] == (architecture >= 80)
    assert len(finish) == (columns > 1024)
    with as_card(cuda, architecture):
        assert_product(cuda, apply(cuda, "mul_mat", x, w), x, w)


def test_f16_activations_neither_overflow_nor_vanish(cuda, rng, normal):
    x = normal(9, 64) * np.float32([1e30, 7e4, 1e-9, 1e-30, 0, 1, 1, 1, 1])[:, None]
    w = random_weights(rng, "f16", (5, 64))
    assert_product(cuda, apply(cuda, "mul_mat", x, w), x, w)
    x[5, 7] = np.nan
    assert np.isnan(apply(cuda, "mul_mat", x, w)).all(1).tolist() == [t == 5 for t in range(9)]


@pytest.mark.parametrize(
    ("tokens", "choices"),
    [(1, {}), (2, {"gemv_rows": 4}), (3, {"gemv_lanes": 1}), (8, {}), (19, {"gemm_from": 33})],
)
def test_a_gemv_with_several_rows_to_a_thread(cuda, rng, normal, tokens, choices):
    x, w = normal(tokens, 2304), random_weights(rng, "q6_k", (131, 2304))
    with as_card(cuda, multiprocessors=1), targets.tiled(cuda, **choices):
        assert_product(cuda, apply(cuda, "mul_mat", x, w), x, w)


def test_the_large_float_tiles(cuda, rng, normal):
    x, b, w = normal(131, 40), normal(40, 133), random_weights(rng, "f16", (133, 40))
    with as_card(cuda, multiprocessors=1):
        assert_close(apply(cuda, "matmul", x, b), oracles.wide(x) @ b)
        assert_product(cuda, apply(cuda, "mul_mat", x, w), x, w)
