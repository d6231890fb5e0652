import gc
import re
import subprocess
import sys

import numpy as np
import pytest

import trueno
from tests.support import targets
from tests.support.guards import compute
from trueno.core.errors import DeviceError


def assert_refused(message):
    """`cuda` says why it has no device, and `auto` moves on."""
    with pytest.raises(DeviceError, match=message):
        trueno.open_device("cuda")
    assert re.search(message, trueno.list_devices().unavailable["cuda"])
    with pytest.warns(RuntimeWarning, match=message), trueno.open_device("auto") as device:
        assert device.info.backend != "cuda"


def test_the_backend_imports_without_cupy_and_says_what_to_install():
    code = "import sys; sys.modules['cupy'] = None; import trueno; trueno.open_device('cuda')"
    report = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert re.search(r"DeviceError: .*CuPy is not installed; pip install 'trueno\[cuda\]'", report)


@pytest.mark.simulator
def test_the_real_cupy_with_no_driver_says_what_to_install():
    code = "import trueno; trueno.open_device('cuda')"
    report = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert re.search("DeviceError: .*cuda: no NVIDIA driver was found; .* 525 or later$", report)


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"no_driver": True}, "no NVIDIA driver was found; install NVIDIA's driver 525"),
        ({"no_device": True}, "offers no GPU .*cudaErrorNoDevice.*CUDA_VISIBLE_DEVICES"),
        ({"compute_capability": 60}, "is sm_60, and the kernels need sm_61 or later"),
    ],
)
def test_a_machine_without_a_usable_gpu(simulator, settings, message):
    with simulator.configured(**settings):
        assert_refused(message)


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("architecture", "name", "value", "message"),
    [
        (90, "__version__", "14.1.0", "CuPy 14.1.0 is older than 14.2; pip install"),
        (90, "cuda.runtime.driverGetVersion", lambda: 11080, "supports CUDA 11.8, .* driver 525"),
        (90, "cuda.driver.get_build_version", lambda: 13000, "driver 580 .* cuda13 with cuda"),
        (70, "cuda.nvrtc.getVersion", lambda: (13, 0), "is sm_70, and NVRTC 13 starts at sm_75"),
        (120, "cuda.nvrtc.getVersion", lambda: (12, 4), "is sm_120, which needs NVRTC 12.8"),
        (90, "cuda.nvrtc.getVersion", lambda: (13, 1), "cannot load what NVRTC 13.1 makes; update"),
    ],
)
def test_versions_that_do_not_fit(simulator, monkeypatch, architecture, name, value, message):
    with simulator.configured(compute_capability=architecture):
        monkeypatch.setattr(f"cupy.{name}", value)
        assert_refused(message)


@pytest.mark.simulator
def test_a_driver_a_little_older_than_nvrtc_takes_machine_code_but_not_ptx(cupy, monkeypatch):
    monkeypatch.setattr("cupy.cuda.runtime.driverGetVersion", lambda: 12000)
    monkeypatch.setenv("CUPY_COMPILE_WITH_PTX", "0")
    assert trueno.list_devices()[0].driver.startswith("sm_90, CUDA 12.0, NVRTC 12.")
    monkeypatch.setenv("CUPY_COMPILE_WITH_PTX", "1")
    assert_refused("supports CUDA 12.0, and cannot load .* unset CUPY_COMPILE_WITH_PTX")


@pytest.mark.simulator
def test_a_missing_nvrtc(cupy, monkeypatch):
    from cuda.pathfinder import DynamicLibNotFoundError

    def fail():
        raise DynamicLibNotFoundError('Failure finding "libnvrtc.so"')

    monkeypatch.setattr(cupy.cuda.nvrtc, "getVersion", fail)
    assert_refused(r"NVRTC, CUDA's compiler, does not load .*libnvrtc.* 'trueno\[cuda\]'")


