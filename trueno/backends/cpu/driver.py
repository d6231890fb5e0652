"""The driver for native code. It shares host memory, copies and NumPy's launches with NumPy's."""

import math
import struct
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueno.backends.cpu.cores import usable_threads
from trueno.backends.cpu.kernels.weights import pack
from trueno.backends.cpu.llvm.code import Routine
from trueno.backends.cpu.llvm.compiler import Loaded, load
from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.memory import aligned, has_slack
from trueno.backends.cpu.pool import LaunchRow, Pool
from trueno.backends.cpu.reference import NumpyDriver
from trueno.core.numbers import ceil_div
from trueno.graph.custom import Kernel
from trueno.quant.array import QuantizedArray
from trueno.quant.formats import FORMATS
from trueno.quant.host import Shape
from trueno.runtime.buffer import memory_of
from trueno.runtime.driver import Builtin, Bytes, DeviceInfo, Launch, Numbers

#: A smaller array is copied sooner than a run's slots are pointed at it.
_LEAST_STAND_IN_BYTES = 2**16
_TASKS, _GRAIN = map(LaunchRow._fields.index, ("tasks", "grain"))
#: A kernel's code, and that of the routines that it calls.
LoadedRoutines = Mapping[Routine, Loaded]


class _BoundKernel(NamedTuple):
    kernel: Routine
    routines: LoadedRoutines
    tasks: int
    #: Its arrays and numbers, by name.
    arguments: Mapping[str, Any]

    @classmethod
    def of(cls, launch: Launch, routines: LoadedRoutines) -> "_BoundKernel":
        assert isinstance(launch.kernel, Routine)
        arrays = {name: memory_of(buffer).handle for name, buffer in launch.buffers.items()}
        return cls(launch.kernel, routines, launch.grid, {**launch.params, **arrays})

    def slots(self) -> list[int]:
        return [
            _as_word(self.arguments[slot]) if isinstance(slot, str) else self.routines[slot].address
            for slot in self.kernel.slots
        ]

    def slots_with_arrays(self) -> list[bool]:
        names = {name for name, x in self.arguments.items() if isinstance(x, np.ndarray)}
        return [slot in names for slot in self.kernel.slots]


def _as_word(argument: Bytes | float) -> int:
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data
    if isinstance(argument, float):
        return int(struct.unpack("q", struct.pack("d", argument))[0])
    return argument


class _NativeRun:
    """Launches that follow one another with no NumPy between them."""

    def __init__(
        self, pool: Pool, kernels: Sequence[_BoundKernel], stand_ins: Mapping[int, Bytes]
    ) -> None:
        """`stand_ins` is the driver's, which changes from run to run."""
        self._pool, self._stand_ins = pool, stand_ins
        # The table holds only addresses, so the arrays and the code are kept here.
        self._kernels = kernels
        slots = [bound.slots() for bound in kernels]
        self._slots = np.array([word for words in slots for word in words], np.int64)
        self._is_address = np.array([x for bound in kernels for x in bound.slots_with_arrays()])
        self._starts = starts = list(accumulate(map(len, slots), initial=0))
        rows = [
            LaunchRow(
                bound.routines[bound.kernel].address,
                self._slots[start:].ctypes.data,
                bound.tasks,
                bound.arguments.get("grain", 1),
            )
            for bound, start in zip(kernels, starts, strict=False)
        ]
        self._table = np.array(rows, np.int64)
        self._useful_threads = _useful_threads(self._table)

    @cached_property
    def _slot_numbers(self) -> list[dict[object, int]]:
        pairs = zip(self._kernels, self._starts, strict=False)
        return [{slot: n for n, slot in enumerate(x.kernel.slots, start)} for x, start in pairs]

    def renumber(self, launches: Mapping[int, Numbers]) -> None:
        # A late helper may still be reading the last run's table, and must find no new task in it.
        self._table = self._table.copy()
        for place, (grid, params) in launches.items():
            slots = self._slot_numbers[place]
            for name in params.keys() & slots.keys():
                self._slots[slots[name]] = params[name]
            self._table[place, _TASKS] = grid
            if "grain" in params:
                self._table[place, _GRAIN] = params["grain"]
        self._useful_threads = _useful_threads(self._table)

    def __call__(self) -> None:
        own_slots = self._slots.copy()
        for address, array in self._stand_ins.items():
            self._slots[self._is_address & (own_slots == address)] = array.ctypes.data
        try:
            self._pool.run(self._table, self._useful_threads)
        finally:
            self._slots[:] = own_slots

    def time(self) -> list[float]:
        seconds = []
        for n in range(len(self._table)):
            started = time.perf_counter()
            self._pool.run(self._table[n : n + 1], self._useful_threads)
            seconds.append(time.perf_counter() - started)
        return seconds


