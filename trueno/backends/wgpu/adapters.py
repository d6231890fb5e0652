"""The adapters that wgpu can see."""

import os
import sys
import tempfile
import threading
from functools import cache
from typing import Any

import wgpu

from trueno.core.config import Config
from trueno.core.errors import DeviceError, InvalidTypeError
from trueno.runtime.driver import DeviceInfo

_TYPE_ORDER = {"DiscreteGPU": 0, "IntegratedGPU": 1, "CPU": 3}
_SOFTWARE_NAMES = ("llvmpipe", "softpipe", "swiftshader", "basic render")
_lock = threading.Lock()


def find_devices() -> list[DeviceInfo]:
    found = [_describe(adapter, index) for index, adapter in enumerate(_adapters())]
    if not found:
        raise DeviceError(
            "no adapter was found; install your GPU's driver, or for a software adapter on Debian "
            "or Ubuntu: apt install mesa-vulkan-drivers libvulkan1"
        )
    return found


def request_device(info: DeviceInfo) -> Any:
    adapter = _adapters()[info.index]
    try:
        return adapter.request_device_sync(
            required_features=sorted({"timestamp-query"} & adapter.features),
            required_limits=dict(adapter.limits),
        )
    except (RuntimeError, wgpu.GPUError) as error:
        raise DeviceError(" ".join(str(error).split())) from error


def describe_device(gpu_device: Any, config: Config) -> DeviceInfo:
    if not isinstance(gpu_device, wgpu.GPUDevice):
        raise InvalidTypeError(f"expected a wgpu.GPUDevice, not {type(gpu_device).__name__}")
    info = _describe(gpu_device.adapter, 0)
    if config.require_gpu and info.is_software:
        raise DeviceError(f"require_gpu is set, but the device is {info}")
    return info


def _adapters() -> list[Any]:
    with _lock:
        return _enumerate()


@cache
def _enumerate() -> list[Any]:
    """Best first. Once only, since each enumeration creates its own OpenGL context."""
    # Without this variable, the Wayland library complains on stderr when Mesa probes it.
    quiet = sys.platform == "linux" and "XDG_RUNTIME_DIR" not in os.environ
    if quiet:
        os.environ["XDG_RUNTIME_DIR"] = tempfile.gettempdir()
    try:
        found = wgpu.gpu.enumerate_adapters_sync()
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"wgpu could not start: {error}") from error
    finally:
        if quiet:
            del os.environ["XDG_RUNTIME_DIR"]
    return sorted(
        (adapter for adapter in found if _can_compute(adapter.limits)),
        key=lambda adapter: (
            _describe(adapter, 0).is_software,
            adapter.info["backend_type"] == "OpenGL",
            _TYPE_ORDER.get(adapter.info["adapter_type"], 2),
        ),
    )


def _can_compute(limits: dict[str, int]) -> bool:
    """Whether it has WebGPU's default limits, which old OpenGL drivers lack."""
    return (
        limits["max-compute-invocations-per-workgroup"] >= 256
        and limits["max-storage-buffers-per-shader-stage"] >= 8
    )


def _describe(adapter: Any, index: int) -> DeviceInfo:
    info = adapter.info
    name = f"{info['device']} on {info['backend_type']}"
    software = info["adapter_type"] == "CPU" or any(s in name.lower() for s in _SOFTWARE_NAMES)
    return DeviceInfo("wgpu", name, software, index, info["description"])
