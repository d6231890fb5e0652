"""The C++ runtime, and the structures of `native/runtime.h` that cross into it."""

import ctypes
import functools
from ctypes import POINTER, Structure, c_bool, c_char, c_uint32, c_uint64, c_void_p

from . import toolchain

Dim = c_uint32 * 3
Range = c_uint32 * 2


class Launch(Structure):
    _fields_ = (
        ("entry", c_void_p),
        ("parameters", c_void_p),
        ("module_variables", POINTER(c_uint64)),
        ("shared_ranges", POINTER(Range)),
        ("grid", Dim),
        ("block", Dim),
        ("parameter_size", c_uint32),
        ("shared_range_count", c_uint32),
        ("local_size", c_uint32),
        ("site_count", c_uint32),
        ("seed", c_uint32),
        ("counting", c_bool),
        ("trap_uninitialized", c_bool),
        ("is_dependent", c_bool),
    )


class Fault(Structure):
    _fields_ = (
        ("kind", c_char * 64),
        ("detail", c_char * 192),
        ("address", c_uint64),
        ("site", c_uint32),
        ("block", Dim),
        ("thread", Dim),
    )


class Count(Structure):
    _fields_ = (
        ("address", c_uint64),
        ("executions", c_uint64),
        ("sectors", c_uint64),
        ("conflicts", c_uint64),
        ("site", c_uint32),
        ("is_store", c_uint32),
    )


@functools.cache
def library() -> ctypes.CDLL:
    # Global, because kernels link against it when they load.
    runtime = ctypes.CDLL(str(toolchain.build_runtime()), ctypes.RTLD_GLOBAL)
    for function, result, arguments in (
        (runtime.sim_allocate, c_uint64, [c_uint64]),
        (runtime.sim_free, None, [c_uint64, c_uint64]),
        (runtime.sim_launch, POINTER(Fault), [POINTER(Launch)]),
        (runtime.sim_counts, POINTER(Count), [POINTER(c_uint64)]),
    ):
        function.restype, function.argtypes = result, arguments
    return runtime


def load_kernel(name: str, source: str) -> int:
    """Builds a translated kernel, and returns the address of its entry point."""
    library()
    kernel = ctypes.CDLL(str(toolchain.build_kernel(name, source)))
    return ctypes.cast(kernel.entry, c_void_p).value


def last_counts() -> list[Count]:
    length = c_uint64()
    return library().sim_counts(length)[: length.value]
