"""The rules of the CUDA API, as CuPy's users meet them."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests import cuda_sim

from .support import faults, kernel

ONE = np.float32(1)


def add_one(y):
    kernel("basic.add")((1,), (4,), (y, ONE))


@pytest.fixture
def stream(cupy):
    return cupy.cuda.Stream(non_blocking=True)


@pytest.fixture
def y(cupy):
    zeros = cupy.zeros(4, np.float32)
    kernel("basic.add")
    cupy.cuda.Device().synchronize()
    return zeros


def test_ordinary_cupy_code_runs(cupy):
    host = np.linspace(-3, 3, 1000, dtype=np.float32)
    x = cupy.asarray(host)
    np.testing.assert_array_equal((x * 2).get(), host * 2)
    np.testing.assert_allclose(cupy.exp(x[::2]).sum().get(), np.exp(host[::2]).sum(), rtol=1e-5)
    assert cupy.from_dlpack(x).data.ptr == x.__cuda_array_interface__["data"][0]


def test_the_card_describes_itself(cupy):
    with cuda_sim.configured(compute_capability=75, multiprocessors=40, total_memory=1 << 40):
        properties = cupy.cuda.runtime.getDeviceProperties(0)
        assert b"simulated" in properties["name"]
        assert (properties["major"], properties["minor"]) == (7, 5)
        assert properties["sharedMemPerBlockOptin"] == 64 << 10
        assert properties["multiProcessorCount"] == 40
        assert properties["totalGlobalMem"] == cupy.cuda.runtime.memGetInfo()[1] == 1 << 40


@pytest.mark.parametrize(
    ("setting", "error"), [("no_driver", "InsufficientDriver"), ("no_device", "NoDevice")]
)
def test_the_driver_or_the_card_can_be_absent(cupy, setting, error):
    with cuda_sim.configured(**{setting: True}), pytest.raises(RuntimeError, match=error):
        cupy.cuda.runtime.getDeviceCount()
    assert cupy.cuda.runtime.getDeviceCount() == 1


def test_running_out_of_memory_leaves_the_device_usable(cupy):
    free, total = cupy.cuda.runtime.memGetInfo()
    with cuda_sim.configured(total_memory=total - free + 4096):
        with pytest.raises(RuntimeError, match="cudaErrorMemoryAllocation"):
            cupy.cuda.runtime.malloc(1 << 30)
        assert np.isnan(cupy.empty(1024, np.float32).get()).all()


def test_an_unknown_call_fails(cupy):
    with pytest.raises(RuntimeError, match="does not implement cudaMallocManaged"):
        cupy.cuda.runtime.mallocManaged(16)


@pytest.mark.parametrize(
    ("grid", "block", "shared", "problem"),
    [
        ((2**31,), (1,), 0, "grid"),
        ((1, 65536), (1,), 0, "grid"),
        ((1,), (1, 1, 65), 0, "block"),
        ((1,), (65,), 0, "exceeds 64 threads"),
        ((1,), (1,), 49153, "max_dynamic_shared_size_bytes"),
    ],
)
def test_launch_limits(y, grid, block, shared, problem):
    with pytest.raises(RuntimeError, match=f"cannot launch kernel bounded: .*{problem}"):
        kernel("basic.bounded")(grid, block, (y,), shared_mem=shared)


@pytest.mark.parametrize(
    ("architecture", "kib"), [(61, 48), (75, 64), (80, 163), (86, 99), (90, 227), (120, 99)]
)
def test_each_architecture_has_its_limit_on_shared_memory(cupy, architecture, kib):
    source = 'extern "C" __global__ void idle() {}'
    with cuda_sim.configured(compute_capability=architecture):
        idle = cupy.RawKernel(source, "idle")
        idle.max_dynamic_shared_size_bytes = kib << 10
        idle((1,), (1,), (), shared_mem=kib << 10)
        with pytest.raises(RuntimeError, match="dynamic shared memory"):
            idle.max_dynamic_shared_size_bytes = (kib << 10) + 1


def test_a_kernel_can_opt_in_to_more_shared_memory(y):
    add = kernel("basic.add")
    add.max_dynamic_shared_size_bytes = 64 << 10
    add((1,), (4,), (y, ONE), shared_mem=64 << 10)
    assert y.get()[0] == 1
    with pytest.raises(RuntimeError, match="dynamic shared memory"):
        add.max_dynamic_shared_size_bytes = 228 << 10


@pytest.mark.parametrize(
    ("rest", "problem"), [((1.0,), "argument 1 .* 8 bytes, not 4"), ((), "2 arguments, not 1")]
)
def test_arguments_must_fit_the_parameters(y, rest, problem):
    with pytest.raises(RuntimeError, match=problem):
        kernel("basic.add")((1,), (4,), (y, *rest))


def test_threads_and_blocks_run_once_each_and_out_of_order(cupy):
    tickets = cupy.empty((7, 40), np.int32)
    kernel("basic.take_tickets")((7,), (40,), (cupy.zeros(1, np.int32), tickets))
    tickets = tickets.get()
    assert sorted(tickets.ravel()) == list(range(280))
    assert len(set(np.sign(np.diff(tickets[0])))) == len(set(np.sign(np.diff(tickets[:, 0])))) == 2


def test_a_stream_that_does_not_wait_reads_stale_data(cupy, stream, y):
    with stream:
        add_one(y)
        done = stream.record()
    assert y.get()[0] == 0
    cupy.cuda.Stream.null.wait_event(done)
    assert y.get()[0] == 1


def test_the_default_stream_waits_for_blocking_streams(cupy, y):
    with cupy.cuda.Stream() as blocking:
        add_one(y)
    assert y.get()[0] == 1
    assert blocking.done


def test_a_pinned_copy_lands_only_once_waited_for(cupy, stream, y):
    pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(16), np.float32, 4)
    pinned[:] = 7
    start = stream.record()
    y.data.copy_to_host_async(pinned.ctypes.data, 16, stream)
    end = stream.record()
    assert not end.done and pinned[0] == 7
    assert end.done and pinned[0] == 0
    assert cupy.cuda.get_elapsed_time(start, end) > 0


def test_copies_and_frees_are_checked(cupy):
    runtime = cupy.cuda.runtime
    address, host = runtime.malloc(16), np.zeros(32, np.uint8)
    with pytest.raises(RuntimeError, match="17 bytes at offset 0 of an allocation of 16"):
        runtime.memcpy(address, host.ctypes.data, 17, runtime.memcpyHostToDevice)
    with pytest.raises(RuntimeError, match="from host to device"):
        runtime.memcpy(address, host.ctypes.data, 16, runtime.memcpyDeviceToHost)
    runtime.free(address)
    with pytest.raises(RuntimeError, match="cannot free offset 0 of a freed allocation"):
        runtime.free(address)


def test_a_graph_runs_when_launched_from_any_thread(cupy, stream, y):
    copy = cupy.empty_like(y)
    with stream:
        stream.begin_capture()
        add_one(y)
        copy.data.copy_from_device_async(y.data, 16, stream)
        copy.data.memset_async(0, 4, stream)
        graph = stream.end_capture()
    graph.upload(stream)
    assert y.get(stream)[0] == 0
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: (graph.launch(stream), stream.synchronize()), range(20)))
    assert copy.get(stream).tolist() == [0, 20, 20, 20]


@pytest.mark.parametrize("node", ["kernel add", "queued fill"])
def test_a_graph_faults_on_memory_freed_since_capture(cupy, stream, y, node):
    address = cupy.cuda.runtime.malloc(16)
    with stream:
        stream.begin_capture()
        if node == "kernel add":
            add_one(np.uint64(address))
        else:
            cupy.cuda.runtime.memsetAsync(address, 0, 16, stream.ptr)
        graph = stream.end_capture()
    cupy.cuda.runtime.free(address)
    with faults(node, "a freed allocation of 16 bytes"):
        graph.launch(stream)


@pytest.mark.parametrize("call", ["malloc", "streamSynchronize", "deviceSynchronize"])
def test_an_unsafe_call_invalidates_the_capture(cupy, stream, call):
    runtime = cupy.cuda.runtime
    arguments = {"malloc": [16], "streamSynchronize": [stream.ptr]}.get(call, [])
    stream.begin_capture(runtime.streamCaptureModeThreadLocal)
    with pytest.raises(RuntimeError, match="StreamCaptureUnsupported"):
        getattr(runtime, call)(*arguments)
    with pytest.raises(RuntimeError, match="StreamCaptureInvalidated"):
        stream.end_capture()
    assert not stream.is_capturing()


def test_only_a_global_capture_binds_other_threads(cupy, stream):
    runtime = cupy.cuda.runtime
    with ThreadPoolExecutor(1) as pool:
        stream.begin_capture(runtime.streamCaptureModeThreadLocal)
        address = pool.submit(runtime.malloc, 16).result()
        assert "WrongThread" in str(pool.submit(stream.end_capture).exception())
        stream.end_capture()
        runtime.free(address)
        stream.begin_capture(runtime.streamCaptureModeGlobal)
        assert "CaptureUnsupported" in str(pool.submit(runtime.malloc, 16).exception())


def test_a_forked_capture_must_be_joined(cupy, stream, y):
    side = cupy.cuda.Stream(non_blocking=True)

    def capture(join):
        stream.begin_capture()
        side.wait_event(stream.record())
        with side:
            add_one(y)
        if join:
            stream.wait_event(side.record())
        return stream.end_capture()

    capture(join=True).launch(stream)
    assert y.get(stream)[0] == 1
    with pytest.raises(RuntimeError, match="Unjoined"):
        capture(join=False)


SCRIPT = """
import sys, cupy
y = cupy.zeros(1, "int32")
cupy.alive_at_exit = y, cupy.cuda.Stream(), cupy.cuda.Event()
code = 'extern "C" __global__ void k(int *y) { y[threadIdx.x] = __CUDA_ARCH__; }'
cupy.RawKernel(code, "k")((1,), (int(sys.argv[1]),), (y,))
if sys.argv[1] == "1":
    print(__name__, y.get()[0])
"""


def test_the_command_line_runs_scripts_and_modules(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)

    def run(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "tests.cuda_sim", *arguments],
            cwd=Path(cuda_sim.__file__).parents[2],
            env=os.environ | {"CUDA_SIM_COMPUTE_CAPABILITY": "61", "PYTHONPATH": str(tmp_path)},
            capture_output=True,
            text=True,
        )

    clean = run("-m", "script", "1")
    assert (clean.returncode, clean.stdout, clean.stderr) == (0, "__main__ 610\n", "")
    never_waited_for = run(tmp_path / "script.py", "1024")
    assert never_waited_for.returncode == 1
    assert "out-of-bounds access in kernel k" in never_waited_for.stderr
