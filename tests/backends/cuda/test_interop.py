import gc

import numpy as np
import pytest

import trueno
from tests.support import targets
from trueno.runtime.buffer import memory_of

# On hardware, the wait makes the race certain. The simulator runs nothing until it must.
LATE_FILL = """
extern "C" __global__ void fill(float* out, float value) {
    for (const long long end = clock64() + 20000000; clock64() < end;) {}
    for (int i = 0; i < 64; i++) out[i] = value;
}
"""


@pytest.fixture
def fill_late(cupy):
    """Writes on a stream of the user's own, and does not wait."""
    kernel, stream = cupy.RawKernel(LATE_FILL, "fill"), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.runtime.deviceSynchronize()

    def fill(array, value):
        with stream:
            kernel((1,), (1,), (array, np.float32(value)))

    yield fill
    stream.synchronize()


def doubler(device, buffer):
    g = trueno.ComputeGraph()
    g.output("y", g.scale(g.constant(buffer), 2))
    program = device.compile(g)
    return lambda: set(program.run_sync().outputs["y"].tolist())


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OnlyInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


@pytest.mark.parametrize("wrap", [lambda x: x, OnlyDlpack, OnlyInterface])
def test_adopting_copies_nothing_and_keeps_the_array_alive(cuda, cupy, normal, wrap):
    x = normal(3, 7)
    array, before = cupy.array(x), cuda.stats.bytes_uploaded
    buffer, address = cuda.adopt(wrap(array)), array.data.ptr
    del array
    gc.collect()
    others = [cupy.zeros((3, 7), np.float32) for _ in range(4)]
    assert address not in [other.data.ptr for other in others]
    assert (buffer.shape, buffer.dtype, buffer.native().data.ptr) == ((3, 7), "f32", address)
    assert np.array_equal(buffer.read_sync(), x)
    assert cuda.stats.bytes_uploaded == before


def test_kernels_read_nothing_past_an_adopted_array(cuda, cupy, normal):
    w, batch = normal(3, 7), trueno.GpuCommandBatch(cuda)
    with cupy.cuda.using_allocator(None):
        x = batch.import_buffer(cuda.adopt(cupy.array(w)))
    square, rows = batch.mul_mat(x, x), batch.get_rows(x, batch.upload([2], "i32"))
    batch.execute_sync()
    np.testing.assert_allclose(batch.read_sync(square), w @ w.T, atol=1e-5)
    assert np.array_equal(batch.read_sync(rows), w[2:])


@pytest.mark.parametrize("take", ["native", "from_dlpack", "asarray"])
def test_a_buffer_reaches_cupy_without_a_copy_once_its_upload_has_ended(cupy, normal, take):
    x = normal(5, 3)
    with targets.open_target("cuda") as device:
        buffer = device.upload(x)
        array = buffer.native() if take == "native" else getattr(cupy, take)(buffer)
        assert array.data.ptr == memory_of(buffer).handle.address
        assert np.array_equal(array.get(), x)
        del buffer
        device.upload(np.zeros((5, 3))).read_sync()
        assert np.array_equal(array.get(), x)
    assert np.array_equal(array.get(), x)


@pytest.mark.parametrize("origin", ["adopted", "shared after the capture"])
def test_each_run_sees_what_the_user_wrote_on_any_stream(cuda, cupy, fill_late, origin):
    if origin == "adopted":
        array = cupy.empty(64, np.float32)
        run = doubler(cuda, buffer := cuda.adopt(array))
    else:
        run = doubler(cuda, buffer := cuda.upload(np.zeros(64)))
        array = buffer.native()
    for value in (1, 2):
        fill_late(array, value)
        assert run() == {2 * value}
    fill_late(array, 3)
    assert set(buffer.read_sync()) == {3}


@pytest.mark.simulator
def test_without_that_ordering_the_run_would_be_stale(cuda, cupy, fill_late, monkeypatch):
    array = cupy.array(np.zeros(64, np.float32))
    run = doubler(cuda, cuda.adopt(array))
    assert run() == {0}
    monkeypatch.setattr("trueno.backends.cuda.driver.wait_for_every_stream", lambda: None)
    fill_late(array, 1)
    assert run() == {0}


@pytest.mark.simulator
def test_a_run_on_private_memory_waits_for_no_other_stream(simulator, cuda, cupy):
    adopted, run = cuda.adopt(cupy.empty(4, np.float32)), doubler(cuda, cuda.upload([1]))
    with simulator.count() as counted:
        assert run() == {2}
    assert adopted.size and not counted.calls["cudaDeviceSynchronize"]


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda cp: cp.empty((4, 8), "f4").T, {}, r"not contiguous: its strides are \(4, 32\)"),
        (lambda cp: cp.empty(8, "f4")[1:], {}, "not aligned to 16 bytes"),
        (lambda cp: cp.empty(8, "i2"), {}, "it holds int16, which is no element type"),
        (lambda cp: cp.empty(8, "i4"), {"dtype": "f32"}, "it holds int32, but dtype is 'f32'"),
        (lambda cp: cp.empty(8, "f4"), {"shape": (3, 3)}, r"not the size of \(3, 3\)"),
        (lambda cp: np.empty(8, "f4"), {}, "not an array in a GPU's memory"),
        (lambda cp: [1, 2], {}, "cannot adopt the list"),
    ],
)
def test_what_cannot_be_adopted_is_refused_by_name(cuda, cupy, make, options, message):
    with pytest.raises(trueno.TruenoError, match=message):
        cuda.adopt(make(cupy), **options)


@pytest.mark.hardware
def test_pytorch_in_both_directions(cuda):
    if (
        not targets.has_nvidia_gpu()
        or not (torch := pytest.importorskip("torch")).cuda.is_available()
    ):
        pytest.skip("needs PyTorch on a real GPU")
    tensor = torch.zeros(64, device="cuda", requires_grad=True)
    run = doubler(cuda, buffer := cuda.adopt(tensor))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
        torch.cuda._sleep(20_000_000)
        tensor.fill_(3)
    assert run() == {6}
    assert torch.from_dlpack(buffer).data_ptr() == tensor.data_ptr()
