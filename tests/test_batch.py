import asyncio
import gc

import numpy as np
import pytest

import trueno
from tests.support import oracles
from tests.support.guards import assert_close, compute


def first_batch(device):
    batch = trueno.GpuCommandBatch(device)
    x = batch.upload([1, 2, -3, 4])
    rectified = batch.relu(x)
    y = batch.add(batch.scale(rectified, 2), batch.upload([0.5] * 4))
    return batch, x, rectified, y


async def test_results_and_intermediates_can_be_read(device):
    batch, x, rectified, y = first_batch(device)
    assert (batch.num_operations, batch.num_buffers) == (3, 5)
    await batch.execute()
    assert (await batch.read(y)).tolist() == [2.5, 4.5, 0.5, 8.5]
    assert (await batch.read(rectified)).tolist() == [1, 2, 0, 4]
    assert (await batch.read(x)).tolist() == [1, 2, -3, 4]


async def test_blocking_twins_work_inside_an_event_loop(device):
    batch, _, _, y = first_batch(device)
    batch.execute_sync()
    batch.execute_with_cache_sync(trueno.PipelineCache())
    assert (
        batch.read_sync(y).tolist() == batch.export(y).read_sync().tolist() == [2.5, 4.5, 0.5, 8.5]
    )


async def test_a_replay_takes_new_data_and_compiles_and_allocates_nothing(device):
    batch, x, _, y = first_batch(device)
    await batch.execute()
    kept = batch.export(y)
    gc.collect()
    before = device.stats
    batch.write(x, [5, 6, 7, 8])
    await batch.execute()
    after = device.stats
    assert (await batch.read(y)).tolist() == [10.5, 12.5, 14.5, 16.5]
    assert (after.compilations, after.bytes_in_use) == (before.compilations, before.bytes_in_use)
    assert after.bytes_uploaded - before.bytes_uploaded == 16
    assert after.launches - before.launches == 3
    assert after.submits - before.submits == device.config.graph_replay
    del batch
    assert (await kept.read()).tolist() == [2.5, 4.5, 0.5, 8.5]


def test_write_takes_a_buffer(device):
    batch, x, _, y = first_batch(device)
    batch.write(x, device.upload([1, 1, 1, -1]))
    batch.execute_sync()
    assert batch.read_sync(y).tolist() == [2.5, 2.5, 2.5, 0.5]


def test_ops_may_be_added_after_execute(device):
    batch, _, _, y = first_batch(device)
    batch.execute_sync()
    total = batch.sum(y)
    with pytest.raises(RuntimeError, match="not executed yet"):
        batch.read_sync(total)
    batch.execute_sync()
    assert batch.read_sync(total) == 16


def test_only_named_outputs_stay_readable(gpu):
    batch, _, rectified, y = first_batch(gpu)
    before = gpu.stats.launches
    batch.execute_sync(outputs=[y])
    assert gpu.stats.launches - before == 1
    assert batch.read_sync(y).tolist() == [2.5, 4.5, 0.5, 8.5]
    with pytest.raises(trueno.TruenoError, match=r"not kept.*outputs="):
        batch.read_sync(rectified)


def test_temporaries_share_memory(device, normal):
    x, batch = normal(64, 256), trueno.GpuCommandBatch(device)
    value = batch.upload(x)
    for _ in range(20):
        value = batch.log_softmax(value)
    gc.collect()
    before = device.stats.bytes_in_use
    batch.execute_sync([value])
    assert device.stats.bytes_in_use - before == 4 * x.nbytes
    assert_close(batch.read_sync(value), oracles.log_softmax(x))


def test_an_empty_batch_executes(device):
    before = device.stats.launches
    trueno.GpuCommandBatch(device).execute_sync()
    assert device.stats.launches == before


def test_upload_copies_at_once(device, normal):
    x, raw = normal(1, 32), trueno.quantize(normal(2, 32), "q8_0").data
    w = trueno.QuantizedArray.from_bytes(raw, "q8_0", (2, 32))
    expected, batch = (x.copy(), w.dequantize()), trueno.GpuCommandBatch(device)
    ids = batch.upload(x), batch.upload(w)
    x[:], raw[:] = 0, 0
    batch.execute_sync()
    for uploaded, original in zip(ids, expected, strict=True):
        assert_close(batch.read_sync(uploaded), original, 1e-7)


