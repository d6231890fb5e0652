"""What a device may hold: its limit, the host's memory, and a container's share of that."""

import ctypes
import struct
import sys
from types import SimpleNamespace
from weakref import WeakValueDictionary

import numpy as np
import pytest

import trueno
from tests.support import targets
from trueno.core import host
from trueno.runtime import budget
from trueno.runtime.executor import executor_of, usable_bytes

MIB = 2**20


def mebibytes(count):
    return np.ones(count * MIB // 4, np.float32)


@pytest.mark.parametrize("name", targets.select("native", "cpu", "vulkan", "cuda"))
def test_memory_limit_holds_on_every_backend_and_the_device_stays_usable(name):
    with targets.open_target(name, memory_limit="3 MiB") as device:
        first = device.upload(mebibytes(2))
        assert usable_bytes(device) == MIB
        with pytest.raises(MemoryError, match="its memory_limit is 3,145,728"):
            device.upload(mebibytes(2))
        del first
        assert device.upload(mebibytes(2)).read_sync().all()


@pytest.mark.parametrize(
    ("written", "nbytes"),
    [("6 GiB", 6 * 2**30), ("6gb", 6 * 10**9), (" 1.5G", 3 * 2**29), ("512Mi", 2**29), (8e9, 8e9)],
)
def test_a_limit_is_a_size_as_people_write_it(written, nbytes):
    assert trueno.Config(memory_limit=written).memory_limit == nbytes


@pytest.mark.parametrize("written", [6, "6", "6 parsecs", "-1 GiB", True, float("nan"), "1e99", []])
def test_a_limit_that_is_no_size_is_refused(written):
    with pytest.raises(ValueError, match="memory_limit must be a size"):
        trueno.Config(memory_limit=written)


@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box",
            "sys/fs/cgroup/pod/box/memory.max": "max",
            "sys/fs/cgroup/pod/memory.max": 900 * MIB,
            "sys/fs/cgroup/pod/memory.stat": f"anon {300 * MIB}\nfile {500 * MIB}\nshmem 0",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/abc",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 900 * MIB,
            "sys/fs/cgroup/memory/memory.stat": f"total_cache {MIB}\ntotal_rss {300 * MIB}",
        },
    ],
    ids=["version 2", "version 1"],
)
def test_a_container_refuses_what_would_have_the_process_killed(files, tmp_path, monkeypatch):
    for name, content in {"proc/meminfo": "MemAvailable: 9000000 kB", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(budget, "host_memory_bytes", lambda: host.host_memory_bytes(tmp_path))
    monkeypatch.setattr(budget, "host_free_bytes", lambda: host.host_free_bytes(tmp_path))
    monkeypatch.setattr(budget, "_host_ledgers", WeakValueDictionary())
    with trueno.open_device("cpu") as device:
        assert executor_of(device).limits.memory_bytes == 900 * MIB
        assert usable_bytes(device) == 600 * MIB
        g = trueno.ComputeGraph()
        g.output("y", g.relu(g.input("x", 350 * MIB // 4)))
        with pytest.raises(MemoryError, match="the host's memory has 629,145,600 left"):
            device.compile(g)


@pytest.mark.skipif(targets.HARDWARE_ONLY, reason="a card has memory of its own")
def test_memory_that_two_devices_share_with_the_host_counts_once(monkeypatch):
    monkeypatch.setattr(budget, "host_memory_bytes", lambda: 3 * MIB)
    monkeypatch.setattr(budget, "_host_ledgers", WeakValueDictionary())
    with targets.open_target("vulkan") as adapter, trueno.open_device("cpu") as cpu:
        held = adapter.upload(mebibytes(2))
        assert usable_bytes(cpu) == 3 * MIB - held.nbytes
        with pytest.raises(MemoryError, match="the host's memory has"):
            cpu.upload(mebibytes(2))


def test_only_a_software_adapter_keeps_its_caches_small(gpu):
    assert executor_of(targets.shared_device("native")).limits.cache_bytes is None
    assert (executor_of(gpu).limits.cache_bytes is not None) == gpu.info.is_software


def test_directx_gives_the_budget_of_the_matching_card(monkeypatch):
    """Against a stand-in for DXGI with two cards, whose methods sit where the headers put them."""
    from trueno.backends.wgpu.memory_size import adapter_memory

    kept, released = [], []

    def com_object(methods):
        table = (ctypes.c_void_p * 16)()
        for place, method in {2: lambda this: released.append(this), **methods}.items():
            prototype = ctypes.CFUNCTYPE(
                ctypes.c_int32, *[ctypes.c_void_p] * method.__code__.co_argcount
            )
            kept.append(prototype(lambda *given, method=method: method(*given) or 0))
            table[place] = ctypes.cast(kept[-1], ctypes.c_void_p)
        kept.extend([table, ctypes.pointer(table)])
        return ctypes.addressof(kept[-1])

    def put(address, layout, *values):
        ctypes.memmove(address, struct.pack(layout, *values), struct.calcsize(layout))

    def card(model, size):
        third = com_object(
            {
                8: lambda this, out: put(out, "=256xII8xQ", 0x10DE, model, size),
                14: lambda this, node, group, out: put(out, "QQ", size - 100, 30),
            }
        )
        return com_object({0: lambda this, interface, out: put(out, "Q", third)})

    cards = [card(1, 4000), card(2, 8000)]
    factory = com_object({12: lambda this, n, out: -1 if n == 2 else put(out, "Q", cards[n or 0])})
    library = SimpleNamespace(CreateDXGIFactory1=lambda interface, out: put(out, "Q", factory) or 0)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
    info = {"backend_type": "D3D12", "vendor_id": 0x10DE, "device_id": 2}
    assert adapter_memory(info) == (8000, 7870)
    assert len(set(released)) == 5
