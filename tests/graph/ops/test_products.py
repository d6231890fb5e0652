from dataclasses import replace

import numpy as np
import pytest

import trueno
from tests.compilers.collect import collecting
from tests.support import oracles, targets
from tests.support.guards import apply, assert_close, compute
from trueno.kernels import tiles
from trueno.quant.formats import FORMATS
from trueno.quant.random import random_weights
from trueno.runtime.buffer import pieces_of
from trueno.runtime.executor import executor_of

SIZES = (1, 3, 63, 65, 257)


def on_tensor_cores(device, x, dtype):
    if device.info.backend != "cuda" or dtype not in ("f16", "bf16"):
        return False
    has_them = executor_of(device).driver.gpu.architecture >= {"f16": 75, "bf16": 80}[dtype]
    return has_them and x.shape[-1] % 16 == 0 and x.size >= 9 * x.shape[-1]


def assert_product(device, result, x, packed):
    """Within float32 rounding of the exact product, of x as the device's kernel rounds it."""
    w, slack = oracles.weights(packed), np.zeros_like(x)
    if not targets.is_numpy(device) and device.config.activations == "int8":
        if FORMATS[packed.dtype].is_quantized and targets.meets_int8(device, x.size // x.shape[-1]):
            x, slack = oracles.as_int8(x)
        elif on_tensor_cores(device, x, packed.dtype):
            x = oracles.rounded(x, {"f16": 11, "bf16": 8}[packed.dtype])
    bound = (1e-6 * np.abs(x) + slack) @ np.abs(w).T
    assert result.shape == bound.shape
    assert (np.abs(result - x @ w.T) <= bound).all()


@pytest.mark.parametrize("tokens", [1, 35])
@pytest.mark.parametrize("dtype", FORMATS)
def test_mul_mat_in_every_format(device, rng, normal, dtype, tokens):
    x, w = normal(tokens, 768), random_weights(rng, dtype, (65, 768))
    assert_product(device, apply(device, "mul_mat", x, w), x, w)


@pytest.mark.parametrize("dtype", FORMATS)
def test_mul_mat_with_exact_activations(exact_device, rng, normal, dtype):
    x, w = normal(1, 512), random_weights(rng, dtype, (63, 512))
    assert_product(exact_device, apply(exact_device, "mul_mat", x, w), x, w)


@pytest.mark.parametrize("tokens", [2, 3, 5, 8, 9, 63, 65, 257])
def test_mul_mat_at_any_number_of_rows(device, exact_device, rng, normal, tokens):
    x, w = normal(tokens, 256), random_weights(rng, "q4_k", (257, 256))
    for each in (device, exact_device):
        assert_product(each, apply(each, "mul_mat", x, w), x, w)


@pytest.mark.parametrize("columns", [32, 96, 576, 4128])
def test_mul_mat_with_any_number_of_blocks(device, rng, normal, columns):
    for shape, rows in (((columns,), 1), ((2, 5, columns), 3)):
        x, w = normal(*shape), random_weights(rng, "q5_0", (rows, columns))
        assert_product(device, apply(device, "mul_mat", x, w), x, w)


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_float_weights_of_any_size(device, rng, normal, dtype):
    for tokens, rows, columns in zip(SIZES, SIZES[2:] + SIZES[:2], SIZES[::-1], strict=True):
        x, w = normal(tokens, columns), random_weights(rng, dtype, (rows, columns))
        assert_product(device, apply(device, "mul_mat", x, w), x, w)
        ids = np.int32([rows - 1, 0])
        assert_close(apply(device, "get_rows", w, ids), oracles.weights(w)[ids], 0)


@pytest.mark.parametrize("dtype", FORMATS)
def test_get_rows_and_read_match_ggufs_dequantization(device, rng, dtype):
    w, ids = random_weights(rng, dtype, (65, 512)), np.int32([[64, 0, 7], [7, 33, 1]])
    assert_close(apply(device, "get_rows", w, ids), oracles.weights(w)[ids], 1e-6)
    assert_close(device.upload(w).read_sync(), oracles.weights(w), 1e-6)


@pytest.mark.parametrize("wrong", [-1, 5, 2**31 - 1])
def test_an_id_out_of_range_is_an_error_that_leaves_the_batch_usable(device, normal, wrong):
    w, batch = normal(5, 8), trueno.GpuCommandBatch(device)
    ids = batch.upload([0, wrong], "i32")
    rows = batch.get_rows(batch.upload(w), ids)
    with pytest.raises(
        IndexError, match=f"get_rows: id {wrong} is out of range.* 0 to 4"
    ) as caught:
        batch.execute_sync()
    assert isinstance(caught.value, trueno.TruenoError)
    batch.write(ids, [4, 1])
    batch.execute_sync()
    assert np.array_equal(batch.read_sync(rows), w[[4, 1]])


def test_a_subnormal_scale_is_not_flushed(device, rng, normal):
    raw = rng.integers(0, 256, (3, 210), np.uint8)
    raw[:, 208:] = [[0x00, 0x01], [0x00, 0x81], [0x01, 0x00]]
    w, x = trueno.QuantizedArray.from_bytes(raw, "q6_k", (3, 256)), normal(1, 256)
    assert np.abs(oracles.weights(w)).max(1).min() > 0
    rows = apply(device, "get_rows", w, np.int32([0, 1, 2]))
    np.testing.assert_allclose(rows, oracles.weights(w), rtol=1e-6)
    assert_product(device, apply(device, "mul_mat", x, w), x, w)


@pytest.mark.parametrize("tokens", [2, 35])
def test_a_large_total_and_a_row_of_zeros(device, tokens):
    block = np.concatenate([np.float16([1]).view(np.uint8), np.full(32, 125, np.uint8)])
    w = trueno.QuantizedArray.from_bytes(np.tile(block, 8), "q8_0", (1, 256))
    x = np.zeros((tokens, 256))
    x[0] = 70000 / 256 / 125
    result = apply(device, "mul_mat", x, w)
    assert_close(result[0], [70000], 1e-6)
    assert not result[1:].any()


def test_nan_in_an_activation_reaches_the_result(device, rng, normal):
    x = normal(2, 256)
    x[1, 7] = np.nan
    result = apply(device, "mul_mat", x, random_weights(rng, "q4_k", (3, 256)))
    assert np.isnan(result).tolist() == [[False] * 3, [True] * 3]


def test_a_matrix_with_151936_rows(device, rng, normal):
    x, w = normal(1, 32), random_weights(rng, "q8_0", (151936, 32))
    assert_product(device, apply(device, "mul_mat", x, w), x, w)


@pytest.mark.parametrize("dtype", ["q6_k", "f16", "f32"])
def test_weights_above_the_binding_limit_are_split(gpu_target, rng, normal, dtype):
    w, ids = random_weights(rng, dtype, (700, 256)), np.int32([699, 0, 320, 319, 64])
    with targets.open_target(gpu_target) as device:
        executor_of(device).driver.limits = replace(
            executor_of(device).driver.limits, binding_bytes=70000
        )
        kept = device.upload(w)
        assert len(pieces_of(kept)) > 2
        assert_close(kept.read_sync(), oracles.weights(w), 1e-6)
        assert_close(apply(device, "get_rows", w, ids), oracles.weights(w)[ids], 1e-6)
        for x in (normal(1, 256), normal(20, 256)):
            result = compute(device, lambda b, x=x: b.mul_mat(b.upload(x), b.import_buffer(kept)))
            assert_product(device, result, x, w)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (name, v)
        for name, values in tiles.CHOICES.items()
        for v in values
        if not name.startswith(("attention", "matmul", "int8"))
    ],
)
def test_every_tile_that_can_be_chosen(gpu, rng, normal, name, value):
    tokens = {"gemm_from": 20, "gemm_groups": 9, "gemm_tokens": 70, "inline_tokens": 2}.get(name, 1)
    rows, columns = (8400, 256) if name == "gemv_groups" else (67, 4096 if tokens < 10 else 256)
    x, w = normal(tokens, columns), random_weights(rng, "q4_k", (rows, columns))
    with targets.tiled(gpu, **{name: value}):
        assert_product(gpu, apply(gpu, "mul_mat", x, w), x, w)


