"""What the parts of the native dispatcher share."""

from collections.abc import Mapping
from typing import TypeAlias

from trueno.backends.cpu.driver import NativeDriver
from trueno.backends.cpu.llvm.code import Routine
from trueno.backends.cpu.llvm.values import BITS
from trueno.core.dtypes import DTYPES
from trueno.core.numbers import ceil_div
from trueno.core.symbols import larger
from trueno.kernels.lowering.part import Part
from trueno.runtime.buffer import Buffer
from trueno.runtime.executor import Executor
from trueno.runtime.recorder import Recorder

#: A kernel's buffers and numbers, by name. It ignores those that it has no slot for.
Arguments: TypeAlias = dict[str, Buffer | float | None]
#: Fewer values than this take less time than handing them to another thread.
_LEAST_SHARED_VALUES = 4096


def driver_of(executor: Executor) -> NativeDriver:
    assert isinstance(executor.driver, NativeDriver)
    return executor.driver


def stored_kind(buffer: Buffer) -> str:
    """The kind of its values in memory."""
    return DTYPES[buffer.dtype].stored.name


class NativePart(Part):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        driver = driver_of(recorder.executor)
        self.processor, self.threads = driver.processor, driver.pool.threads

    def launch(
        self,
        kernel: Routine,
        arguments: Mapping[str, Buffer | float | None],
        *,
        tasks: int,
        task_values: int,
    ) -> None:
        """`task_values` is about how many values a task goes through."""
        arguments = {"fault": self.recorder.fault, **arguments}
        used = {name: arguments[name] for name in kernel.slots if isinstance(name, str)}
        buffers = {name: x for name, x in used.items() if isinstance(x, Buffer)}
        numbers = {name: x for name, x in used.items() if not isinstance(x, Buffer | None)}
        numbers["grain"] = ceil_div(_LEAST_SHARED_VALUES, larger(task_values, 1))
        self.recorder.launch(kernel, tasks, buffers, numbers)

    def scratch_of(self, kind: str, count: int) -> Buffer:
        """A temporary for values of any kind, including those that no tensor has."""
        return self.recorder.scratch((ceil_div(count * BITS[kind], 32),), "i32")
