"""The adapters that wgpu can see."""

import os
import sys
import tempfile
import threading
from functools import cache
from typing import Any

import wgpu

from trueno.backends.wgpu.errors import device_errors
from trueno.backends.wgpu.probes import PATHS
from trueno.core.config import Config
from trueno.core.errors import DeviceError, InvalidTypeError
from trueno.core.host import wait_across_fork
from trueno.runtime.driver import DeviceInfo

_TYPE_ORDER = {"DiscreteGPU": 0, "IntegratedGPU": 1, "CPU": 3}
#: WebGPU's defaults, which every kernel is written for and old OpenGL drivers lack.
_LEAST = {
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-storage-size": 16384,
    "max-storage-buffers-per-shader-stage": 8,
}
_SOFTWARE_NAMES = ("llvmpipe", "softpipe", "swiftshader", "basic render")
_lock = threading.Lock()
wait_across_fork(_lock)


def find_devices() -> list[DeviceInfo]:
    found = [_describe(adapter, index) for index, adapter in enumerate(usable_adapters())]
    if not found:
        cause = "; ".join(map(_shortfall, _enumerate())) or "no adapter was found"
        raise DeviceError(
            f"{cause}; install your GPU's newest driver, or for a software adapter on Debian "
            "or Ubuntu: apt install mesa-vulkan-drivers libvulkan1"
        )
    return found


def request_device(info: DeviceInfo) -> Any:
    adapter = usable_adapters()[info.index]
    wanted = {"timestamp-query", *(probe.needs for probe in PATHS.values())}
    with device_errors(info.name, "opening"):
        return adapter.request_device_sync(
            required_features=sorted(adapter.features & wanted),
            required_limits=dict(adapter.limits),
        )


def describe_device(gpu_device: Any, config: Config) -> DeviceInfo:
    if not isinstance(gpu_device, wgpu.GPUDevice):
        raise InvalidTypeError(f"expected a wgpu.GPUDevice, not {type(gpu_device).__name__}")
    info = _describe(gpu_device.adapter, 0)
    if config.require_gpu and info.is_software:
        raise DeviceError(f"require_gpu is set, but the device is {info}")
    return info


def twins_before(adapter: Any) -> int:
    """How many cards of the same model come before it. wgpu lists them in their API's order."""
    twins = [other for other in usable_adapters() if other.info == adapter.info]
    return twins.index(adapter) if adapter in twins else 0


def usable_adapters() -> list[Any]:
    """Best first: a laptop's discrete card comes before its integrated one."""
    with _lock:
        found = _enumerate()
    return sorted(
        (adapter for adapter in found if not _shortfall(adapter)),
        key=lambda adapter: (
            _describe(adapter, 0).is_software,
            adapter.info["backend_type"] == "OpenGL",
            _TYPE_ORDER.get(adapter.info["adapter_type"], 2),
            # Its compiler, FXC, has no int8 dot product and no subgroups.
            adapter.info["backend_type"] == "D3D12",
        ),
    )


@cache
def _enumerate() -> list[Any]:
    """Once only, since each enumeration creates its own OpenGL context."""
    # Without this variable, the Wayland library complains on stderr when Mesa probes it.
    quiet = sys.platform == "linux" and "XDG_RUNTIME_DIR" not in os.environ
    if quiet:
        os.environ["XDG_RUNTIME_DIR"] = tempfile.gettempdir()
    try:
        return list(wgpu.gpu.enumerate_adapters_sync())
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"wgpu could not start: {error}") from error
    finally:
        if quiet:
            del os.environ["XDG_RUNTIME_DIR"]


def _shortfall(adapter: Any) -> str:
    """Why an adapter cannot run the kernels, or nothing."""
    for limit, least in _LEAST.items():
        if (has := adapter.limits[limit]) < least:
            return f"{_describe(adapter, 0).name} is too old: its {limit} is {has}, not {least}"
    return ""


def _describe(adapter: Any, index: int) -> DeviceInfo:
    info = adapter.info
    name = f"{info['device']} on {info['backend_type']}"
    software = info["adapter_type"] == "CPU" or any(s in name.lower() for s in _SOFTWARE_NAMES)
    return DeviceInfo("wgpu", name, software, index, info["description"])
