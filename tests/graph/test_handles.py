"""A handle acts as an array, and never as the number that it once was."""

import copy
import gc

import numpy as np
import pytest

import trueno
from tests.support import oracles, targets
from tests.support.guards import assert_close, compute


@pytest.fixture
def batch():
    return trueno.GpuCommandBatch(targets.shared_device("cpu"))


async def test_operators_methods_and_numpys_functions_queue_ops(device, normal):
    a, b, batch = normal(3, 65), normal(8, 65), trueno.GpuCommandBatch(device)
    x, w = batch.upload(a), batch.upload(b)
    y = (x @ w.T + 1).relu()[:, ::2]
    z = np.where(y > 0, np.log(y), 0).sum(axis=-1, keepdims=True)
    assert (z.shape, z.dtype, z.ndim, (y > 0).dtype) == ((3, 1), "f32", 2, "bool")
    before = device.stats.launches
    await batch.execute(outputs=[z])
    expected = np.maximum(oracles.wide(a) @ b.T + 1, 0)[:, ::2]
    assert_close(await batch.read(z), np.log(np.where(expected, expected, 1)).sum(1)[:, None], 1e-4)
    assert targets.is_numpy(device) or device.stats.launches - before == 2


def test_arrays_scalars_and_other_dtypes_join_in(device, normal):
    a, n = normal(4, 3), np.arange(3)

    def build(b):
        x, i = b.upload(a), b.upload(n, "i32")
        return [
            a - x * i,
            -(abs(x) ** 2),
            np.float32(2) ** x,
            (x > 0).astype("i32") + i,
            i / 2,
            x < a[0],
        ]

    expected = [a - a * n, -(a**2), 2**a, (a > 0) + n, n / 2, a < a[0]]
    results = compute(device, build, fused=True)
    assert [x.dtype.kind for x in results] == list("fffifb")
    for found, wanted in zip(results, expected, strict=True):
        assert_close(found, wanted)


def test_packed_weights_multiply_as_their_transpose(exact_device, normal):
    a, w = normal(2, 256), trueno.quantize(normal(8, 256), "q4_k")
    found = compute(exact_device, lambda b: b.upload(a) @ b.upload(w).T)
    assert_close(found, a @ oracles.weights(w).T, 1e-4)


def test_booleans_go_up_and_come_back(device):
    mask = np.array([[True, False, True]])
    assert np.array_equal(device.upload(mask, "bool").read_sync(), mask)
    g = trueno.ComputeGraph()
    g.output("y", ~g.input("x", (1, 3), "bool"))
    result = device.compile(g).run_sync({"x": mask}).outputs["y"]
    np.testing.assert_array_equal(result, ~mask, strict=True)


@pytest.mark.parametrize(
    "use", [float, bool, np.asarray, np.array, lambda x: 1 in x, lambda x: np.ones(9)[x]]
)
def test_a_handle_has_no_value(batch, use):
    with pytest.raises(trueno.TruenoError, match=r"read\(\)"):
        use(batch.upload([1, 2]).sum())


def test_a_handle_hashes_compares_and_indexes_as_released():
    g = trueno.ComputeGraph()
    x = g.input("x", 2)
    y = g.relu(x)
    assert (int(x), int(y), g.nodes[y].inputs) == (0, 1, (x,))
    assert (x == x, x == y, x != y, y == 1, {y: "found"}[1]) == (True, False, True, True, "found")
    assert x != trueno.ComputeGraph().input("x", 2)
    assert copy.deepcopy({"y": y})["y"] == y
    assert f"{y:d}" == "1"


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: x == 0.5, "np.equal"),
        (lambda x: np.where(x == 0, x, 1), "np.equal"),
        (lambda x: x[2], "index 2 is out of range"),
        (lambda x: x[0, 0, 0], "too many indices"),
        (lambda x: x[0.5], "an index is a whole number"),
        (lambda x: x[x > 0], "np.where"),
        (lambda x: x.__setitem__(0, 1), "never changes"),
        (lambda x: np.add(x, 1, out=x), "never changes"),
        (lambda x: x + np.ones(4), "do not broadcast"),
        (lambda x: x & x, "bitwise_and"),
        (lambda x: x.astype(complex), "cannot compute in"),
        (lambda x: x.astype("i32") + 2**40, "out of range for i32"),
        (lambda x: np.fft.fft(x), "np.fft.fft has no op"),
        (lambda x: x + trueno.ComputeGraph().input("x", 1), "another batch or graph"),
    ],
)
def test_what_has_no_meaning_is_refused_by_name(batch, use, message):
    with pytest.raises(trueno.TruenoError, match=message):
        use(batch.upload(np.ones((2, 3))))


def test_a_handle_keeps_no_memory_alive(batch):
    device = batch.device
    gc.collect()
    before, mine = device.stats.bytes_in_use, trueno.GpuCommandBatch(device)
    y = mine.import_buffer(device.upload(np.ones(1000))) + 1
    del mine
    assert device.stats.bytes_in_use == before
    with pytest.raises(trueno.TruenoError, match="no longer exists"):
        y + 1
