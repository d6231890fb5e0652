"""`Executor`: a device's driver, worker, memory and counters. Every front end runs through it."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueno.core.config import Config
from trueno.core.dtypes import DTYPES
from trueno.core.errors import InvalidTypeError, InvalidValueError, OutOfMemoryError
from trueno.core.numbers import round_up
from trueno.graph.builder import ComputeGraph
from trueno.graph.custom import Kernel
from trueno.graph.dispatch import fitted
from trueno.graph.node import TensorNode
from trueno.quant.array import QuantizedArray
from trueno.quant.formats import is_packed
from trueno.quant.host import Shape
from trueno.quant.tensor import HostTensor, dtype_of
from trueno.runtime.budget import MemoryBudget
from trueno.runtime.buffer import Buffer, as_matrix, memory_of, parts_of, pieces_of
from trueno.runtime.driver import Builtin, Copy, Driver, Limits
from trueno.runtime.memory import ALIGNMENT, Ledger, Memory
from trueno.runtime.pipelines import KEPT_PIPELINES, PipelineCache, pipelines_for
from trueno.runtime.worker import Worker

# Pieces of a split matrix start at a multiple of this, so that no tile of rows spans two.
_PIECE_ROWS = 64
_UNPACK_VALUES = 2**23
# Drivers copy whole words, so the last one of a small type's tensor may be partly empty.
_WORD_BYTES = 4


class Executor:
    """The methods that touch memory need the worker."""

    def __init__(self, device: object, config: Config, open_driver: Callable[[], Driver]) -> None:
        # Weakly: dropping the last of a `Device` and its buffers closes it.
        self._device, self.config = weakref.ref(device), config
        self.worker = Worker()
        try:
            self.driver = self.worker.call(open_driver)
        except BaseException:
            self.worker.stop(lambda: None)
            raise
        self.ledger = Ledger(self.worker)
        self.budget = MemoryBudget(self.driver, self.ledger, config.memory_limit)
        self.pipelines = PipelineCache()
        self.counts: Counter[str] = Counter()

    @property
    def device(self) -> Any:
        """The `Device` that users hold."""
        return self._device()

    @property
    def limits(self) -> Limits:
        return self.driver.limits

    def close(self) -> None:
        def release() -> None:
            try:
                self.driver.close()
            finally:
                self.ledger.clear()

        self.worker.stop(release)

    def pipeline(self, kernel: Kernel | Builtin, cache: PipelineCache) -> Any:
        compiled = pipelines_for(cache, self.device)
        if kernel not in compiled:
            compiled[kernel] = self.ledger.hold(self.driver.compile(kernel))
            self.counts["compilations"] += 1
        compiled.move_to_end(kernel)
        if len(compiled) > KEPT_PIPELINES:
            compiled.popitem(last=False)
        return compiled[kernel].value

    def check_owns(self, buffer: object) -> Buffer:
        if not isinstance(buffer, Buffer):
            raise InvalidTypeError(
                f"expected a Buffer from device.upload, not {type(buffer).__name__}"
            )
        if buffer.device is not self.device:
            raise InvalidValueError(f"{buffer!r} belongs to another device")
        return buffer

    def fitted(self, name: str, leaf: TensorNode, data: object) -> HostTensor | Buffer:
        """`data`, checked as a value for `leaf`, for `fill`."""
        if not isinstance(data, Buffer):
            return fitted(name, leaf, data)
        if (data.shape, data.dtype) != (leaf.shape, leaf.dtype):
            raise InvalidValueError(f"{name} is {leaf.dtype}{list(leaf.shape)}, but got {data!r}")
        return self.check_owns(data)

    def stored_bytes(self, shape: Shape, dtype: str) -> int:
        if is_packed(dtype):
            return self.driver.packed_bytes(dtype, shape)
        return round_up(DTYPES[dtype].size * math.prod(shape), _WORD_BYTES)

    def over_limit(self, shape: Shape, dtype: str) -> str:
        return (
            f"{dtype}{list(shape)} takes {self.stored_bytes(shape, dtype):,} bytes, but a buffer "
            f"on {self.driver.info.name} holds at most {self.limits.binding_bytes:,}"
        )

    def describe(self, shape: Shape, dtype: str, together: int | None = None) -> Buffer:
        """A buffer that has no allocation yet.

        Above the binding limit it is split along its first axis, at multiples of `together`.
        """
        nbytes, limit = self.stored_bytes(shape, dtype), self.limits.binding_bytes
        if nbytes <= limit:
            return Buffer(self, shape, dtype, [Memory(nbytes)])
        together, rest = together or (_PIECE_ROWS if len(shape) == 2 else 1), shape[1:]
        step = limit // self.stored_bytes((together, *rest), dtype) * together if rest else 0
        if not step:
            raise OutOfMemoryError(self.over_limit(shape, dtype))
        self.budget.check(nbytes)
        counts = [min(step, shape[0] - first) for first in range(0, shape[0], step)]
        pieces = [Memory(self.stored_bytes((rows, *rest), dtype)) for rows in counts]
        return Buffer(self, shape, dtype, pieces, step)

    def allocate(self, groups: Sequence[Sequence[Memory]], zeroed: Collection[Memory]) -> None:
        """One allocation for each group, which its members share."""
        sizes = [round_up(max(1, *(memory.nbytes for memory in g)), ALIGNMENT) for g in groups]
        self.budget.check(sum(sizes))
        allocations = [
            self.ledger.hold(self.driver.allocate(size, group[0] in zeroed), size)
            for group, size in zip(groups, sizes, strict=True)
        ]
        for group, allocation in zip(groups, allocations, strict=True):
            for memory in group:
                memory.allocation = allocation

    def empty(
        self, shape: Shape, dtype: str, zeroed: bool = False, together: int | None = None
    ) -> Buffer:
        buffer = self.describe(shape, dtype, together)
        pieces = pieces_of(buffer)
        self.allocate([[piece] for piece in pieces], pieces if zeroed else ())
        return buffer

    def upload(self, tensor: HostTensor) -> Buffer:
        buffer = self.empty(tensor.shape, dtype_of(tensor))
        self.fill(buffer, tensor)
        self.driver.settle()
        return buffer

    def fill(self, buffer: Buffer, data: HostTensor | Buffer) -> list[Copy]:
        """Queue the write of host data, or return the copies to submit for a `Buffer`.

        An array with fewer rows than the buffer fills its start.
        """
        if isinstance(data, Buffer):
            return self.copies(data, buffer)
        for first, part in parts_of(buffer) if buffer.size else ():
            rows = ... if part is buffer else slice(first, first + part.shape[0])
            handle = memory_of(part).handle
            if isinstance(data, QuantizedArray):
                weights = QuantizedArray(data.data[rows], data.dtype, part.shape)
                self.counts["bytes_uploaded"] += self.driver.write_weights(handle, weights)
            elif (stored := np.asarray(data[rows], DTYPES[buffer.dtype].stored.numpy)).size:
                self.driver.write(handle, _in_whole_words(stored.reshape(-1).view(np.uint8)))
                self.counts["bytes_uploaded"] += stored.nbytes
        return []

    def copies(self, source: Buffer, target: Buffer) -> list[Copy]:
        pairs = zip(pieces_of(source), pieces_of(target), strict=True)
        return [Copy(a.handle, b.handle, a.nbytes) for a, b in pairs if a.nbytes]

    def submit(
        self, recording: Any, before: Sequence[Copy], after: Sequence[Copy], reads: Sequence[Buffer]
    ) -> Callable[[], list[NDArray[Any]]]:
        """`Driver.submit`, reading whole buffers that are not packed."""
        pieces = [(p.handle, p.nbytes) for buffer in reads for p in pieces_of(buffer) if p.nbytes]
        wait = self.driver.submit(recording, before, after, pieces)
        self.counts["bytes_read"] += sum(nbytes for _, nbytes in pieces)

        def arrays() -> list[NDArray[Any]]:
            raw, found = iter(wait()), []
            for buffer in reads:
                dtype = DTYPES[buffer.dtype]
                sizes = [part.size * dtype.size for _, part in parts_of(buffer)]
                parts = [next(raw)[:size] for size in sizes if size]
                whole = parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, "u1"), *parts])
                values = whole.view(dtype.stored.numpy).astype(dtype.numpy, copy=False)
                found.append(values.reshape(buffer.shape))
            return found

        return arrays

    def read(self, buffer: Buffer) -> NDArray[Any]:
        if not is_packed(buffer.dtype):
            return self.submit(None, (), (), [buffer])()[0]
        if not buffer.size:
            return np.zeros(buffer.shape, np.float32)
        # Only kernels know the order of packed weights, so `get_rows` reads them.
        matrix = as_matrix(buffer)
        rows, columns = matrix.shape
        values = min(_UNPACK_VALUES, self.limits.binding_bytes // DTYPES["f32"].size)
        step = min(rows, max(1, values // columns))
        g = ComputeGraph()
        g.output("rows", g.get_rows(g.constant(matrix), g.input("ids", step, "i32")))
        program = self.device.compile(g)
        ids = np.arange(round_up(rows, step)).reshape(-1, step) % rows
        chunks = [program.run_sync({"ids": chunk}).outputs["rows"] for chunk in ids]
        return np.concatenate(chunks)[:rows].reshape(buffer.shape)

    def share(self, buffer: Buffer) -> Any:
        stored = DTYPES[buffer.dtype].stored.name
        return self.driver.share(memory_of(buffer).handle, buffer.shape, stored, buffer)


def _in_whole_words(data: NDArray[np.uint8]) -> NDArray[np.uint8]:
    lacking = -data.size % _WORD_BYTES
    return np.pad(data, (0, lacking)) if lacking else data


class HasExecutor:
    """The base of `Device`, for the modules that it is built from."""

    def __init__(self, config: Config, open_driver: Callable[[], Driver]) -> None:
        self._executor = Executor(self, config, open_driver)


def executor_of(device: HasExecutor) -> Executor:
    return device._executor


def usable_bytes(device: HasExecutor) -> int | None:
    """What trueno could still allocate on `device` now. None if nothing tells."""
    executor = executor_of(device)
    return executor.worker.call(executor.budget.usable_bytes)
