"""`Device`: one opened backend, as users see it."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

from trueno.core.config import Config
from trueno.core.errors import InvalidTypeError, InvalidValueError, OutOfMemoryError
from trueno.graph.builder import ComputeGraph
from trueno.graph.methods.base import graph_of
from trueno.quant.host import as_shape
from trueno.quant.tensor import host_tensor
from trueno.runtime.buffer import Buffer
from trueno.runtime.dispatch import RecordingDispatch
from trueno.runtime.driver import DeviceInfo, Driver
from trueno.runtime.executor import HasExecutor, executor_of
from trueno.runtime.memory import Memory
from trueno.runtime.plan import Plan
from trueno.runtime.program import Program


@dataclass(frozen=True)
class DeviceStats:
    """Counts since the device was opened, as they stood when `device.stats` was read."""

    #: Runs of a batch or program: queue submits on wgpu, graph launches on CUDA.
    submits: int = 0
    launches: int = 0
    compilations: int = 0
    bytes_uploaded: int = 0
    bytes_in_use: int = 0
    #: All that has come back to the host.
    bytes_read: int = 0


class Device(HasExecutor):
    """What `open_device` returns."""

    def __init__(
        self,
        config: Config,
        open_driver: Callable[[], Driver],
        dispatcher_type: type[RecordingDispatch],
    ) -> None:
        super().__init__(config, open_driver)
        self.config = config
        #: The backend's dispatcher, to subclass for `compile(dispatcher=...)`.
        self.dispatcher_type = dispatcher_type
        self._finalizer = weakref.finalize(self, executor_of(self).close)

    @property
    def info(self) -> DeviceInfo:
        """Its backend, name and driver."""
        return executor_of(self).driver.info

    @property
    def stats(self) -> DeviceStats:
        """A snapshot of its counters."""
        executor = executor_of(self)
        return DeviceStats(**executor.counts, bytes_in_use=executor.ledger.bytes_in_use)

    def upload(self, data: object, dtype: str | None = None) -> Buffer:
        """Copy anything array-like to the device, as f32 unless told. Packed weights stay so."""
        executor = executor_of(self)
        return executor.worker.call(executor.upload, host_tensor(data, dtype, copy=False))

    def adopt(
        self, foreign: object, shape: int | Iterable[int] | None = None, dtype: str | None = None
    ) -> Buffer:
        """Use memory that is on this device already, without copying it.

        On CUDA that is a CuPy or PyTorch array. On wgpu it is a `GPUBuffer`, with its `shape`.
        """

        executor = executor_of(self)

        def wrap() -> Buffer:
            wanted = None if shape is None else as_shape(shape)
            handle, sizes, kind = executor.driver.adopt(foreign, wanted, dtype)
            nbytes = executor.stored_bytes(sizes, kind)
            if nbytes > executor.driver.limits.binding_bytes:
                raise OutOfMemoryError(executor.over_limit(sizes, kind))
            return Buffer(executor, sizes, kind, [Memory(nbytes, executor.ledger.hold(handle))])

        return executor.worker.call(wrap)

    def compile(
        self,
        graph: ComputeGraph,
        dispatcher: type[RecordingDispatch] | RecordingDispatch | None = None,
    ) -> Program:
        """Fuse, lower and plan `graph`. `dispatcher` is a subclass of `dispatcher_type`."""
        if not isinstance(graph, ComputeGraph):
            raise InvalidTypeError(f"compile takes a ComputeGraph, not {type(graph).__name__}")
        built = graph_of(graph)
        if graph.n_ops and not built.outputs and not any(n.has_side_effects for n in graph.nodes):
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
        plan = executor_of(self).worker.call(
            Plan, recorder, built.nodes, built.inputs, built.outputs
        )
        return Program(plan)

    def close(self) -> None:
        """Finish the work in flight and free all memory. Later use is an error."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        closed = executor_of(self).worker.is_stopped
        state = "closed" if closed else f"{self.stats.bytes_in_use:,} bytes in use"
        return f"Device({self.info}, {state})"