@pytest.mark.parametrize("threads", tiles.CHOICES["matmul_threads"])
def test_every_float_tile_that_reads_memory_directly(gpu, normal, threads):
    a, b = normal(19, 36), normal(36, 257)
    with targets.tiled(gpu, matmul_staged_from=2**20, matmul_threads=threads):
        assert_close(apply(gpu, "matmul", a, b), oracles.wide(a) @ b)


@pytest.mark.parametrize("tokens", [3, 131])
@pytest.mark.parametrize("name", targets.select("vulkan"))
def test_without_int8_dot_products_several_tokens_stay_floats(name, rng, normal, tokens):
    device = targets.shared_device(name)
    x, w = normal(tokens, 1280), random_weights(rng, "q4_k", (65, 1280))
    with targets.tiled(device, int8_dot=0):
        assert not targets.meets_int8(device, tokens)
        assert_product(device, apply(device, "mul_mat", x, w), x, w)


def test_a_product_of_no_columns_or_of_very_many(gpu, normal):
    assert_close(apply(gpu, "matmul", normal(9, 0), normal(0, 5)), np.zeros((9, 5)))
    a, b = np.abs(normal(1, 10**6)), np.abs(normal(10**6, 2))
    assert_close(apply(gpu, "matmul", a, b), oracles.wide(a) @ b, 2e-5)


