"""What the parts of the native dispatcher share."""

from collections.abc import Mapping
from typing import TypeAlias

from trueno.backends.cpu.driver import NativeDriver
from trueno.backends.cpu.llvm.code import Routine
from trueno.core.numbers import ceil_div
from trueno.kernels.lowering.part import Part
from trueno.runtime.buffer import Buffer
from trueno.runtime.executor import Executor
from trueno.runtime.recorder import Recorder

#: A kernel's buffers and numbers, by name. It ignores those that it has no slot for.
Given: TypeAlias = dict[str, Buffer | float | None]
#: Fewer values than this take less time than handing them to another thread.
_SHARE_VALUES = 4096


def driver_of(executor: Executor) -> NativeDriver:
    assert isinstance(executor.driver, NativeDriver)
    return executor.driver


class NativePart(Part):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        driver = driver_of(recorder.executor)
        self.processor, self.threads = driver.processor, driver.pool.threads

    def launch(
        self, kernel: Routine, tasks: int, work: int, given: Mapping[str, Buffer | float | None]
    ) -> None:
        """`work` is about how many values a task goes through."""
        given = {"fault": self.recorder.fault, **given}
        used = {name: given[name] for name in kernel.slots if isinstance(name, str)}
        buffers = {name: x for name, x in used.items() if isinstance(x, Buffer)}
        numbers = {name: x for name, x in used.items() if isinstance(x, int | float)}
        numbers["grain"] = ceil_div(_SHARE_VALUES, max(work, 1))
        self.recorder.launch(kernel, tasks, buffers, numbers)