@pytest.mark.simulator
def test_running_out_of_memory_leaves_the_device_usable(simulator, cupy):
    with targets.open_target("cuda") as device:
        free, total = cupy.cuda.runtime.memGetInfo()
        with simulator.configured(total_memory=total - free + (8 << 20)):
            with pytest.raises(MemoryError, match=r"12,582,912 more bytes .* are free") as caught:
                device.upload(np.zeros(3 << 20))
            assert isinstance(caught.value, trueno.TruenoError)
            # What was dropped, and kept for reuse, makes way.
            for size in (3 << 19, 7 << 18):
                assert device.upload(np.ones(size)).read_sync().all()
            assert compute(device, lambda b: b.relu(b.upload([-1, 2]))).tolist() == [0, 2]


@pytest.mark.simulator
def test_a_closed_device_gives_all_its_memory_back(cupy):
    gc.collect()
    before = cupy.cuda.runtime.memGetInfo()[0]
    with targets.open_target("cuda") as device:
        kept = device.upload(np.ones(1000))
        device.upload(np.ones(2000))
        assert kept.read_sync().all()
        assert cupy.cuda.runtime.memGetInfo()[0] < before
    assert cupy.cuda.runtime.memGetInfo()[0] >= before


def run(device, source, threads=32, **scalars):
    op = trueno.CustomOp("mine", inputs=("x",), shape=lambda x: x, cuda=source, threads=threads)
    return compute(device, lambda b: b.apply(op, b.upload([1, 2]), **scalars))


def test_arguments_go_by_name_and_at_the_size_that_is_declared(cuda):
    source = """
    // __global__ void unused(int a);
    extern "C" { __global__ void __launch_bounds__(2 * (8 + 8)) any_name(
        double wide, float *__restrict__ out, /* float narrow, */ const bool negate,
        long long huge, float const* x, unsigned int size
    ) {
        if (threadIdx.x < size) out[threadIdx.x] = (negate ? -1 : 1) * x[threadIdx.x] * wide + (huge >> 40);
    } }
    """  # noqa: E501
    assert run(cuda, source, huge=3 << 40, negate=1, wide=0.5).tolist() == [2.5, 2]


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ("void f(float* x, float* out)", r"only out may be written; declare x as const float\*"),
        ("void f(float* const x, float* out)", "only out may be written"),
        ("void f(const double* x, float* out)", r"x is f32, but its source declares double\*"),
        ("void f(const float* x, int* out)", r"out is f32, but its source declares int\*"),
        ("void f(const float* y, float* out)", "wants the buffer 'y'"),
        ("void f(float* out, int count)", "wants the scalar 'count'"),
        ("void f(float* out, int gain)", "gain is 0.5, which does not fit int"),
        ("void f(float* out, float2 gain)", "the parameter `float2 gain` must"),
        ("void f(float*)", r"the parameter `float\*` must have a name"),
        ("void f(float* out) {} __global__ void g(float* out)", "exactly one .* has f, g"),
        ("void __launch_bounds__(16) f(float* out)", "threads is 32, but .* allow 16"),
    ],
)
def test_a_signature_that_does_not_fit_is_refused(cuda, declaration, message):
    with pytest.raises(trueno.TruenoError, match=f"mine: .*{message}"):
        run(cuda, f'extern "C" __global__ {declaration} {{}}', gain=0.5)


def test_a_compile_error_quotes_the_error_and_not_a_warning_before_it(cuda):
    source = 'extern "C" __global__ void f(float* out) {\n 1 == 2;\n  out[0] = oops;\n}'
    with pytest.raises(
        trueno.core.errors.CompileError, match=r"at line 3: out\[0\] = oops;\n"
    ) as caught:
        run(cuda, source)
    assert ".cu" not in str(caught.value)


@pytest.mark.simulator
def test_a_kernel_that_faults_is_a_device_error(simulator):
    source = 'extern "C" __global__ void f(float* out) { out[threadIdx.x] = 0; }'
    with (
        targets.open_target("cuda") as device,
        pytest.raises(DeviceError, match=r"while running: cudaErrorIllegalAddress.*not work again"),
    ):
        run(device, source)
    assert "out-of-bounds" in simulator.reset()
