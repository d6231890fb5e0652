"""The driver for native code. It shares host memory, copies and NumPy's launches with NumPy's."""

import struct
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from trueno.backends.cpu.kernels.weights import LAYOUTS, pack
from trueno.backends.cpu.llvm.code import Routine
from trueno.backends.cpu.llvm.compiler import address_of
from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.memory import aligned
from trueno.backends.cpu.pool import Pool, usable_threads
from trueno.backends.cpu.reference import NumpyDriver
from trueno.core.numbers import ceil_div
from trueno.graph.custom import Kernel
from trueno.quant.array import QuantizedArray
from trueno.quant.formats import FORMATS
from trueno.quant.host import Shape
from trueno.runtime.buffer import memory_of
from trueno.runtime.driver import Builtin, Bytes, DeviceInfo, Launch

#: The address of a kernel, and those of the routines that it calls.
Pipeline = Mapping[Routine, int]


class _Native:
    """Launches that follow one another with no NumPy between them."""

    def __init__(
        self, pool: Pool, launches: Sequence[tuple[Routine, Pipeline, int, Mapping[str, Any]]]
    ) -> None:
        """Each is a kernel, its pipeline, its tasks, and its arrays and numbers by name."""
        self._pool = pool
        # Slots hold only addresses, so the arrays are kept here.
        self._given = [given for *_, given in launches]
        self._slots = [
            np.array([_word(given[x] if isinstance(x, str) else found[x]) for x in kernel.slots])
            for kernel, found, _, given in launches
        ]
        rows = [
            (found[kernel], slots.ctypes.data, tasks, given.get("grain", 1))
            for (kernel, found, tasks, given), slots in zip(launches, self._slots, strict=True)
        ]
        self._table = np.array(rows, np.int64)
        self._width = max(ceil_div(tasks, grain) for *_, tasks, grain in rows)

    def __call__(self) -> None:
        self._pool.run(self._table, self._width)

    def time(self) -> list[float]:
        seconds = []
        for n in range(len(self._table)):
            started = time.perf_counter()
            self._pool.run(self._table[n : n + 1], self._width)
            seconds.append(time.perf_counter() - started)
        return seconds


def _word(value: Any) -> np.int64:
    if isinstance(value, float):
        return np.int64(struct.unpack("q", struct.pack("d", value))[0])
    return np.int64(value.ctypes.data if isinstance(value, np.ndarray) else value)


class NativeDriver(NumpyDriver):
    def __init__(self, info: DeviceInfo, processor: Processor, threads: int | None) -> None:
        super().__init__(info)
        self.processor, self.pool = processor, Pool(processor, threads or usable_threads())

    def allocate(self, nbytes: int, zeroed: bool) -> Bytes:
        return aligned(nbytes)

    def packed_bytes(self, dtype: str, shape: Shape) -> int:
        *rows, columns = shape or (1,)
        panel = self.processor.panel
        panels = ceil_div(int(np.prod(rows)), panel)
        return FORMATS[dtype].nbytes((panels * panel, columns))

    def write_weights(self, handle: Bytes, weights: QuantizedArray) -> int:
        source = np.ascontiguousarray(weights.data)
        rows, row_bytes = source.size // source.shape[-1], source.shape[-1]
        given = {"source": source, "out": handle, "rows": rows, "row_bytes": row_bytes}
        kernel = pack(self.processor, LAYOUTS[weights.dtype])
        panels = ceil_div(rows, self.processor.panel)
        _Native(self.pool, [(kernel, self._pipeline(kernel), panels, given)])()
        return self.packed_bytes(weights.dtype, weights.shape)

    def compile(self, kernel: Kernel | Builtin) -> Any:
        return self._pipeline(kernel) if isinstance(kernel, Routine) else None

    def record(
        self, launches: Sequence[Launch], pipelines: Sequence[Any]
    ) -> list[Callable[[], None]]:
        steps: list[Callable[[], None]] = []
        pairs = zip(launches, pipelines, strict=True)
        for is_numpy, run in groupby(pairs, lambda pair: pair[1] is None):
            if is_numpy:
                steps += [self.bind(launch) for launch, _ in run]
            else:
                steps.append(_Native(self.pool, [_resolved(*pair) for pair in run]))
        return steps

    def time(self, recording: list[Callable[[], None]]) -> list[float]:
        plain = super().time
        return [x for s in recording for x in (s.time() if isinstance(s, _Native) else plain([s]))]

    def close(self) -> None:
        self.pool.close()

    def _pipeline(self, kernel: Routine) -> Pipeline:
        routines = [kernel, *(slot for slot in kernel.slots if isinstance(slot, Routine))]
        return {routine: address_of(routine.text, self.processor) for routine in routines}


def _resolved(launch: Launch, pipeline: Pipeline) -> tuple[Any, Pipeline, int, dict[str, Any]]:
    arrays = {name: memory_of(buffer).handle for name, buffer in launch.buffers.items()}
    return launch.kernel, pipeline, launch.grid, {**launch.params, **arrays}
