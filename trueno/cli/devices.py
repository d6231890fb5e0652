"""List the usable devices, and those that the settings choose."""

from argparse import ArgumentParser, Namespace

from trueno.backends.selection import first_choice, list_devices, open_device, open_fastest
from trueno.cli import options
from trueno.core.sizes import size_text
from trueno.runtime.device import Device
from trueno.runtime.driver import Driver
from trueno.runtime.executor import executor_of, usable_bytes


def add_arguments(parser: ArgumentParser) -> None:
    options.add_device_options(parser)


def run(arguments: Namespace) -> int:
    config = options.configuration(arguments)
    print(list_devices(), flush=True)
    for_models, for_batches = first_choice(config), first_choice(config, prefers_native=False)
    if for_models == for_batches:
        _describe("chosen", open_device(config))
    else:
        _describe("chosen for models, networks and jit", open_fastest(config))
        _describe("chosen for batches and open_device()", open_device(config))
    return 0


def _describe(heading: str, device: Device) -> None:
    with device:
        print(f"{heading}: {device.info}")
        driver, free = executor_of(device).driver, usable_bytes(device)
        if free is not None:
            print(f"memory: {size_text(free)} free")
        if device.info.backend == "wgpu":
            print(f"fast paths: {_fast_paths(driver)}")


def _fast_paths(driver: Driver) -> str:
    from trueno.backends.wgpu import PATHS, WgpuDriver  # Importing wgpu takes a while.

    assert isinstance(driver, WgpuDriver)
    states = {True: "on", False: "off (it failed its check)", None: "off (not offered)"}
    return ", ".join(f"{name} {states[driver.paths.get(name)]}" for name in PATHS)
