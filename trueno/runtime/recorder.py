"""`Recorder`: the launches of one program as they are collected, and their temporaries."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from trueno.core.errors import UnsupportedError
from trueno.core.symbols import has_sizes
from trueno.graph.custom import Kernel
from trueno.quant.host import Shape
from trueno.runtime.buffer import Buffer, memory_of
from trueno.runtime.driver import Builtin, Launch
from trueno.runtime.executor import Executor

T = TypeVar("T")


class OpenTable(NamedTuple):
    """One that can be made only when the sizes among its arguments are known."""

    buffer: Buffer
    make: Callable[..., NDArray[np.int32]]
    arguments: tuple[Any, ...]


class Recorder:
    def __init__(self, executor: Executor) -> None:
        self.executor, self.device = executor, executor.device
        self.limits, self.language = executor.limits, executor.driver.language
        self.features = executor.driver.features
        self.launches: list[Launch] = []
        #: By the index of its node.
        self.values: dict[int, Buffer] = {}
        #: Of the node that is being lowered.
        self.label = ""
        #: What kernels can find out of range, and the limit. They report by position, from 1.
        self.checks: list[tuple[str, int | None]] = []
        #: Where a kernel writes the number of a check that failed, and the value.
        self.fault = self.scratch((2,), "i32")
        self.open_tables: list[OpenTable] = []
        self._made: dict[Hashable, Any] = {}

    def scratch(self, shape: Shape, dtype: str = "f32") -> Buffer:
        return self.executor.describe(shape, dtype)

    def buffer(self, index: int) -> Buffer:
        return self.values[index]

    def launch(
        self,
        kernel: Kernel | Builtin,
        grid: int,
        buffers: Mapping[str, Buffer | None],
        params: Mapping[str, int | float],
        *,
        iterations: int = 0,
        nbytes: int | None = None,
    ) -> None:
        """`iterations` bounds one thread's loops. `nbytes` is for kernels that skip much data."""
        limit = self.limits.iterations
        if limit is not None and iterations > limit:
            raise UnsupportedError(
                f"{self.label}: a thread would loop {iterations:,} times, and "
                f"{self.device.info.name} stops at {limit:,}; use shorter rows or a shorter context"
            )
        bound = {name: buffer for name, buffer in buffers.items() if buffer is not None}
        touched = sum(memory_of(buffer).nbytes for buffer in bound.values())
        if grid:
            if isinstance(kernel, Builtin):
                kernel = kernel.for_launch(self.features, params)
            moved = touched if nbytes is None else nbytes
            params = {**params, "groups": grid}
            self.launches.append(Launch(kernel, bound, params, grid, self.label, moved))

    def table(self, values: NDArray[Any]) -> Buffer:
        """A small constant of 32-bit words, uploaded once however many launches read it."""
        key = values.tobytes()
        if key not in self._made:
            self._made[key] = self.device.upload(values.view(np.int32), "i32")
        table: Buffer = self._made[key]
        return table

    def table_of(
        self, words: int, make: Callable[..., NDArray[np.int32]], *arguments: Any
    ) -> Buffer:
        """The `table` of so many `words` that `make` gives, for numbers or shapes that may hold
        symbols."""
        key = make, arguments
        if key not in self._made:
            if has_sizes(arguments):
                self.open_tables.append(OpenTable(self.scratch((words,), "i32"), make, arguments))
                self._made[key] = self.open_tables[-1].buffer
            else:
                self._made[key] = self.table(make(*arguments))
        table: Buffer = self._made[key]
        return table

    def once(self, make: Callable[["Recorder"], T]) -> T:
        """What `make` gave the first time in this recording."""
        if make not in self._made:
            self._made[make] = make(self)
        made: T = self._made[make]
        return made

    def finish(self) -> None:
        """Let go of what `once` made, which refers back here, so that no cycle holds memory."""
        self._made.clear()

    def check(self, what: str, limit: int | None) -> int:
        """The number under which a kernel reports, in `fault`, a value that is out of range."""
        if (what, limit) not in self.checks:
            self.checks.append((what, limit))
        return self.checks.index((what, limit)) + 1
