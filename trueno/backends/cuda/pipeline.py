"""Compiles CUDA C++ with NVRTC, and launches the result."""

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cupy
import numpy as np

from trueno.backends.cuda.signature import Signature
from trueno.core.code_cache import cached_code
from trueno.core.errors import CompileError
from trueno.graph.custom import Kernel
from trueno.kernels.templates import Shader
from trueno.runtime.driver import Builtin, Launch

#: CuPy flushes subnormals in every kernel that it compiles, so trueno's own kernels do too.
OPTIONS = ("-std=c++17", "-ftz=true")
_PLACE = re.compile(r"^(?:.*[0-9a-f]\.cubin\.cu)?\((\d+)\): (?=(?:catastrophic )?(\w+))", re.M)
_SUMMARY = re.compile(r"^\d+ .*detected in the compilation of .*", re.M)
_driver = cupy.cuda.driver


class Pipeline:
    """A `Shader` with the define SHARED_BYTES gets that much dynamic shared memory."""

    def __init__(self, kernel: Kernel | Builtin) -> None:
        is_builtin = isinstance(kernel, Builtin)
        source = kernel.source("cuda") if isinstance(kernel, Builtin) else kernel.cuda or ""
        try:
            module = _builtin_module(source) if is_builtin else _users_module(source)
        except cupy.cuda.compiler.CompileException as error:
            raise CompileError(_explain(kernel.name, source, str(error))) from None
        self._signature = Signature.parse(kernel.name, source)
        self._function = module.get_function(self._signature.function)
        self._threads = kernel.threads
        # Only a kernel that waits for those before it may start early.
        self._starts_early = is_builtin and "griddepcontrol.wait" in source
        defines = dict(kernel.defines) if isinstance(kernel, Shader) else {}
        self._shared_bytes: int = defines.get("SHARED_BYTES", 0)
        if self._shared_bytes:
            limit = _driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _driver.funcSetAttribute(self._function.ptr, limit, self._shared_bytes)
        # Asking also makes the driver load the function now, and not in the middle of a capture.
        most = _driver.funcGetAttribute(
            _driver.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, self._function.ptr
        )
        if kernel.threads > most:
            raise CompileError(
                f"{kernel.name}: threads is {kernel.threads}, but its registers "
                f"and __launch_bounds__ allow {most}"
            )

    def bind(self, launch: Launch) -> Callable[[], None]:
        """The result queues `launch` on the current stream."""
        arguments = self._signature.arguments(launch)
        if self._starts_early:
            return self._dependent_launch(launch.grid, arguments)
        grid, block = (launch.grid,), (self._threads,)
        return partial(self._function, grid, block, arguments, shared_mem=self._shared_bytes)

    def _dependent_launch(self, grid: int, arguments: Sequence[np.generic]) -> Callable[[], None]:
        """CuPy's own launch has no option for it."""
        from cuda.bindings import driver

        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self._threads, 1, 1
        config.sharedMemBytes = self._shared_bytes
        config.attrs, config.numAttrs = [early], 1
        # CUDA takes a list of addresses. Each value gets eight bytes, which aligns them all.
        padded = b"".join(argument.tobytes().ljust(8, b"\0") for argument in arguments)
        values = np.frombuffer(padded, np.uint64).copy()

        def launch() -> None:
            addresses = values.ctypes.data + 8 * np.arange(len(values), dtype=np.uint64)
            config.hStream = cupy.cuda.get_current_stream().ptr
            (status,) = driver.cuLaunchKernelEx(
                config, self._function.ptr, addresses.ctypes.data, 0
            )
            if status != driver.CUresult.CUDA_SUCCESS:
                raise _driver.CUDADriverError(int(status))

        return launch


def _builtin_module(source: str) -> Any:
    """`jit` can generate any number of kernels. CuPy's caches would keep them all for ever, in
    memory and on disk, so these do without."""

    def compile_source() -> bytes:
        code: bytes
        code, _ = cupy.cuda.compiler.compile_using_nvrtc(source, OPTIONS, cache_in_memory=True)
        return code

    target = cupy.cuda.Device().compute_capability, os.environ.get("CUPY_COMPILE_WITH_PTX")
    identity = repr((cupy.cuda.nvrtc.getVersion(), target, OPTIONS, source))
    module = cupy.cuda.function.Module()
    module.load(cached_code("cuda", identity, compile_source))
    return module


def _users_module(source: str) -> Any:
    """It may include the toolkit's headers, which CuPy knows how to find."""
    module = cupy.RawModule(code=source, options=("-std=c++17",))
    module.compile()
    return module.module


def _explain(name: str, source: str, report: str) -> str:
    """The compiler's report, after the line that it is about, as its author wrote it."""
    lines = source.splitlines()
    numbers = [int(number) for number, kind in _PLACE.findall(report) if kind == "error"]
    number = next((n for n in numbers if 0 < n <= len(lines)), None)
    place = f" at line {number}: {lines[number - 1].strip()}" if number else ":"
    details = _SUMMARY.sub("", _PLACE.sub(r"line \1: ", report)).strip()
    return f"{name} does not compile{place}\n{details}"
