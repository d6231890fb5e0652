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
    [*((80, dtype) for dtype in ("q4_k", "q2_k", "q6_k", "q8_0", "f16")), (75, "q4_k")],
)
def test_the_gemms_loop_has_no_bank_conflicts(simulator, cuda, rng, normal, architecture, dtype):
    def run(columns):
        x, w = normal(70, columns), random_weights(rng, dtype, (130, columns))
        with as_card(cuda, architecture):
            return counted_run(simulator, cuda, lambda b: b.mul_mat(b.upload(x), b.upload(w)))

    # The loop's instructions are those that run more often when the rows are longer.
    short, long = run(256).shared, run(768).shared
    in_loop = [b for a, b in zip(short, long, strict=True) if b.executions > a.executions]
    assert any("ldmatrix" in access.instruction for access in in_loop) == (architecture >= 80)
    assert len(in_loop) > 8
    assert [access for access in in_loop if access.conflicts] == []


@pytest.mark.parametrize("op", ["attention", "matmul", "mul_mat"])
def test_the_float_tiles_have_no_bank_conflicts(simulator, cuda, normal, op):
    operands = normal(3 if op == "attention" else 2, 128, 128)
    with as_card(cuda, multiprocessors=1):
        launch = counted_run(simulator, cuda, lambda b: getattr(b, op)(*map(b.upload, operands)))
    assert [access for access in launch.shared if access.conflicts] == []
    assert launch.shared


@pytest.mark.parametrize("tokens", [1, 4, 48])
def test_a_mixture_requests_only_its_chosen_experts_and_each_once(
    simulator, cuda, rng, normal, tokens
):
    stacks = [random_weights(rng, "q4_k", (16, 256, 256)) for _ in range(3)]
    kept, batch = [cuda.upload(stack) for stack in stacks], trueno.GpuCommandBatch(cuda)
    ids = np.argsort(rng.random((tokens, 6)))[:, :2] * 3
    chosen = batch.upload(ids, "i32"), batch.upload(normal(tokens, 2))
    batch.experts(batch.upload(normal(tokens, 256)), *chosen, *map(batch.import_buffer, kept))
    with simulator.count(memory=True) as counted:
        batch.execute_sync()
    requested = sum(counted.bytes_read(memory_of(stack).handle.address) for stack in kept)
    assert 1 <= requested / (3 * stacks[0].nbytes * len(np.unique(ids)) / 16) <= 1.2
