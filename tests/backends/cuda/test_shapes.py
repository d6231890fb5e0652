"""The tiles that only large work, or another card, would reach."""

import numpy as np
import pytest

from tests.backends.cuda.plans import MULTIPROCESSORS, as_card, planned, skip_unless_it_runs
from tests.graph.ops.test_products import assert_product
from tests.support import oracles, targets
from tests.support.guards import apply, assert_close, compute
from tests.support.plans import product
from trueno.quant.random import random_weights


@pytest.mark.parametrize("tokens", [1, 2, 8])
@pytest.mark.parametrize("columns", [1536, 8960])
@pytest.mark.parametrize("dtype", ["q4_k", "q6_k"])
def test_a_gemv_of_1536_rows_fills_132_multiprocessors(cuda, dtype, columns, tokens):
    launch = planned(cuda, product(dtype, tokens, 1536, columns))[-1]
    assert launch.grid >= MULTIPROCESSORS
    assert launch.kernel.threads >= 128


@pytest.mark.parametrize("rows", [4096, 11008, 151936])
def test_a_gemv_that_quantizes_is_one_wave_of_blocks(cuda, rows):
    (launch,) = planned(cuda, product("q4_k", 1, rows, 4096))
    assert MULTIPROCESSORS <= launch.grid <= MULTIPROCESSORS * 512 // launch.kernel.threads


@pytest.mark.parametrize(
    ("architecture", "multiprocessors", "dtype", "tokens", "columns", "tile"),
    [
        # Whole tiles and streamed ones in one launch, and a block with pieces of two tiles.
        (90, 3, "q4_k", 131, 1280, (128, 128)),
        (90, 5, "q2_k", 9, 1280, (128, 32)),
        (90, 132, "q5_1", 9, 35 * 32, (64, 32)),
        (80, 2, "q8_0", 97, 19 * 32, (128, 128)),
        (80, 3, "f16", 131, 67 * 16, (128, 128)),
        (80, 2, "bf16", 9, 48, (128, 32)),
        (86, 3, "q6_k", 70, 1280, (128, 64)),
        (86, 3, "q5_k", 20, 2304, (128, 32)),
        (75, 3, "q4_k", 131, 1280, (128, 128)),
        (75, 2, "q6_k", 20, 512, (128, 32)),
        (75, 3, "f16", 40, 67 * 16, (128, 64)),
        (61, 2, "q2_k", 20, 768, (128, 32)),
        (61, 2, "q5_0", 131, 19 * 32, (128, 128)),
    ],
)
def test_the_gemm_in_each_tile_and_on_each_architecture(
    cuda, rng, normal, architecture, multiprocessors, dtype, tokens, columns, tile
):
    skip_unless_it_runs(cuda, architecture)
    x, w = normal(tokens, columns), random_weights(rng, dtype, (130, columns))
    build = product(dtype, tokens, 130, columns)
    _, gemm, *join = planned(cuda, build, architecture, multiprocessors)
    defines = dict(gemm.kernel.defines)
    assert (defines["ROWS"], defines["TOKENS"]) == tile
    assert defines["TENSOR_CORES"] == (architecture >= 75)
    assert len(join) == (columns > 1024)
    with as_card(cuda, architecture, multiprocessors):
        assert_product(cuda, apply(cuda, "mul_mat", x, w), x, w)


def test_offsets_keep_float32s_precision_where_every_activation_is_positive(cuda, rng, normal):
    x, w = np.abs(normal(9, 512)) + 3, random_weights(rng, "q4_k", (64, 512))
    assert_product(cuda, apply(cuda, "mul_mat", x, w), x, w)


@pytest.mark.parametrize("rows", [132, 131])
@pytest.mark.parametrize("columns", [256, 1280], ids=["whole", "streamed"])
def test_the_gemms_epilogue_takes_terms_of_every_shape(cuda, rng, normal, rows, columns):
    x, w = normal(3, 7, columns), random_weights(rng, "q8_0", (rows, columns))
    bias, by_token, repeating = normal(rows), normal(3, 7, 1), normal(7, rows)

    def build(b):
        return (b.mul_mat(b.upload(x), b.upload(w)) + bias) * by_token - repeating

    plain = apply(cuda, "mul_mat", x, w)
    assert_close(compute(cuda, build), (oracles.wide(plain) + bias) * by_token - repeating)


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
