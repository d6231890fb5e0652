"""`Device`: one opened backend, its memory and its counters."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trueno.core.config import Config
from trueno.core.errors import InvalidTypeError, InvalidValueError, OutOfMemoryError
from trueno.graph.builder import ComputeGraph
from trueno.graph.dispatch import fitted
from trueno.graph.node import TensorNode
from trueno.quant.array import QuantizedArray
from trueno.quant.host import Shape, as_shape
from trueno.quant.tensor import PLAIN_TYPES, HostTensor, dtype_of, host_tensor
from trueno.runtime.buffer import Buffer
from trueno.runtime.driver import Copy, DeviceInfo, Driver
from trueno.runtime.memory import ALIGNMENT, Ledger, Memory, round_up
from trueno.runtime.pipelines import PipelineCache
from trueno.runtime.program import Program
from trueno.runtime.recorder import RecordingDispatch
from trueno.runtime.worker import Worker

# Pieces of a split matrix start at a multiple of this, so that no tile of rows spans two.
_PIECE_ROWS = 64
_UNPACK_VALUES = 2**23


@dataclass(frozen=True)
class DeviceStats:
    """Counts since the device was opened, as they stood when `device.stats` was read."""

    #: Runs of a batch or program: queue submits on wgpu, graph launches on CUDA.
    submits: int = 0
    launches: int = 0
    compilations: int = 0
    bytes_uploaded: int = 0
    bytes_in_use: int = 0


class Device:
    """What `open_device` returns. Methods with an underscore that touch memory need the worker."""

    def __init__(
        self,
        config: Config,
        open_driver: Callable[[], Driver],
        dispatcher_type: type[RecordingDispatch],
    ) -> None:
        self.config = config
        #: The backend's dispatcher, to subclass for `compile(dispatcher=...)`.
        self.dispatcher_type = dispatcher_type
        self._worker = Worker()
        try:
            self._driver = self._worker.call(open_driver)
        except BaseException:
            self._worker.stop(lambda: None)
            raise
        self._ledger = Ledger(self._worker)
        self._pipelines = PipelineCache()
        self._counts: Counter[str] = Counter()
        self._finalizer = weakref.finalize(self, _shut, self._worker, self._driver, self._ledger)

    @property
    def info(self) -> DeviceInfo:
        return self._driver.info

    @property
    def stats(self) -> DeviceStats:
        return DeviceStats(**self._counts, bytes_in_use=self._ledger.bytes_in_use)

    def upload(self, data: object, dtype: str | None = None) -> Buffer:
        """Copy anything array-like to the device, as f32 unless told. Packed weights stay so."""
        return self._worker.call(self._upload, host_tensor(data, dtype, copy=False))

    def adopt(
        self, foreign: object, shape: int | Iterable[int] | None = None, dtype: str | None = None
    ) -> Buffer:
        """Use memory that is on this device already, without copying it.

        On CUDA that is a CuPy or PyTorch array. On wgpu it is a `GPUBuffer`, with its `shape`.
        """

        def wrap() -> Buffer:
            wanted = None if shape is None else as_shape(shape)
            handle, sizes, kind = self._driver.adopt(foreign, wanted, dtype)
            nbytes = self._stored_bytes(sizes, kind)
            if nbytes > self._driver.limits.binding_bytes:
                raise OutOfMemoryError(self._over_limit(sizes, kind))
            return Buffer(self, sizes, kind, [Memory(nbytes, self._ledger.hold(handle))])

        return self._worker.call(wrap)

    def compile(
        self,
        graph: ComputeGraph,
        dispatcher: type[RecordingDispatch] | RecordingDispatch | None = None,
    ) -> Program:
        """Fuse, lower and plan `graph`. `dispatcher` is a subclass of `dispatcher_type`."""
        if not isinstance(graph, ComputeGraph):
            raise InvalidTypeError(f"compile takes a ComputeGraph, not {type(graph).__name__}")
        if graph.n_ops and not graph._outputs and not any(n.has_side_effects for n in graph.nodes):
            raise InvalidValueError("the graph has no outputs; name them with graph.output()")
        chosen = self.dispatcher_type if dispatcher is None else dispatcher
        kind = chosen if isinstance(chosen, type) else type(chosen)
        if not issubclass(kind, self.dispatcher_type):
            raise InvalidTypeError(
                f"dispatcher is {kind.__name__}, which is not a subclass of "
                f"{self.dispatcher_type.__name__}, this device's dispatcher_type"
            )
        recorder = chosen(self) if isinstance(chosen, type) else chosen
        if recorder.device is not self:
            raise InvalidValueError(f"the dispatcher was made for {recorder.device.info}")
        return self._worker.call(
            lambda: Program(
                recorder,
                graph.nodes,
                graph._inputs,
                graph._outputs,
                pipelines=self._pipelines,
                fused=self.config.fuse,
            )
        )

    def close(self) -> None:
        """Finish the work in flight and free all memory. Later use is an error."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._worker.is_stopped else f"{self.stats.bytes_in_use:,} bytes in use"
        return f"Device({self.info}, {state})"

    def _check_owns(self, buffer: object) -> Buffer:
        if not isinstance(buffer, Buffer):
            raise InvalidTypeError(
                f"expected a Buffer from device.upload, not {type(buffer).__name__}"
            )
        if buffer.device is not self:
            raise InvalidValueError(f"{buffer!r} belongs to another device")
        return buffer

    def _fitted(self, name: str, leaf: TensorNode, data: object) -> HostTensor | Buffer:
        """`data`, checked as a value for `leaf`, for `_fill`."""
        if not isinstance(data, Buffer):
            return fitted(name, leaf, data)
        if (data.shape, data.dtype) != (leaf.shape, leaf.dtype):
            raise InvalidValueError(f"{name} is {leaf.dtype}{list(leaf.shape)}, but got {data!r}")
        return self._check_owns(data)

    def _stored_bytes(self, shape: Shape, dtype: str) -> int:
        plain = dtype in PLAIN_TYPES
        return 4 * math.prod(shape) if plain else self._driver.packed_bytes(dtype, shape)

    def _over_limit(self, shape: Shape, dtype: str) -> str:
        return (
            f"{dtype}{list(shape)} takes {self._stored_bytes(shape, dtype):,} bytes, but a buffer "
            f"on {self.info.name} holds at most {self._driver.limits.binding_bytes:,}"
        )

    def _describe(self, shape: Shape, dtype: str) -> Buffer:
        """A buffer that has no allocation yet."""
        nbytes, limit = self._stored_bytes(shape, dtype), self._driver.limits.binding_bytes
        if nbytes <= limit:
            return Buffer(self, shape, dtype, [Memory(nbytes)])
        step = 0
        if len(shape) == 2:
            step = limit // self._stored_bytes((_PIECE_ROWS, shape[1]), dtype) * _PIECE_ROWS
        if not step:
            raise OutOfMemoryError(self._over_limit(shape, dtype))
        self._check_room(nbytes)
        counts = [min(step, shape[0] - first) for first in range(0, shape[0], step)]
        pieces = [Memory(self._stored_bytes((rows, shape[1]), dtype)) for rows in counts]
        return Buffer(self, shape, dtype, pieces, step)

    def _check_room(self, nbytes: int) -> None:
        total, used = self._driver.limits.memory_bytes, self._ledger.bytes_in_use
        if total is not None and used + nbytes > total:
            raise OutOfMemoryError(
                f"{nbytes:,} more bytes do not fit on {self.info.name}: "
                f"it has {total:,}, of which trueno uses {used:,}"
            )

    def _allocate(self, groups: Sequence[Sequence[Memory]], zeroed: Collection[Memory]) -> None:
        """One allocation for each group, which its members share."""
        sizes = [round_up(max(1, *(memory.nbytes for memory in g)), ALIGNMENT) for g in groups]
        self._check_room(sum(sizes))
        allocations = [
            self._ledger.hold(self._driver.allocate(size, group[0] in zeroed), size)
            for group, size in zip(groups, sizes, strict=True)
        ]
        for group, allocation in zip(groups, allocations, strict=True):
            for memory in group:
                memory.allocation = allocation

    def _empty(self, shape: Shape, dtype: str, zeroed: bool = False) -> Buffer:
        buffer = self._describe(shape, dtype)
        self._allocate([[piece] for piece in buffer._pieces], buffer._pieces if zeroed else ())
        return buffer

    def _upload(self, tensor: HostTensor) -> Buffer:
        buffer = self._empty(tensor.shape, dtype_of(tensor))
        self._fill(buffer, tensor)
        self._driver.settle()
        return buffer

    def _fill(self, buffer: Buffer, data: HostTensor | Buffer) -> list[Copy]:
        """Queue the write of host data, or return the copies to submit for a `Buffer`."""
        if isinstance(data, Buffer):
            return self._copies(data, buffer)
        for first, part in buffer._parts() if buffer.size else ():
            rows = ... if part is buffer else slice(first, first + part.shape[0])
            if isinstance(data, QuantizedArray):
                raw = self._driver.pack(QuantizedArray(data.data[rows], data.dtype, part.shape))
            else:
                raw = data[rows].reshape(-1).view(np.uint8)
            self._driver.write(part._memory.handle, raw)
            self._counts["bytes_uploaded"] += raw.nbytes
        return []

    def _copies(self, source: Buffer, target: Buffer) -> list[Copy]:
        pairs = zip(source._pieces, target._pieces, strict=True)
        return [Copy(a.handle, b.handle, a.nbytes) for a, b in pairs if a.nbytes]

    def _submit(
        self, recording: Any, before: Sequence[Copy], after: Sequence[Copy], reads: Sequence[Buffer]
    ) -> Callable[[], list[NDArray[Any]]]:
        """`Driver.submit`, reading whole buffers of the plain types."""
        pieces = [(p.handle, p.nbytes) for buffer in reads for p in buffer._pieces if p.nbytes]
        wait = self._driver.submit(recording, before, after, pieces)

        def arrays() -> list[NDArray[Any]]:
            raw, found = iter(wait()), []
            for buffer in reads:
                parts = [next(raw) for piece in buffer._pieces if piece.nbytes]
                whole = parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, "u1"), *parts])
                found.append(whole.view(PLAIN_TYPES[buffer.dtype]).reshape(buffer.shape))
            return found

        return arrays

    def _read(self, buffer: Buffer) -> NDArray[Any]:
        if buffer.dtype in PLAIN_TYPES:
            return self._submit(None, (), (), [buffer])()[0]
        if not buffer.size:
            return np.zeros(buffer.shape, np.float32)
        # Only kernels know the order of packed weights, so `get_rows` reads them.
        columns = buffer.shape[-1] if buffer.shape else 1
        rows = buffer.size // columns
        values = min(_UNPACK_VALUES, self._driver.limits.binding_bytes // 4)
        step = min(rows, max(1, values // columns))
        matrix = Buffer(self, (rows, columns), buffer.dtype, buffer._pieces, buffer._piece_rows)
        graph = ComputeGraph()
        graph.output(
            "rows", graph.get_rows(graph.constant(matrix), graph.input("ids", step, "i32"))
        )
        program = self.compile(graph)
        ids = np.arange(round_up(rows, step)).reshape(-1, step) % rows
        chunks = [program.run_sync({"ids": chunk}).outputs["rows"] for chunk in ids]
        return np.concatenate(chunks)[:rows].reshape(buffer.shape)


def _shut(worker: Worker, driver: Driver, ledger: Ledger) -> None:
    def release() -> None:
        try:
            driver.close()
        finally:
            ledger.clear()

    worker.stop(release)
