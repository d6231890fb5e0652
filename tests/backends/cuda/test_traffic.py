"""Requests to global memory and passes over the shared banks, as the simulator counts them."""

import numpy as np
import pytest

import trueno
from tests.backends.cuda.plans import MULTIPROCESSORS, as_card
from trueno.quant.random import random_weights
from trueno.runtime.buffer import memory_of

pytestmark = pytest.mark.simulator


def counted_run(simulator, device, build):
    """The last launch of `build(batch)`."""
    batch = trueno.GpuCommandBatch(device)
    build(batch)
    with simulator.count(memory=True) as counted:
        batch.execute_sync()
    return counted.launches[-1]


@pytest.mark.parametrize("tokens", [1, 8])
@pytest.mark.parametrize(("rows", "columns"), [(1536, 1536), (256, 8960)])
@pytest.mark.parametrize("dtype", ["q4_k", "q6_k"])
def test_a_gemv_requests_its_weights_once(
    simulator, cuda, rng, normal, record_property, dtype, rows, columns, tokens
):
    packed = random_weights(rng, dtype, (rows, columns))
    w, x = cuda.upload(packed), normal(tokens, columns)
    launch = counted_run(simulator, cuda, lambda b: b.mul_mat(b.upload(x), b.import_buffer(w)))
    ratio = launch.bytes_read(memory_of(w).handle.address) / packed.nbytes
    record_property("ratio", ratio)
    assert launch.name == "gemv"
    assert 1 <= ratio <= 1.1
    assert rows < 1536 or launch.grid[0] >= MULTIPROCESSORS


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [
        (90, "q4_k"),
        (90, "q2_k"),
        (86, "q6_k"),
        (80, "q8_0"),
        (80, "f16"),
        (75, "q4_k"),
        (61, "q5_0"),
    ],
)
def test_the_gemm_has_no_bank_conflicts(simulator, cuda, rng, normal, architecture, dtype):
    x, w = normal(70, 768), random_weights(rng, dtype, (130, 768))
    with as_card(cuda, architecture, multiprocessors=1):
        gemm = counted_run(simulator, cuda, lambda b: b.mul_mat(b.upload(x), b.upload(w)))
    assert any("ldmatrix" in access.instruction for access in gemm.shared) == (architecture >= 75)
    assert len(gemm.shared) > 8
    assert [access for access in gemm.shared if access.conflicts] == []


def test_the_gemm_loads_and_stores_whole_sectors(simulator, cuda, rng, normal):
    packed = random_weights(rng, "q4_k", (256, 768))
    w, x = cuda.upload(packed), normal(32, 768)
    with as_card(cuda, multiprocessors=1):
        gemm = counted_run(simulator, cuda, lambda b: b.mul_mat(b.upload(x), b.import_buffer(w)))
    # A step needs 16 bytes of a sector of headers, and the next step needs the same.
    assert gemm.bytes_read(memory_of(w).handle.address) == packed.nbytes * (128 + 64) / 144
    assert gemm.bytes_written() == 4 * 32 * 256


@pytest.mark.parametrize("op", ["attention", "matmul", "mul_mat"])
def test_the_float_tiles_have_no_bank_conflicts(simulator, cuda, normal, op):
    operands = normal(3 if op == "attention" else 2, 128, 128)
    with as_card(cuda, multiprocessors=1):
        launch = counted_run(simulator, cuda, lambda b: getattr(b, op)(*map(b.upload, operands)))
    assert [access for access in launch.shared if access.conflicts] == []
    assert launch.shared


# The GEMM, which 48 tokens take, asks for each sector of Q4_K's headers twice.
@pytest.mark.parametrize(("tokens", "dtype"), [(1, "q4_k"), (4, "q4_k"), (48, "q8_0")])
def test_a_mixture_requests_only_its_chosen_experts_and_each_once(
    simulator, cuda, rng, normal, tokens, dtype
):
    stacks = [random_weights(rng, dtype, (16, 256, 256)) for _ in range(3)]
    kept, batch = [cuda.upload(stack) for stack in stacks], trueno.GpuCommandBatch(cuda)
    ids = np.argsort(rng.random((tokens, 6)))[:, :2] * 3
    chosen = batch.upload(ids, "i32"), batch.upload(normal(tokens, 2))
    batch.experts(batch.upload(normal(tokens, 256)), *chosen, *map(batch.import_buffer, kept))
    with simulator.count(memory=True) as counted:
        batch.execute_sync()
    requested = sum(counted.bytes_read(memory_of(stack).handle.address) for stack in kept)
    assert 1 <= requested / (3 * stacks[0].nbytes * len(np.unique(ids)) / 16) <= 1.2
