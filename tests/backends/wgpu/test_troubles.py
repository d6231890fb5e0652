"""A laptop's troubles: each gives a clear error, or the next device."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import trueno
from tests.support import targets
from tests.support.guards import apply
from tests.support.tools import break_kernel
from trueno.backends.wgpu import adapters
from trueno.backends.wgpu.memory_size import adapter_memory
from trueno.core.errors import DeviceError

pytestmark = pytest.mark.skipif(targets.HARDWARE_ONLY, reason="needs the software adapters")


@pytest.fixture
def real():
    return adapters.usable_adapters()[0]


@pytest.fixture
def machine(monkeypatch):
    return lambda *present: monkeypatch.setattr(adapters, "_enumerate", lambda: present)


@pytest.fixture
def card(real):
    """The software adapter, posing as a GPU."""

    def make(name, kind, api="Vulkan", limits=(), error=None):
        def request(**wanted):
            if error:
                raise error
            return real.request_device_sync(**wanted)

        return SimpleNamespace(
            info={**real.info, "device": name, "adapter_type": kind, "backend_type": api},
            limits={**real.limits, **dict(limits)},
            features=real.features,
            request_device_sync=request,
        )

    return make


def test_the_discrete_card_comes_first_and_vulkan_before_directx(machine, card):
    expected = [
        card("GeForce", "DiscreteGPU"),
        card("GeForce", "DiscreteGPU", "D3D12"),
        card("Iris", "IntegratedGPU"),
        card("Iris", "IntegratedGPU", "D3D12"),
        card("Iris", "Unknown", "OpenGL"),
        card("Microsoft Basic Render Driver", "CPU", "D3D12"),
    ]
    machine(*reversed(expected))
    assert adapters.usable_adapters() == expected
    with trueno.open_device("wgpu", adapter="iris") as device:
        assert (device.info.name, device.info.index) == ("Iris on Vulkan", 2)


@pytest.mark.parametrize("cause", ["Not enough memory left", "Parent device is lost", "Unknown"])
def test_a_card_that_does_not_open_gives_way_with_a_warning(machine, card, cause):
    machine(
        card("GeForce", "DiscreteGPU", error=RuntimeError(cause)), card("Iris", "IntegratedGPU")
    )
    with pytest.warns(RuntimeWarning, match="running on Iris.*GeForce on Vulkan failed to open"):
        device = trueno.open_device("wgpu")
    with device:
        assert apply(device, "relu", np.float32([-1, 2])).tolist() == [0, 2]
    with pytest.raises(DeviceError, match="GeForce on Vulkan failed to open"):
        trueno.open_device("wgpu", adapter="GeForce")


def test_a_card_that_is_too_old_is_named(machine, card):
    machine(card("HD 3000", "IntegratedGPU", limits={"max-storage-buffers-per-shader-stage": 4}))
    with pytest.raises(DeviceError, match=r"HD 3000 on Vulkan is too old: .* is 4, not 8"):
        trueno.open_device("wgpu")


def test_an_adapter_that_computes_wrongly_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("TRUENO_CACHE", str(tmp_path))
    break_kernel(monkeypatch, "probes/basics", "words[thread] = x[i];", "words[thread] = ~x[i];")
    with pytest.raises(DeviceError, match="gets a first, simple kernel wrong"):
        trueno.open_device("wgpu")
    assert not list(tmp_path.iterdir())


def test_a_lost_device_says_so_closes_and_can_be_replaced(real):
    theirs = real.request_device_sync()
    device = trueno.adopt_device(theirs)
    batch = trueno.GpuCommandBatch(device)
    y = batch.relu(batch.upload([1, -2]))
    batch.execute_sync()
    theirs.destroy()
    for use in (
        lambda: batch.read_sync(y),
        batch.execute_sync,
        lambda: device.upload([1.0]),
        lambda: apply(device, "softmax", np.ones(3, np.float32)),
    ):
        with pytest.raises(DeviceError, match=r"was lost.*open a device again"):
            use()
    device.close()
    with trueno.open_device("wgpu") as again:
        assert apply(again, "relu", np.float32([-1, 2])).tolist() == [0, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the process's address space")
def test_a_full_card_is_a_memory_error_and_stays_usable():
    code = """
import resource, psutil, trueno
device = trueno.open_device("wgpu")
g = trueno.ComputeGraph()
g.output("y", g.relu(g.input("x", (30, 2**20))))
kept = [device.compile(g)]
most = psutil.Process().memory_info().vms + 2**29
resource.setrlimit(resource.RLIMIT_AS, (most, most))
try:
    kept += (device.compile(g) for _ in range(20))
except MemoryError as error:
    print(error)
kept.clear()
print(device.upload([1, 2]).read_sync())
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "failed while allocating 125,829,120 bytes" in done.stdout, done.stderr
    assert done.stdout.endswith("[1. 2.]\n")


def test_a_discrete_cards_memory_comes_from_vulkan(real):
    total, free = adapter_memory(real.info)
    assert 0 < free <= total and total >= 2**31
    assert adapter_memory({**real.info, "device_id": 7}) is None
    assert adapter_memory(real.info, twin=9) is None