def _useful_threads(table: NDArray[np.int64]) -> int:
    return int(np.ceil(table[:, _TASKS] / table[:, _GRAIN]).max())


#: Of one core on int8: between what AVX2 and AVX-512 VNNI do.
_PRODUCTS_PER_SECOND = 6e10


class NativeDriver(NumpyDriver):
    resizes = True

    def __init__(self, info: DeviceInfo, processor: Processor, threads: int | None) -> None:
        super().__init__(info)
        self.processor, self.pool = processor, Pool(processor, threads or usable_threads())
        #: The kernels of the maps that were lowered last, for `kernels/generated.py`.
        self.maps: dict[Hashable, Any] = {}
        rate = self.pool.threads * _PRODUCTS_PER_SECOND
        self.limits = replace(self.limits, products_per_second=rate)

    def allocate(self, nbytes: int, zeroed: bool) -> Bytes:
        return aligned(nbytes)

    def can_stand_in(self, data: Bytes) -> bool:
        return data.size >= _LEAST_STAND_IN_BYTES and has_slack(data)

    def new_stand_in(self, nbytes: int) -> Bytes | None:
        return aligned(nbytes, zeroed=False) if nbytes >= _LEAST_STAND_IN_BYTES else None

    def packed_bytes(self, dtype: str, shape: Shape) -> int:
        *rows, columns = shape or (1,)
        panel = self.processor.panel
        panels = ceil_div(math.prod(rows), panel)
        return FORMATS[dtype].nbytes((panels * panel, columns))

    def write_weights(self, handle: Bytes, weights: QuantizedArray) -> int:
        source = np.ascontiguousarray(weights.data)
        rows, row_bytes = source.size // source.shape[-1], source.shape[-1]
        arguments = {"source": source, "out": handle, "rows": rows, "row_bytes": row_bytes}
        kernel = pack(self.processor, weights.dtype)
        panels = ceil_div(rows, self.processor.panel)
        _NativeRun(self.pool, [_BoundKernel(kernel, self._load(kernel), panels, arguments)], {})()
        return self.packed_bytes(weights.dtype, weights.shape)

    def compile(self, kernel: Kernel | Builtin) -> Any:
        return self._load(kernel) if isinstance(kernel, Routine) else None

    def record(
        self, launches: Sequence[Launch], pipelines: Sequence[Any]
    ) -> list[Callable[[], None]]:
        steps: list[Callable[[], None]] = []
        pairs = zip(launches, pipelines, strict=True)
        for is_numpy, run in groupby(pairs, lambda pair: pair[1] is None):
            if is_numpy:
                steps += [self.bind(launch) for launch, _ in run]
            else:
                kernels = [_BoundKernel.of(*pair) for pair in run]
                steps.append(_NativeRun(self.pool, kernels, self.stand_ins))
        return steps

    def renumber(self, recording: list[_NativeRun], launches: Mapping[int, Numbers]) -> None:
        (run,) = recording
        run.renumber(launches)

    def time(self, recording: list[Callable[[], None]]) -> list[float]:
        seconds = []
        for step in recording:
            seconds += step.time() if isinstance(step, _NativeRun) else super().time([step])
        return seconds

    def close(self) -> None:
        self.pool.close()

    def _load(self, kernel: Routine) -> LoadedRoutines:
        routines = [kernel, *(slot for slot in kernel.slots if isinstance(slot, Routine))]
        return {routine: load(routine.text, self.processor) for routine in routines}