@pytest.mark.skipif(targets.HARDWARE_ONLY, reason="a GPU's subgroups serve the other tests")
@pytest.mark.parametrize(("tokens", "rows", "lanes"), [(1, 1, 8), (1, 6, 8), (7, 2, 8), (1, 2, 32)])
def test_a_team_adds_up_in_its_subgroup_if_it_fits_one(rng, normal, tokens, rows, lanes):
    """The software adapter's subgroups have eight threads."""
    x, w = normal(tokens, 2048), random_weights(rng, "q8_0", (131, 2048))
    with (
        targets.open_profile("apple") as device,
        targets.tiled(device, gemv_rows=rows, gemv_lanes=lanes),
        collecting() as sources,
    ):
        assert_product(device, apply(device, "mul_mat", x, w), x, w)
    assert any("subgroupShuffleXor" in sources[name] for name in sources if "gemv" in name)


@pytest.mark.parametrize("lanes", [1, 32])
def test_a_workgroups_tiles_may_span_several_matrices(gpu, rng, normal, lanes):
    x = normal(2, 256)
    weights = [random_weights(rng, "q4_k", (rows, 256)) for rows in (1031, 5, 790)]

    def build(b):
        shared = b.upload(x)
        return [b.mul_mat(shared, b.upload(w)) for w in weights]

    before = gpu.stats.launches
    with targets.tiled(gpu, gemv_groups=2, gemv_lanes=lanes, inline_tokens=2):
        results = compute(gpu, build, fused=True)
    assert gpu.stats.launches - before == 1
    for result, w in zip(results, weights, strict=True):
        assert_product(gpu, result, x, w)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        *(
            ((m, k), (k, n))
            for m, k, n in zip(SIZES, SIZES[2:] + SIZES[:2], SIZES[::-1], strict=True)
        ),
        ((70, 36), (36, 132)),
        ((1, 64), (64, 128)),
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 3, 5), (5,)),
        ((2, 3, 4, 8), (8, 4)),
        ((4, 8), (3, 8, 4)),
        ((2, 1, 20, 5), (3, 5, 7)),
    ],
)
def test_matmul_is_numpys(device, normal, a, b):
    a, b = normal(*a), normal(*b)
    assert_close(apply(device, "matmul", a, b), oracles.wide(a) @ b, 2e-5)
