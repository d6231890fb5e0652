"""Versions, properties, contexts and error reporting."""

import ctypes
import functools
from ctypes import c_int, c_uint64

from ..device import device
from ..errors import CudaError, Status
from ..hook import bindings, call, last_message, raw_call
from ..settings import MAX_BLOCK, MAX_GRID, device_limits
from .types import Address, Handle, OutAddress, OutHandle, OutInt

CUDA_VERSION = 12090
_CONTEXT = 0xC0
_PROPERTIES_SIZE = 1032  # sizeof(cudaDeviceProp)


def _check_ordinal(ordinal: int) -> None:
    if ordinal != 0:
        raise CudaError(Status.INVALID_DEVICE, f"invalid device ordinal {ordinal}")


@call(always=True)
def cudaDriverGetVersion(version: OutInt) -> None:
    version[0] = 0 if device.settings.no_driver else CUDA_VERSION


@call(always=True)
def cudaRuntimeGetVersion(version: OutInt) -> None:
    version[0] = CUDA_VERSION


@call(after_fault=True)
def cudaGetDeviceCount(count: OutInt) -> None:
    count[0] = 1


@call(after_fault=True)
def cudaGetDevice(ordinal: OutInt) -> None:
    ordinal[0] = 0


@call(after_fault=True)
def cudaSetDevice(ordinal: c_int) -> None:
    _check_ordinal(ordinal)


@call
def cudaGetDeviceProperties(address: Address, ordinal: c_int) -> None:
    _check_ordinal(ordinal)
    ctypes.memset(address, 0, _PROPERTIES_SIZE)
    properties = bindings("runtime").cudaDeviceProp(_ptr=address)
    name = f"NVIDIA simulated sm_{device.settings.compute_capability}"
    properties.name = name.encode().ljust(256, b"\0")
    properties.totalGlobalMem = device.settings.total_memory
    properties.maxThreadsDim, properties.maxGridSize = list(MAX_BLOCK), list(MAX_GRID)
    for field, _, value in device_limits(device.settings):
        setattr(properties, field, value)


@call
def cudaDeviceGetAttribute(value: OutInt, attribute: c_int, ordinal: c_int) -> None:
    """Any other attribute that CUDA defines is 0: a feature that this card lacks."""
    _check_ordinal(ordinal)
    known = {name: value for _, name, value in device_limits(device.settings)}
    for axis, block, grid in zip("XYZ", MAX_BLOCK, MAX_GRID, strict=True):
        known |= {f"MaxBlockDim{axis}": block, f"MaxGridDim{axis}": grid}
    try:
        name = bindings("runtime").cudaDeviceAttr(attribute).name
    except ValueError:
        raise CudaError(Status.INVALID_VALUE, f"unknown device attribute {attribute}") from None
    value[0] = known.get(name.removeprefix("cudaDevAttr"), 0)


@call
def cudaDeviceGetPCIBusId(text: Address, length: c_int, ordinal: c_int) -> None:
    _check_ordinal(ordinal)
    bus_id = b"0000:00:00.0\0"[:length]
    ctypes.memmove(text, bus_id, len(bus_id))


@call
def cudaDeviceSynchronize() -> None:
    device.streams.synchronize_device()


@call(after_fault=True)
def cuCtxGetCurrent(context: OutHandle) -> None:
    context[0] = _CONTEXT


@call(after_fault=True)
def cuCtxGetDevice(ordinal: OutInt) -> None:
    ordinal[0] = 0


@call
def cuStreamGetCtx(stream: Handle, context: OutHandle) -> None:
    device.stream(stream)
    context[0] = _CONTEXT


@functools.cache
def _c_string(text: str) -> ctypes.Array[ctypes.c_char]:
    """Cached, because the caller keeps the pointer."""
    return ctypes.create_string_buffer(text.encode())


@raw_call(c_int)
def cudaGetLastError() -> int:
    return device.fault.status if device.fault else 0


@raw_call(c_uint64, c_int)
def cudaGetErrorName(status: int) -> int:
    return ctypes.addressof(_c_string(bindings("runtime").cudaError_t(status).name))


@raw_call(c_uint64, c_int)
def cudaGetErrorString(status: int) -> int:
    return ctypes.addressof(_c_string(last_message(status) or f"status {status}"))


@raw_call(c_int, c_int, OutAddress)
def cuGetErrorName(status: int, name: OutAddress) -> int:
    names = {int(result): result.name for result in bindings("driver").CUresult}
    name[0] = ctypes.addressof(_c_string(names.get(status, "CUDA_ERROR_UNKNOWN")))
    return 0


@raw_call(c_int, c_int, OutAddress)
def cuGetErrorString(status: int, message: OutAddress) -> int:
    message[0] = cudaGetErrorString(status)
    return 0
