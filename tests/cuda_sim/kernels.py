"""Loaded modules, their kernels, and the limits on a launch."""

import ctypes
import math
from dataclasses import dataclass

from . import ptx, runtime
from .errors import CudaError, Status
from .memory import Memory
from .ptx.parse import Variable, parse_integer
from .settings import DEFAULT_SHARED_MEMORY, MAX_BLOCK, MAX_GRID, MAX_PARAMETER_BYTES, MAX_THREADS

Dim = tuple[int, int, int]


class Module:
    def __init__(self, image: bytes, memory: Memory) -> None:
        if image.startswith(b"\x7fELF"):
            raise CudaError(Status.INVALID_IMAGE, "the simulator runs PTX, and this is a cubin")
        try:
            self.ptx = ptx.parse(image.decode())
            self.addresses = {
                name: memory.allocate(variable.size)
                for name, variable in self.ptx.variables.items()
                if variable.space != "shared"
            }
            for name in self.addresses:
                self._initialize(self.ptx.variables[name])
        except ptx.UnsupportedPTX as error:
            raise CudaError(Status.INVALID_PTX, f"unsupported PTX: {error}") from None
        table = [self.addresses.get(name, 0) for name in self.ptx.variables]
        self.variable_table = (ctypes.c_uint64 * len(table))(*table)
        self.kernels: dict[str, int] = {}  # the handles given out

    def _initialize(self, variable: Variable) -> None:
        width = int(variable.type[1:]) // 8
        values = (
            self.addresses.get(text.removeprefix("generic(").rstrip(")")) or parse_integer(text)
            for text in variable.initializer
        )
        data = b"".join((value % 256**width).to_bytes(width, "little") for value in values)
        data = data.ljust(variable.size, b"\0")
        ctypes.memmove(self.addresses[variable.name], data, variable.size)


class Kernel:
    def __init__(self, module: Module, name: str) -> None:
        function = module.ptx.functions.get(name)
        if not function or not function.is_kernel:
            raise CudaError(Status.NOT_FOUND, f"the module has no kernel named {name}")
        self.name = name
        self.module = module
        try:
            self.code = ptx.translate(module.ptx, function)
        except ptx.UnsupportedPTX as error:
            message = f"unsupported PTX in kernel {name}: {error}"
            raise CudaError(Status.INVALID_PTX, message) from None
        for what, size, limit in (
            ("static shared memory", self.code.static_shared_size, DEFAULT_SHARED_MEMORY),
            ("parameters", self.code.parameter_size, MAX_PARAMETER_BYTES),
        ):
            if size > limit:
                message = f"kernel {name} has {size} bytes of {what}; the limit is {limit}"
                raise CudaError(Status.INVALID_PTX, message)
        self.max_threads = math.prod(function.directives.get("maxntid", [MAX_THREADS]))
        self.required_block = function.directives.get("reqntid")
        self.max_dynamic_shared = DEFAULT_SHARED_MEMORY - self.code.static_shared_size
        self.entry = runtime.load_kernel(name, self.code.source)

    def check_launch(self, grid: Dim, block: Dim, dynamic_shared: int) -> None:
        if not all(0 < size <= limit for size, limit in zip(grid, MAX_GRID, strict=True)):
            problem = f"grid {grid} is empty or exceeds {MAX_GRID}"
        elif not all(0 < size <= limit for size, limit in zip(block, MAX_BLOCK, strict=True)):
            problem = f"block {block} is empty or exceeds {MAX_BLOCK}"
        elif math.prod(block) > self.max_threads:
            problem = f"block {block} exceeds {self.max_threads} threads"
        elif self.required_block and (*self.required_block, 1, 1)[:3] != block:
            problem = f"block {block} is not the required {self.required_block}"
        elif dynamic_shared > self.max_dynamic_shared:
            problem = (
                f"{dynamic_shared} bytes of dynamic shared memory exceed its "
                f"max_dynamic_shared_size_bytes, {self.max_dynamic_shared}"
            )
        else:
            return
        raise CudaError(Status.INVALID_VALUE, f"cannot launch kernel {self.name}: {problem}")


@dataclass
class Launch:
    """A launch with its arguments copied, ready to be run any number of times."""

    kernel: Kernel
    grid: Dim
    block: Dim
    dynamic_shared: int
    parameters: bytes
    #: Whether it may start before the launch before it has ended.
    is_dependent: bool = False

    def __post_init__(self) -> None:
        code = self.kernel.code
        dynamic = (code.dynamic_shared_start, code.dynamic_shared_start + self.dynamic_shared)
        ranges = [*code.shared_ranges, dynamic]
        self.request = runtime.Launch(
            entry=self.kernel.entry,
            parameters=ctypes.cast(self.parameters, ctypes.c_void_p),
            module_variables=self.kernel.module.variable_table,
            shared_ranges=(runtime.Range * len(ranges))(*ranges),
            grid=self.grid,
            block=self.block,
            parameter_size=len(self.parameters),
            shared_range_count=len(ranges),
            local_size=-(-code.local_size // 16) * 16,
            site_count=len(code.sites),
            is_dependent=self.is_dependent,
        )
