"""Finds devices, and opens the one that a configuration asks for."""

import importlib
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from trueno.backends.cpu import is_native
from trueno.core.config import Config, resolve_config
from trueno.core.errors import (
    DeviceError,
    InvalidTypeError,
    InvalidValueError,
    OutOfMemoryError,
    TruenoError,
)
from trueno.core.host import has_no_gpu
from trueno.runtime.device import Device
from trueno.runtime.driver import DeviceInfo
from trueno.runtime.executor import executor_of

_BACKENDS = ("cuda", "wgpu", "cpu")
_default_devices: dict[tuple[Config, bool], Device] = {}
_default_lock = threading.Lock()
#: A parent's default devices. Freeing them in a forked child would call into the parent's driver.
_inherited: list[Device] = []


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
    return _open(resolve_config(config, **settings), prefers_native=False)


def open_fastest(config: Config | str | None = None, **settings: Any) -> Device:
    """For work with no kernel of a user's: native code goes before a software adapter."""
    return _open(resolve_config(config, **settings), prefers_native=True)


def open_exactly(config: Config) -> Device:
    """With these settings and no others: the environment fills in none that is None."""
    return _open(config, prefers_native=True)


def first_choice(config: Config, prefers_native: bool = True) -> DeviceInfo:
    """The device that `open_fastest` tries first, or `open_device` without `prefers_native`."""
    found = DeviceList()
    for info in _ranked(config, found, prefers_native):
        return info
    raise DeviceError(_no_device(config, found, []))


def _ranked(config: Config, found: DeviceList, prefers_native: bool) -> Iterator[DeviceInfo]:
    if not prefers_native or config.adapter is not None:
        return _candidates(config, found, _BACKENDS)
    # Loading the GPU packages takes longer than a small model's answer.
    is_futile = has_no_gpu() and not {"cupy", "wgpu"} & sys.modules.keys()
    backends = ("cpu", "cuda", "wgpu") if is_futile else _BACKENDS
    return _native_first(_candidates(config, found, backends))


def _open(chosen: Config, prefers_native: bool) -> Device:
    found = DeviceList()
    failures = []
    for info in _ranked(chosen, found, prefers_native):
        try:
            device: Device = _module(info.backend).open_device(info, chosen)
        except (DeviceError, OutOfMemoryError) as error:
            failures.append(f"{info.name} failed to open: {error}")
            continue
        if _is_fallback(chosen, info):
            reasons = [f"{name}: {why}" for name, why in found.unavailable.items()]
            other = ""
            if prefers_native and is_native(info):
                other = ' (--backend wgpu, or backend="wgpu", takes a software adapter)'
            notes = [f"no GPU is in use: running on {info.name}{other}", *failures, *reasons]
            warnings.warn("; ".join(notes), RuntimeWarning, stacklevel=3)
        elif failures:
            notes = [f"running on {info.name}", *failures]
            warnings.warn("; ".join(notes), RuntimeWarning, stacklevel=3)
        return device
    raise DeviceError(_no_device(chosen, found, failures))


def adopt_device(gpu_device: object, config: Config | None = None, **settings: Any) -> Device:
    """Run on a `wgpu.GPUDevice` of your own, whose buffers `Device.adopt` then takes."""
    device: Device = _module("wgpu").adopt_device(
        gpu_device, resolve_config(config, **{**settings, "backend": "wgpu"})
    )
    return device


def given_or_default(device: Device | None, prefers_native: bool = True) -> Device:
    """`device`, or else the one that the environment configures, opened once and shared."""
    if device is None:
        return _shared(resolve_config(), prefers_native)
    if not isinstance(device, Device):
        raise InvalidTypeError(f"device must come from trueno.open_device, not be {device!r}")
    return device


