"""A simulated NVIDIA GPU under the real CuPy. See docs/internals/simulator.md."""

import dataclasses
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from . import hook
from .counters import Counters, LaunchRecord, SharedAccess
from .device import device as _device
from .settings import Settings
from .toolchain import cache_directory

__all__ = [
    "Counters",
    "LaunchRecord",
    "Settings",
    "SharedAccess",
    "configure",
    "configured",
    "count",
    "install",
    "is_installed",
    "reset",
]

_installed = False


def install() -> None:
    """Makes the simulator this process's GPU. Call it before `import cupy`."""
    global _installed
    with _device.lock:
        if _installed:
            return
        if "cupy" in sys.modules:
            raise RuntimeError("install the CUDA simulator before importing cupy")
        from . import api  # noqa: F401

        os.environ["CUPY_COMPILE_WITH_PTX"] = "1"
        os.environ["CUPY_CACHE_DIR"] = str(cache_directory() / "cupy")
        # CuPy's CUB and cuTENSOR paths hold compiled device code, which cannot be simulated.
        os.environ["CUPY_ACCELERATORS"] = ""
        hook.replace_tables()
        _installed = True


def is_installed() -> bool:
    return _installed


def configure(**changes: int) -> Settings:
    """Changes fields of `Settings`, and returns the settings that they replace."""
    with _device.lock:
        _device.finish_work()
        previous = _device.settings
        _device.settings = dataclasses.replace(previous, **changes)
    return previous


@contextmanager
def configured(**changes: int) -> Iterator[None]:
    """`configure`, for the length of a `with` block."""
    if "compute_capability" in changes:
        import cupy

        # CuPy remembers the first answer for good, so let that be the lasting one.
        _ = cupy.cuda.Device().compute_capability
    previous = configure(**changes)
    try:
        yield
    finally:
        configure(**dataclasses.asdict(previous))


def reset() -> str | None:
    """Clears a fault, and returns its message. Drops queued work and captures; keeps memory."""
    with _device.lock:
        fault, _device.fault = _device.fault, None
        _device.streams.discard_work()
    return str(fault) if fault else None


@contextmanager
def count(memory: bool = False) -> Iterator[Counters]:
    """Counts what a `with` block asks of the GPU, from any thread. Read the result after it.

    Queued work is run on entry and on exit, so that the block's own kernels are the ones counted.
    """
    counters = Counters(counts_memory=memory)
    with _device.lock:
        _device.finish_work()
        _device.counters.append(counters)
    try:
        yield counters
    finally:
        with _device.lock:
            _device.finish_work()
            _device.counters.remove(counters)
    if _device.fault:
        raise RuntimeError(f"the counts are incomplete: {_device.fault}")
