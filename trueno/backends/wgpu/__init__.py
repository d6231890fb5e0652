"""The wgpu backend: Vulkan, Metal, DirectX 12 and OpenGL."""

from trueno.backends.wgpu import adapters
from trueno.backends.wgpu.adapters import find_devices
from trueno.backends.wgpu.driver import WgpuDriver
from trueno.backends.wgpu.probes import PATHS
from trueno.core.config import Config
from trueno.kernels.lowering.gpu import GpuDispatch
from trueno.runtime.device import Device
from trueno.runtime.driver import DeviceInfo

__all__ = ["PATHS", "WgpuDispatch", "WgpuDriver", "adopt_device", "find_devices", "open_device"]


class WgpuDispatch(GpuDispatch):
    """Lowers a graph to the kernels in `shaders/wgsl`."""


def open_device(info: DeviceInfo, config: Config) -> Device:
    return Device(config, lambda: WgpuDriver(adapters.request_device(info), info), WgpuDispatch)


def adopt_device(gpu_device: object, config: Config) -> Device:
    info = adapters.describe_device(gpu_device, config)
    return Device(config, lambda: WgpuDriver(gpu_device, info), WgpuDispatch)
