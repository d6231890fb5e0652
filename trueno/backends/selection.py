"""Finds devices, and opens the one that a configuration asks for."""

import importlib
import threading
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from trueno.core.config import Config, resolve_config
from trueno.core.errors import DeviceError, InvalidTypeError, OutOfMemoryError, TruenoError
from trueno.runtime.device import Device
from trueno.runtime.driver import DeviceInfo
from trueno.runtime.executor import executor_of

_BACKENDS = ("cuda", "wgpu", "cpu")
_default_devices: dict[Config, Device] = {}
_default_lock = threading.Lock()


class DeviceList(list[DeviceInfo]):
    """The usable devices. `unavailable` says, by backend, why one has none."""

    def __init__(self) -> None:
        super().__init__()
        self.unavailable: dict[str, str] = {}

    def __repr__(self) -> str:
        lines = [
            f"{info.backend} {info.index}: {info.name}"
            + (f" [{info.driver}]" if info.driver else "")
            + (", not a GPU" if info.is_software else "")
            for info in self
        ]
        return "\n".join(lines + [f"{name}: none; {why}" for name, why in self.unavailable.items()])


def list_devices() -> DeviceList:
    """Every usable device, and why a backend has none."""
    found = DeviceList()
    for backend in _BACKENDS:
        _look(backend, found)
    return found


def open_device(config: Config | str | None = None, **settings: Any) -> Device:
    """Open the device that the arguments, the environment and `TRUENO_CONFIG` describe.

    `config` is a `Config` or a backend's name. `settings` are fields of `Config`.
    """
    chosen = resolve_config(config, **settings)
    found = DeviceList()
    failures = []
    for info in _candidates(chosen, found):
        try:
            device: Device = _module(info.backend).open_device(info, chosen)
        except (DeviceError, OutOfMemoryError) as error:
            failures.append(f"{info.name} failed to open: {error}")
            continue
        if chosen.backend == "auto" and info.is_software:
            reasons = [f"{name}: {why}" for name, why in found.unavailable.items()]
            notes = [f"no GPU is in use: running on {info.name}", *failures, *reasons]
            warnings.warn("; ".join(notes), RuntimeWarning, stacklevel=2)
        elif failures:
            notes = [f"running on {info.name}", *failures]
            warnings.warn("; ".join(notes), RuntimeWarning, stacklevel=2)
        return device
    raise DeviceError(_no_device(chosen, found, failures))


def adopt_device(gpu_device: object, config: Config | None = None, **settings: Any) -> Device:
    """Run on a `wgpu.GPUDevice` of your own, whose buffers `Device.adopt` then takes."""
    device: Device = _module("wgpu").adopt_device(
        gpu_device, resolve_config(config, **{**settings, "backend": "wgpu"})
    )
    return device


def given_or_default(device: Device | None) -> Device:
    """`device`, or else the one that the environment configures, opened once and shared."""
    if device is None:
        config = resolve_config()
        with _default_lock:
            if (
                config not in _default_devices
                or executor_of(_default_devices[config]).worker.is_stopped
            ):
                _default_devices[config] = open_device(config)
            return _default_devices[config]
    if not isinstance(device, Device):
        raise InvalidTypeError(f"device must come from trueno.open_device, not be {device!r}")
    return device


def _module(backend: str) -> ModuleType:
    return importlib.import_module(f"trueno.backends.{backend}")


def _look(backend: str, found: DeviceList) -> list[DeviceInfo]:
    try:
        devices: list[DeviceInfo] = _module(backend).find_devices()
    except TruenoError as error:
        found.unavailable[backend] = str(error)
        return []
    found.extend(devices)
    return devices


def _candidates(config: Config, found: DeviceList) -> Iterator[DeviceInfo]:
    """Best first. A backend is loaded only once those before it have failed."""
    for backend in _BACKENDS if config.backend == "auto" else (config.backend,):
        for info in _look(backend, found):
            if _is_named(info, config) and not (config.require_gpu and info.is_software):
                yield info


def _is_named(info: DeviceInfo, config: Config) -> bool:
    # NumPy has no adapters, so an adapter that is set for the GPU backends does not bar it.
    if config.adapter is None or config.backend == "cpu":
        return True
    if isinstance(config.adapter, int):
        return info.index == config.adapter
    return config.adapter.casefold() in info.name.casefold()


def _no_device(config: Config, found: DeviceList, failures: list[str]) -> str:
    wanted = f"backend={config.backend!r}"
    wanted += "" if config.adapter is None else f", adapter={config.adapter!r}"
    wanted += ", require_gpu=True" if config.require_gpu else ""
    notes = [f"found {', '.join(f'{info.index}: {info}' for info in found)}"] if found else []
    if config.require_gpu and found and all(info.is_software for info in found):
        notes.append("install your GPU's Vulkan, Metal, DirectX 12 or NVIDIA driver")
    reasons = [f"{name}: {why}" for name, why in found.unavailable.items()]
    return f"no device fits {wanted}: {'; '.join(notes + failures + reasons)}"