@dataclass(frozen=True)
class DeviceChain:
    """The devices that a model may fill, in order."""

    first: Device
    #: None stands for those that trueno adds by itself. They are opened only when they are needed.
    further: tuple[Device, ...] | None = None

    @classmethod
    def of(cls, given: "Device | Sequence[Device] | DeviceChain | None") -> "DeviceChain":
        """From the `device` of `load`."""
        if isinstance(given, DeviceChain):
            return given
        if given is None:
            return cls(given_or_default(None))
        devices: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        if not all(isinstance(device, Device) for device in devices):
            raise InvalidTypeError(f"device must come from trueno.open_device, not be {given!r}")
        if not devices or len(set(devices)) < len(devices):
            raise InvalidValueError("a list of devices must have at least one, and none twice")
        return cls(devices[0], tuple(devices[1:]))

    def devices(self) -> tuple[Device, ...]:
        return self.first, *(_beside(self.first) if self.further is None else self.further)


def _beside(first: Device) -> Iterator[Device]:
    """Under `auto`: the other cards of the same kind as `first`, and then the CPU."""
    config, info = first.config, first.info
    if config.backend != "auto" or info.is_software:
        return
    # wgpu lists a card once for each API, which ends its name.
    api = info.name.rpartition(" on ")[2] if info.backend == "wgpu" else ""
    for other in _look(info.backend, DeviceList()) if config.adapter is None else ():
        if other.index != info.index and other.name.endswith(api) and not other.is_software:
            with suppress(DeviceError):
                card = _shared(replace(config, backend=info.backend, adapter=other.index))
                # The CPU does as well with the host's memory as an integrated GPU would.
                if not executor_of(card).limits.shares_host_memory:
                    yield card
    if not config.require_gpu:
        yield _shared(replace(config, backend="cpu", adapter=None, memory_limit=None))


def _shared(config: Config, prefers_native: bool = True) -> Device:
    with _default_lock:
        # With a GPU or a named backend there is no choice, and so one device for all.
        for (own, preferred), known in _default_devices.items():
            is_same = preferred == prefers_native or not _is_fallback(own, known.info)
            if own == config and is_same and not executor_of(known).worker.is_stopped:
                return known
        opened = _default_devices[config, prefers_native] = _open(config, prefers_native)
        return opened


def _forget_default_devices() -> None:
    """In a forked child, which has none of the parent's threads."""
    global _default_lock
    _default_lock = threading.Lock()
    _inherited.extend(_default_devices.values())
    _default_devices.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_default_devices)


def _module(backend: str) -> ModuleType:
    try:
        return importlib.import_module(f"trueno.backends.{backend}")
    except Exception as error:  # A broken package may raise anything as it loads its library.
        cause = " ".join(str(error).split())
        raise DeviceError(
            f"the package for {backend} does not load ({cause}); install it again"
        ) from error


def _look(backend: str, found: DeviceList) -> list[DeviceInfo]:
    try:
        devices: list[DeviceInfo] = _module(backend).find_devices()
    except TruenoError as error:
        found.unavailable[backend] = str(error)
        return []
    found.extend(devices)
    return devices


def _candidates(config: Config, found: DeviceList, order: Sequence[str]) -> Iterator[DeviceInfo]:
    """Best first. A backend is loaded only once those before it have failed."""
    for backend in order if config.backend == "auto" else (config.backend,):
        present = _look(backend, found)
        named = [info for info in present if _is_named(info, config)]
        # An adapter that is set for the GPU backends does not bar the CPU.
        if not named and config.backend == "cpu":
            named = present
        for info in named:
            if not (config.require_gpu and info.is_software):
                yield info


def _native_first(candidates: Iterator[DeviceInfo]) -> Iterator[DeviceInfo]:
    slower = []
    for info in candidates:
        if info.is_software and not is_native(info):
            slower.append(info)
        else:
            yield info
    yield from sorted(slower, key=lambda info: info.backend == "cpu")


def _is_fallback(config: Config, info: DeviceInfo) -> bool:
    return config.backend == "auto" and info.is_software


def _is_named(info: DeviceInfo, config: Config) -> bool:
    if config.adapter is None:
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
