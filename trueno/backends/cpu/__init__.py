"""The CPU: native code where the `cpu` extra is installed, and NumPy."""

from contextlib import suppress

import numpy as np

from trueno.backends.cpu.llvm.processor import Processor, host_processors, llvm
from trueno.backends.cpu.reference import NumpyDispatch, NumpyDriver
from trueno.core.config import Config
from trueno.core.errors import MissingPackageError
from trueno.runtime.device import Device
from trueno.runtime.driver import DeviceInfo

#: The name of the device that is the reference for all others.
NUMPY = "NumPy"


def find_devices() -> list[DeviceInfo]:
    found = [(NUMPY, np.__version__)]
    with suppress(MissingPackageError):
        found[:0] = [_described(processor) for processor in host_processors()[:1]]
    return [DeviceInfo("cpu", name, True, n, driver) for n, (name, driver) in enumerate(found)]


def is_native(info: DeviceInfo) -> bool:
    return info.backend == "cpu" and info.name != NUMPY


def open_device(info: DeviceInfo, config: Config) -> Device:
    if info.name == NUMPY:
        return Device(config, lambda: NumpyDriver(info), NumpyDispatch)
    return open_native(config, host_processors()[0])


def open_native(config: Config, processor: Processor, threads: int | None = None) -> Device:
    from trueno.backends.cpu.dispatch import NativeDispatch
    from trueno.backends.cpu.driver import NativeDriver

    name, driver = _described(processor)
    info = DeviceInfo("cpu", name, is_software=True, driver=driver)
    return Device(config, lambda: NativeDriver(info, processor, threads), NativeDispatch)


def _described(processor: Processor) -> tuple[str, str]:
    return f"native {processor.name}", "LLVM {}.{}.{}".format(*llvm().llvm_version_info)
