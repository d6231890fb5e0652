"""Compiles CUDA C++ with NVRTC. CuPy keeps the binaries on disk."""

import re
from collections.abc import Callable
from functools import partial

import cupy

from trueno.backends.cuda.signature import Signature
from trueno.core.errors import CompileError
from trueno.graph.custom import Kernel
from trueno.kernels.templates import Shader
from trueno.runtime.driver import Builtin, Launch

OPTIONS = ("-std=c++17",)
_PLACE = re.compile(r"^(?:.*[0-9a-f]\.cubin\.cu)?\((\d+)\): (?=(?:catastrophic )?(\w+))", re.M)
_SUMMARY = re.compile(r"^\d+ .*detected in the compilation of .*", re.M)


class Pipeline:
    """A `Shader` with the define SHARED_BYTES gets that much dynamic shared memory."""

    def __init__(self, kernel: Kernel | Builtin) -> None:
        source = kernel.source("cuda") if isinstance(kernel, Builtin) else kernel.cuda or ""
        module = cupy.RawModule(code=source, options=OPTIONS)
        try:
            module.compile()
        except cupy.cuda.compiler.CompileException as error:
            raise CompileError(_explain(kernel.name, source, str(error))) from None
        self._signature = Signature.parse(kernel.name, source)
        self._function = module.get_function(self._signature.function)
        self._threads = kernel.threads
        defines = dict(kernel.defines) if isinstance(kernel, Shader) else {}
        self._shared_bytes: int = defines.get("SHARED_BYTES", 0)
        if self._shared_bytes:
            self._function.max_dynamic_shared_size_bytes = self._shared_bytes
        # Asking also makes the driver load the function now, and not in the middle of a capture.
        most = self._function.max_threads_per_block
        if kernel.threads > most:
            raise CompileError(
                f"{kernel.name}: threads is {kernel.threads}, but its registers "
                f"and __launch_bounds__ allow {most}"
            )

    def bind(self, launch: Launch) -> Callable[[], None]:
        """The result queues `launch` on the current stream."""
        arguments = self._signature.arguments(launch)
        grid, block = (launch.grid,), (self._threads,)
        return partial(self._function, grid, block, arguments, shared_mem=self._shared_bytes)


def _explain(name: str, source: str, report: str) -> str:
    """The compiler's report, after the line that it is about, as its author wrote it."""
    lines = source.splitlines()
    numbers = [int(number) for number, kind in _PLACE.findall(report) if kind == "error"]
    number = next((n for n in numbers if 0 < n <= len(lines)), None)
    place = f" at line {number}: {lines[number - 1].strip()}" if number else ":"
    details = _SUMMARY.sub("", _PLACE.sub(r"line \1: ", report)).strip()
    return f"{name} does not compile{place}\n{details}"
