import asyncio
import gc
import os
import subprocess
import sys

import numpy as np
import psutil
import pytest

import trueno
from tests.support import targets
from tests.support.guards import apply, compute

without_gpus = pytest.mark.skipif(targets.HARDWARE_ONLY, reason="needs the software adapters")
NO_ADAPTERS = {
    "CUDA_VISIBLE_DEVICES": "",
    "VK_DRIVER_FILES": "/none",
    "VK_ICD_FILENAMES": "/none",
    "__EGL_VENDOR_LIBRARY_FILENAMES": "/none",
}


def python(code, **environment):
    environment = {**os.environ, **environment}
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr
    return done


def test_import_loads_no_gpu_package():
    code = (
        "import sys, trueno; print([m for m in ('wgpu', 'cupy', 'tokenizers') if m in sys.modules])"
    )
    assert python(code).stdout.strip() == "[]"


@without_gpus
def test_auto_ends_on_the_cpu_with_a_warning_and_a_named_backend_never_falls_back():
    done = python(
        "import trueno\n"
        "print(trueno.open_device().info.backend, sorted(trueno.list_devices().unavailable))\n"
        "try: trueno.open_device('wgpu')\n"
        "except trueno.TruenoError as error: print(error)",
        **NO_ADAPTERS,
    )
    assert "cpu ['cuda', 'wgpu']" in done.stdout
    assert "mesa-vulkan-drivers" in done.stdout
    assert "no GPU is in use: running on native" in done.stderr


@without_gpus
def test_an_adapter_is_chosen_by_index_or_by_part_of_its_name():
    listed = [info for info in trueno.list_devices() if info.backend == "wgpu"]
    assert "OpenGL" in trueno.open_device("wgpu", adapter="oPeNgL").info.name
    assert trueno.open_device("wgpu", adapter=1).info == listed[1]
    with pytest.raises(trueno.TruenoError, match=r"adapter='Voodoo'.*found 0: "):
        trueno.open_device("wgpu", adapter="Voodoo")


@without_gpus
@pytest.mark.parametrize(
    "settings", [{"backend": "wgpu", "adapter": "llvmpipe"}, {"backend": "cpu"}]
)
def test_require_gpu_says_what_it_found_and_what_to_install(settings):
    with pytest.raises(RuntimeError, match=r"require_gpu=True: found .*(llvmpipe|NumPy)"):
        trueno.open_device(require_gpu=True, **settings)


def test_the_default_device_follows_the_environment(monkeypatch):
    monkeypatch.setenv("TRUENO_BACKEND", " CPU ")
    first = trueno.GpuCommandBatch().device
    assert first.info.backend == "cpu"
    assert trueno.GpuCommandBatch().device is first
    first.close()
    assert apply(trueno.GpuCommandBatch().device, "relu", [-1]) == 0


def test_a_closed_device_frees_its_memory_and_says_so(target):
    with targets.open_target(target) as device:
        kept = device.upload([1, 2])
        assert device.stats.bytes_in_use > 0
    device.close()
    assert device.stats.bytes_in_use == 0
    for use in (kept.read_sync, lambda: device.upload([1])):
        with pytest.raises(trueno.TruenoError, match="the device is closed"):
            use()


def test_a_tensor_that_cannot_fit_is_refused_with_its_size_and_the_limit(device):
    def build(b):
        return b.add(b.upload(np.ones((2**20, 1))), b.upload(np.ones(2**20)))

    with pytest.raises(MemoryError, match=r"4,398,046,511,104 .*bytes.* \d+,\d{3},\d{3}") as caught:
        compute(device, build)
    assert isinstance(caught.value, trueno.TruenoError)
    assert apply(device, "relu", [-1, 2]).tolist() == [0, 2]


def test_a_thousand_batches_leave_memory_flat(device):
    def churn(count):
        for _ in range(count):
            batch = trueno.GpuCommandBatch(device)
            y = batch.relu(batch.upload(np.ones(2**14)))
            batch.execute_sync()
            assert batch.read_sync(y)[-1] == 1
        del batch
        return device.stats.bytes_in_use, psutil.Process().memory_info().rss

    gc.collect()
    on_device, on_host = churn(200)
    after_on_device, after_on_host = churn(1000)
    assert after_on_device == on_device
    # Keeping them would take 130 MB.
    assert after_on_host - on_host < 25e6


async def test_other_tasks_keep_ticking_during_a_long_kernel(device, normal):
    batch, ticks = trueno.GpuCommandBatch(device), 0
    x = batch.upload(normal(256, 256) / 16)
    for _ in range(12):
        x = batch.tanh(batch.matmul(x, x))
    work = asyncio.create_task(batch.execute())
    while not work.done():
        ticks += 1
        await asyncio.sleep(0)
    await work
    # A blocked loop would turn twice.
    assert ticks > 10


def test_a_process_exits_cleanly_with_work_in_flight():
    python(
        "import asyncio, numpy, trueno\n"
        f"batch = trueno.GpuCommandBatch(trueno.open_device({targets.a_gpu_backend()!r}))\n"
        "batch.matmul(x := batch.upload(numpy.ones((512, 512))), x)\n"
        "async def main(): asyncio.create_task(batch.execute()); await asyncio.sleep(0)\n"
        "asyncio.run(main())"
    )
