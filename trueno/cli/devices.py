"""List the usable devices, and the one that the settings choose."""

from argparse import ArgumentParser, Namespace

from trueno.backends.selection import list_devices, open_device
from trueno.cli import options
from trueno.runtime.driver import Driver
from trueno.runtime.executor import executor_of


def add_arguments(parser: ArgumentParser) -> None:
    options.add_device_options(parser)


def run(arguments: Namespace) -> int:
    config = options.configuration(arguments)
    print(list_devices(), flush=True)
    with open_device(config) as device:
        print(f"chosen: {device.info}")
        driver = executor_of(device).driver
        if driver.limits.device_bytes:
            print(f"memory: {driver.limits.device_bytes / 2**30:.1f} GiB")
        if device.info.backend == "wgpu":
            print(f"fast paths: {_fast_paths(driver)}")
    return 0


def _fast_paths(driver: Driver) -> str:
    from trueno.backends.wgpu import PATHS, WgpuDriver  # Importing wgpu takes a while.

    assert isinstance(driver, WgpuDriver)
    states = {True: "on", False: "off (it failed its check)", None: "off (not offered)"}
    return ", ".join(f"{name} {states[driver.paths.get(name)]}" for name in PATHS)
