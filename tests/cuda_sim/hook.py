"""Puts Python functions where CuPy expects to find CUDA.

CuPy imports every CUDA function from the Cython tables (`__pyx_capi__`) of `cuda.bindings`. An
entry that no `@call` implements is replaced too, by one that fails.
"""

import ctypes
import gc
import importlib
import inspect
import sys
import threading
import traceback
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_void_p, py_object
from typing import Any

from .device import device
from .errors import CudaError, DeviceFault, Status

_callbacks: dict[str, Any] = {}
_last_error = threading.local()


def call(
    function: Callable[..., None] | None = None, *, after_fault: bool = False, always: bool = False
) -> Any:
    """Implements the CUDA function of this name. The annotations are its C argument types.

    A call may go on working `after_fault`, or `always`: without a driver or a device as well.
    """
    if function is None:
        return lambda function: call(function, after_fault=after_fault, always=always)
    types = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
    checks = [] if always else [_check_device] if after_fault else [_check_device, _check_fault]
    _callbacks[function.__name__] = _callback(function.__name__, function, types, checks)
    return function


def raw_call(result: type, *types: type) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Implements a function that reports on errors, and so must not touch their state."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _callbacks[function.__name__] = ctypes.CFUNCTYPE(result, *types)(function)
        return function

    return register


def bindings(name: str) -> Any:
    """`cuda.bindings.driver` or `.runtime`. Each reads the tables as it loads, so it must not load
    before they are replaced."""
    return importlib.import_module(f"cuda.bindings.{name}")


def last_message(status: int) -> str | None:
    """Why this thread's last failing call failed, if it did so with `status`."""
    last_status, message = getattr(_last_error, "value", (None, None))
    return message if last_status == status else None


def _callback(
    name: str, function: Callable[..., None], types: list[type], checks: list[Callable[[], None]]
) -> Any:
    is_exiting = sys.is_finalizing  # bound here, as this module's globals are gone by then

    def guarded(*arguments: Any) -> int:
        if is_exiting():
            return 0
        with device.lock:
            # A collection could finalize a CuPy object, and so start a call inside this one.
            was_collecting = gc.isenabled()
            gc.disable()
            try:
                for counters in device.counters:
                    counters.calls[name] += 1
                for check in checks:
                    check()
                function(*arguments)
                return 0
            except CudaError as error:
                if isinstance(error, DeviceFault):
                    device.fault = error.with_traceback(None)
                _last_error.value = (error.status, str(error))
            except BaseException:  # ctypes would print it, and return garbage as the status
                _last_error.value = (Status.UNKNOWN, f"in {name}: {traceback.format_exc()}")
            finally:
                if was_collecting:
                    gc.enable()
            return _last_error.value[0]

    return ctypes.CFUNCTYPE(c_int, *types)(guarded)


def _check_device() -> None:
    if device.settings.no_driver:
        message = "CUDA driver version is insufficient for CUDA runtime version"
        raise CudaError(Status.INSUFFICIENT_DRIVER, message)
    if device.settings.no_device:
        raise CudaError(Status.NO_DEVICE, "no CUDA-capable device is detected")


def _check_fault() -> None:
    if device.fault:
        raise CudaError(device.fault.status, str(device.fault))


def _unknown(name: str) -> Any:
    def fail() -> None:
        raise CudaError(Status.NOT_SUPPORTED, f"the simulator does not implement {name}")

    return _callback(name, fail, types=[], checks=[])


def replace_tables() -> None:
    from cuda.bindings import cydriver, cyruntime

    python = ctypes.pythonapi
    signature_of = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", python))
    capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", python))
    immortalize = ctypes.PYFUNCTYPE(None, py_object)(("Py_IncRef", python))
    for table in (cyruntime.__pyx_capi__, cydriver.__pyx_capi__):
        for name in [name for name in table if name.startswith("cu")]:
            callback, signature = _callbacks.get(name) or _unknown(name), signature_of(table[name])
            table[name] = capsule(ctypes.cast(callback, c_void_p), signature, None)
            immortalize((callback, signature))  # CuPy frees things while the interpreter exits
