"""What a bug report or a measurement must say about where it was made."""

import os
import platform
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from typing import Any

from trueno._version import __version__
from trueno.kernels.templates import kernel_version
from trueno.kernels.tiles import tiles_of
from trueno.runtime.device import Device
from trueno.runtime.executor import executor_of

_PACKAGES = ("numpy", "gguf", "wgpu", "cupy-cuda12x", "cupy-cuda13x")


def describe_host() -> dict[str, str]:
    versions = {"trueno": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "versions": ", ".join(" ".join(pair) for pair in versions.items()),
        "system": f"{platform.platform()}, {os.cpu_count()} cores",
    }


def describe_device(device: Device) -> dict[str, str]:
    return {
        "device": str(device.info),
        "driver": device.info.driver,
        "kernels": kernel_version(executor_of(device).driver.language),
        "config": settings(device.config),
        "tiles": settings(tiles_of(device)),
    }


def settings(record: Any) -> str:
    return " ".join(f"{name}={value}" for name, value in asdict(record).items())
