"""The CUDA backend, through CuPy. Importing this package does not import CuPy."""

from trueno.backends.cuda.devices import find_devices
from trueno.backends.cuda.dispatch import CudaDispatch
from trueno.core.config import Config
from trueno.runtime.device import Device
from trueno.runtime.driver import DeviceInfo

__all__ = ["CudaDispatch", "find_devices", "open_device"]


def open_device(info: DeviceInfo, config: Config) -> Device:
    from trueno.backends.cuda.driver import CudaDriver

    return Device(config, lambda: CudaDriver(info, config), CudaDispatch)
