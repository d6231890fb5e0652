"""Modules, kernels and launches."""

import ctypes
import functools
import math
from ctypes import POINTER, c_char_p, c_int, c_uint, c_uint64

from ..arguments import check_arguments
from ..device import device
from ..errors import CudaError, Status
from ..hook import bindings, call
from ..kernels import Dim, Kernel, Launch, Module
from .types import Address, Handle, OutAddress, OutHandle, OutInt, OutSize, Size


@call
def cuModuleLoadData(module: OutHandle, image: c_char_p) -> None:
    module[0] = device.add(Module(image, device.memory))


@call(always=True)
def cuModuleUnload(handle: Handle) -> None:
    module = device.remove(handle, Module)
    if module.addresses:
        device.finish_work()
    for address in module.addresses.values():
        device.memory.free(address)
    for kernel in module.kernels.values():
        device.remove(kernel, Kernel)


@call
def cuModuleGetFunction(kernel: OutHandle, handle: Handle, name: c_char_p) -> None:
    module, name = device.get(handle, Module), name.decode()
    if name not in module.kernels:
        module.kernels[name] = device.add(Kernel(module, name))
    kernel[0] = module.kernels[name]


@call
def cuModuleGetGlobal(address: OutAddress, size: OutSize, handle: Handle, name: c_char_p) -> None:
    module, name = device.get(handle, Module), name.decode()
    if name not in module.addresses:
        raise CudaError(Status.NOT_FOUND, f"the module has no variable named {name}")
    address[0] = module.addresses[name]
    if size:
        size[0] = module.ptx.variables[name].size


def _attribute_name(attribute: int) -> str:
    name = bindings("driver").CUfunction_attribute(attribute).name
    return name.removeprefix("CU_FUNC_ATTRIBUTE_")


@call
def cuFuncGetAttribute(value: OutInt, attribute: c_int, handle: Handle) -> None:
    kernel, name = device.get(handle, Kernel), _attribute_name(attribute)
    values = {
        "MAX_THREADS_PER_BLOCK": kernel.max_threads,
        "SHARED_SIZE_BYTES": kernel.code.static_shared_size,
        "CONST_SIZE_BYTES": 0,
        "LOCAL_SIZE_BYTES": kernel.code.local_size,
        "NUM_REGS": 32,  # only ptxas knows
        "PTX_VERSION": device.settings.compute_capability,
        "BINARY_VERSION": device.settings.compute_capability,
        "CACHE_MODE_CA": 0,
        "MAX_DYNAMIC_SHARED_SIZE_BYTES": kernel.max_dynamic_shared,
        "PREFERRED_SHARED_MEMORY_CARVEOUT": -1,
    }
    if name not in values:
        raise CudaError(Status.NOT_SUPPORTED, f"the simulator does not implement {name}")
    value[0] = values[name]


@call
def cuFuncSetAttribute(handle: Handle, attribute: c_int, value: c_int) -> None:
    kernel, name = device.get(handle, Kernel), _attribute_name(attribute)
    if name == "MAX_DYNAMIC_SHARED_SIZE_BYTES":
        limit = device.settings.max_shared_memory - kernel.code.static_shared_size
        if not 0 <= value <= limit:
            message = f"kernel {kernel.name} can have {limit} bytes of dynamic shared memory"
            raise CudaError(Status.INVALID_VALUE, f"{message}, not {value}")
        kernel.max_dynamic_shared = value
    elif name != "PREFERRED_SHARED_MEMORY_CARVEOUT":
        raise CudaError(Status.INVALID_VALUE, f"{name} cannot be set")


@call
def cuOccupancyMaxActiveBlocksPerMultiprocessor(
    blocks: OutInt, handle: Handle, threads: c_int, dynamic_shared: Size
) -> None:
    shared = device.get(handle, Kernel).code.static_shared_size + dynamic_shared
    by_threads = 64 // math.ceil(threads / 32)
    blocks[0] = min(32, by_threads, device.settings.max_shared_memory // max(shared, 1))


@call
def cuLaunchKernel(
    handle: Handle,
    grid_x: c_uint,
    grid_y: c_uint,
    grid_z: c_uint,
    block_x: c_uint,
    block_y: c_uint,
    block_z: c_uint,
    dynamic_shared: c_uint,
    stream: Handle,
    arguments: POINTER(c_uint64),
    extra: Address,
) -> None:
    grid, block = (grid_x, grid_y, grid_z), (block_x, block_y, block_z)
    _launch(handle, grid, block, dynamic_shared, stream, arguments, extra, is_dependent=False)


class _LaunchAttribute(ctypes.Structure):
    """CUlaunchAttribute, whose value is a union of 64 bytes."""

    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("dynamic_shared", c_uint),
        ("stream", Handle),
        ("attributes", POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


_PROGRAMMATIC_STREAM_SERIALIZATION = 6


@call
def cuLaunchKernelEx(
    configuration: POINTER(_LaunchConfig),
    handle: Handle,
    arguments: POINTER(c_uint64),
    extra: Address,
) -> None:
    for counters in device.counters:
        counters.calls["cuLaunchKernel"] += 1  # One name counts every direct launch.
    config, is_dependent = configuration[0], False
    for attribute in config.attributes[: config.attribute_count]:
        if attribute.id != _PROGRAMMATIC_STREAM_SERIALIZATION:
            message = f"the simulator does not implement the launch attribute {attribute.id}"
            raise CudaError(Status.NOT_SUPPORTED, message)
        is_dependent = bool(attribute.value[0])
    if is_dependent and device.settings.compute_capability < 90:
        raise CudaError(Status.NOT_SUPPORTED, "a dependent launch needs sm_90 or later")
    grid, block, stream = tuple(config.grid), tuple(config.block), config.stream
    _launch(handle, grid, block, config.dynamic_shared, stream, arguments, extra, is_dependent)


def _launch(
    handle: int,
    grid: Dim,
    block: Dim,
    dynamic_shared: int,
    stream: int,
    arguments: POINTER(c_uint64),
    extra: int,
    is_dependent: bool,
) -> None:
    if extra:
        raise CudaError(Status.NOT_SUPPORTED, "the simulator does not implement `extra` arguments")
    kernel = device.get(handle, Kernel)
    kernel.check_launch(grid, block, dynamic_shared)
    if not is_dependent:  # CuPy makes no such launch, and a vain search for its list takes long.
        check_arguments(kernel, arguments)
    parameters = b""
    for index, (offset, size) in enumerate(kernel.code.parameters):
        parameters = parameters.ljust(offset, b"\0") + ctypes.string_at(arguments[index], size)
    launch = Launch(kernel, grid, block, dynamic_shared, parameters, is_dependent)
    device.streams.submit(device.stream(stream), functools.partial(device.run, launch))
