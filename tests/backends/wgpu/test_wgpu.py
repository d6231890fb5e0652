"""What only wgpu has: counts at its own API, its limits, and a user's own device."""

from collections import Counter

import numpy as np
import pytest
import wgpu
from wgpu.backends import wgpu_native

import trueno
from tests.graph.ops.test_products import assert_product
from tests.support import targets
from tests.support.guards import apply, assert_close, compute
from trueno.backends.wgpu import adapters
from trueno.backends.wgpu.queue import libf
from trueno.quant.random import random_weights
from trueno.runtime.executor import executor_of

pytestmark = pytest.mark.parametrize("target", targets.select("vulkan", "opengl"))


@pytest.fixture
def calls(monkeypatch):
    counts = Counter()

    def count(owner, name, label=None):
        original = getattr(owner, name)

        def counted(*args, **kwargs):
            counts[label or name] += 1
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)

    for name in ("submit", "write_buffer"):
        count(wgpu_native.GPUQueue, name)
    count(libf, "wgpuQueueSubmitForIndex", "submit")
    for name in ("buffer", "bind_group", "compute_pipeline", "command_encoder"):
        count(wgpu_native.GPUDevice, f"create_{name}")
    return counts


async def test_execute_is_one_submit_and_a_replay_creates_nothing(device, normal, calls):
    weights, batch = device.upload(normal(64, 64)), trueno.GpuCommandBatch(device)
    x = batch.upload(normal(4, 64))
    batch.sum(batch.softmax(batch.mul_mat(batch.relu(x), batch.import_buffer(weights))))
    calls.clear()
    await batch.execute()
    assert calls["submit"] == calls["create_command_encoder"] == 1
    assert calls["create_bind_group"] == 4
    calls.clear()
    await batch.execute()
    assert calls == {"submit": 1, "create_command_encoder": 1}


def test_a_run_with_its_inputs_and_outputs_is_one_submit(device, calls):
    g = trueno.ComputeGraph()
    g.output("y", g.relu(g.input("x", 4)))
    program = device.compile(g)
    program.run_sync({"x": [1, 2, 3, 4]})
    calls.clear()
    assert program.run_sync({"x": [-1, 2, 3, 4]}).outputs["y"].tolist() == [0, 2, 3, 4]
    assert calls == {"submit": 1, "create_command_encoder": 1, "write_buffer": 1}


def test_a_183_mib_matrix_works_whatever_the_binding_limit(device, rng, normal):
    w, x = random_weights(rng, "q6_k", (151936, 1536)), normal(1, 1536)
    kept, ids = device.upload(w), np.int32([0, 106431, 106432, 106495, 106496, 151935])
    some = trueno.QuantizedArray.from_bytes(w.data[ids], "q6_k", (len(ids), 1536))
    products, rows = compute(
        device,
        lambda b: [
            b.mul_mat(b.upload(x), b.import_buffer(kept)),
            b.get_rows(b.import_buffer(kept), b.upload(ids, "i32")),
        ],
    )
    assert np.isfinite(products).all()
    assert_product(device, products[:, ids], x, some)
    assert_close(rows, some.dequantize(), 1e-6)


def test_other_tensors_above_the_binding_limit_are_refused(device):
    limit = executor_of(device).driver.limits.binding_bytes
    g = trueno.ComputeGraph()
    g.output("y", g.relu(g.input("x", (limit // 4096 + 1, 1024))))
    with pytest.raises(MemoryError, match=f"holds at most {limit:,}"):
        device.compile(g)


def test_a_loop_that_the_driver_would_cut_short_is_refused(device):
    x = np.zeros(2**25 - 4, np.float32)
    if executor_of(device).driver.limits.iterations:
        with pytest.raises(trueno.TruenoError, match="stops at 65,535"):
            apply(device, "softmax", x)
        x = x[: 2**24]
    np.testing.assert_allclose(apply(device, "softmax", x)[[0, -1]], 1 / x.size, rtol=1e-5)


def test_a_users_own_device_and_buffers_are_adopted(device):
    theirs = adapters.usable_adapters()[device.info.index].request_device_sync()
    usage = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
    raw = theirs.create_buffer_with_data(data=np.float32([1, -2, 3]), usage=usage)
    with trueno.adopt_device(theirs) as ours:
        batch = trueno.GpuCommandBatch(ours)
        y = batch.relu(batch.import_buffer(ours.adopt(raw, (3, 1))))
        batch.execute_sync()
        theirs.queue.write_buffer(raw, 0, np.float32([7]))
        batch.execute_sync()
        assert ours.stats.bytes_uploaded == 0
        shared = batch.export(y).native()
        for wrong, message in (
            (lambda: ours.adopt(raw, 4), "has 12 bytes but"),
            (lambda: ours.adopt(theirs.create_buffer(size=16, usage="UNIFORM")), "needs STORAGE"),
            (lambda: device.adopt(raw), "another GPUDevice"),
            (lambda: ours.adopt(np.ones(3)), "not ndarray"),
        ):
            with pytest.raises(trueno.TruenoError, match=message):
                wrong()
        raw.destroy()
        with pytest.raises(trueno.TruenoError, match="destroyed"):
            batch.execute_sync()
    assert np.frombuffer(theirs.queue.read_buffer(shared, 0, 12), np.float32).tolist() == [7, 0, 3]