LAYOUTS = {
    "transposed": lambda x: x.T,
    "strided": lambda x: x[::2],
    "reversed": lambda x: x[::-1, ::-1],
    "float64": lambda x: x.astype(np.float64),
    "float16": lambda x: x.astype(np.float16),
    "big-endian": lambda x: x.astype(">f4"),
    "integers": lambda x: (10 * x).astype(np.int64),
    "booleans": lambda x: x > 0,
    "list": lambda x: x.tolist(),
    "scalar": lambda x: float(x[0, 0]),
    "read-only": lambda x: np.broadcast_to(x[0], (2, 3)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_array_uploads_as_its_contiguous_float32(device, normal, layout):
    data = LAYOUTS[layout](normal(5, 3))
    expected = np.array(data, np.float32)
    for result in (
        device.upload(data).read_sync(),
        compute(device, lambda b: b.copy(b.upload(data))),
    ):
        assert result.dtype == np.float32
        assert_close(result, expected, 0)


@pytest.mark.parametrize(("dtype", "error"), [("f16", 2**-11), ("bf16", 2**-8)])
def test_weights_upload_at_half_precision(device, normal, dtype, error):
    w = normal(3, 5)
    result = device.upload(w, dtype).read_sync()
    assert not np.array_equal(result, w)
    np.testing.assert_allclose(result, w, rtol=error)


def test_packed_weights_stay_packed(gpu, normal):
    w = trueno.quantize(normal(64, 256), "q4_k")
    assert gpu.upload(w).nbytes == w.nbytes


def swiglu_ffn(device, x, weights):
    batch = trueno.GpuCommandBatch(device)
    gate, up, down = map(batch.import_buffer, weights)
    x = batch.upload(x)
    hidden = batch.mul(batch.silu(batch.matmul(x, gate)), batch.matmul(x, up))
    return batch, batch.matmul(hidden, down)


async def test_36_ffn_batches_compile_three_pipelines_and_upload_no_weights(device, normal):
    gate, up, down = normal(32, 88) / 6, normal(32, 88) / 6, normal(88, 32) / 9
    weights, cache = [device.upload(w) for w in (gate, up, down)], trueno.PipelineCache()
    before = device.stats
    for x in normal(36, 4, 32):
        batch, y = swiglu_ffn(device, x, weights)
        await batch.execute_with_cache(cache)
        assert_close(await batch.read(y), oracles.silu(oracles.wide(x) @ gate) * (x @ up) @ down)
    assert len(cache) == device.stats.compilations - before.compilations == 3
    tile_table = 16 * device.info.name.startswith("native")
    assert device.stats.bytes_uploaded - before.bytes_uploaded == 36 * (x.nbytes + tile_table)


async def test_tasks_and_threads_share_a_device(device, normal):
    def double(x):
        batch = trueno.GpuCommandBatch(device)
        y = batch.scale(batch.upload(x), 2)
        batch.execute_sync()
        return batch.read_sync(y)

    rows = normal(12, 64)
    results = await asyncio.gather(*(asyncio.to_thread(double, row) for row in rows))
    assert np.array_equal(results, 2 * rows)


async def test_a_cancelled_read_or_execute_leaves_everything_usable(device):
    batch, x, _, y = first_batch(device)
    for step in range(10):
        batch.write(x, [step] * 4)
        for start in (batch.execute, lambda: batch.read(y)):
            task = asyncio.create_task(start())
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        assert (await batch.read(y)).tolist() == [2 * step + 0.5] * 4


def test_reading_too_early_names_execute(device):
    batch, x, _, y = first_batch(device)
    for early in (lambda: batch.read_sync(y), lambda: batch.read_sync(x), lambda: batch.export(y)):
        with pytest.raises(trueno.TruenoError, match=r"not executed yet.*execute\(\)"):
            early()


def test_an_id_from_elsewhere_is_invalid(device):
    (batch, *_), (_, foreign, *_) = first_batch(device), first_batch(device)
    for wrong in (foreign, 0, np.ones(4), device.upload([1])):
        for use in (batch.relu, batch.read_sync, batch.export, lambda x: batch.execute_sync([x])):
            with pytest.raises(trueno.TruenoError, match="invalid buffer ID"):
                use(wrong)


def test_a_buffer_stays_on_its_own_device(gpu):
    foreign = trueno.open_device("cpu").upload([1])
    with pytest.raises(ValueError, match="another device"):
        trueno.GpuCommandBatch(gpu).import_buffer(foreign)
