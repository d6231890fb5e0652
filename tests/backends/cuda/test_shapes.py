"""The tiles that only large work, or another card, would reach."""

import pytest

from tests.backends.cuda.plans import MULTIPROCESSORS, as_card, planned, product
from tests.graph.ops.test_products import assert_product
from tests.support import oracles, targets
from tests.support.guards import apply, assert_close
from trueno.quant.random import random_weights
from trueno.runtime.executor import executor_of


@pytest.mark.parametrize("tokens", [1, 2, 8, 32, 128, 512])
@pytest.mark.parametrize("columns", [1536, 8960])
@pytest.mark.parametrize("dtype", ["q4_k", "q6_k"])
def test_a_matrix_of_1536_rows_fills_132_multiprocessors(cuda, dtype, columns, tokens):
    launch = planned(cuda, product(dtype, tokens, 1536, columns))[-1]
    assert launch.grid >= MULTIPROCESSORS
    assert launch.kernel.threads >= 128


@pytest.mark.parametrize("rows", [4096, 11008, 151936])
def test_a_gemv_that_quantizes_is_one_wave_of_blocks(cuda, rows):
    (launch,) = planned(cuda, product("q4_k", 1, rows, 4096))
    assert MULTIPROCESSORS <= launch.grid <= MULTIPROCESSORS * 512 // launch.kernel.threads


@pytest.mark.parametrize(
    ("architecture", "multiprocessors", "dtype", "tokens", "tile"),
    [
        (80, 1, "q4_k", 70, (128, 64)),
        (80, 1, "q2_k", 70, (128, 64)),
        (80, 5, "q6_k", 70, (64, 64)),
        (80, 7, "q5_0", 70, (32, 64)),
        (80, 11, "q8_0", 70, (32, 32)),
        (80, 1, "q3_k", 9, (64, 16)),
        (75, 1, "q4_k", 70, (128, 64)),
        (61, 1, "q2_k", 20, (64, 32)),
        (61, 132, "q6_k", 20, (16, 16)),
    ],
)
def test_each_gemm_tile_with_and_without_tensor_cores(
    cuda, rng, normal, architecture, multiprocessors, dtype, tokens, tile
):
    if architecture >= 80 > executor_of(cuda).driver.gpu.architecture:
        pytest.skip("this GPU has no such tensor cores")
    columns = 768 if dtype.endswith("k") else 19 * 32
    x, w = normal(tokens, columns), random_weights(rng, dtype, (130, columns))
    gemm = planned(cuda, product(dtype, tokens, 130, columns), architecture, multiprocessors)[-1]
    defines = dict(gemm.kernel.defines)
    assert (defines["TILE_ROWS"], defines["TILE_TOKENS"]) == tile
    assert defines["MMA"] == (architecture >= 80)
    with as_card(cuda, architecture, multiprocessors):
        assert_product(cuda, apply(cuda, "mul_mat", x, w), x, w)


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
