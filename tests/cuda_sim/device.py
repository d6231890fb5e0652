"""The state of the one simulated GPU, and the running of a kernel on it."""

import itertools
import threading
from typing import Any, TypeVar

from . import runtime
from .counters import Counters, LaunchRecord, SharedAccess
from .errors import CudaError, DeviceFault, Status
from .kernels import Launch
from .memory import Memory
from .settings import Settings
from .streams import Stream, Streams

T = TypeVar("T")

_FAULT_STATUS = {
    "out-of-bounds access": Status.ILLEGAL_ADDRESS,
    "misaligned address": Status.MISALIGNED_ADDRESS,
}


class Device:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.settings = Settings.from_environment()
        self.memory = Memory()
        self.streams = Streams()
        self.counters: list[Counters] = []
        self.fault: DeviceFault | None = None
        self._objects: dict[int, Any] = {}
        self._handles = itertools.count(0x1000, 0x10)
        self._this_thread = threading.local()

    def add(self, thing: object) -> int:
        handle = next(self._handles)
        self._objects[handle] = thing
        return handle

    def get(self, handle: int, kind: type[T]) -> T:
        thing = self._objects.get(handle)
        if type(thing) is not kind:
            raise CudaError(Status.INVALID_HANDLE, f"{handle:#x} is not a live {kind.__name__}")
        return thing

    def remove(self, handle: int, kind: type[T]) -> T:
        self.get(handle, kind)
        return self._objects.pop(handle)

    def stream(self, handle: int) -> Stream:
        if handle in (0, 1):
            return self.streams.legacy
        if handle != 2:
            return self.get(handle, Stream)
        if not hasattr(self._this_thread, "stream"):
            self._this_thread.stream = self.streams.create(is_blocking=True)
        return self._this_thread.stream

    def finish_work(self) -> None:
        """Runs all that is queued. A fault is kept for the next CUDA call to report."""
        try:
            if not self.fault:
                self.streams.drain()
        except DeviceFault as fault:
            self.fault = fault

    def run(self, launch: Launch) -> None:
        request = launch.request
        request.seed = self.settings.seed
        request.trap_uninitialized = self.settings.trap_uninitialized
        request.counting = any(counters.counts_memory for counters in self.counters)
        if fault := runtime.library().sim_launch(request):
            raise self._explain(launch, fault.contents)
        if self.counters:
            record = self._record(launch)
            for counters in self.counters:
                counters.launches.append(record)

    def _explain(self, launch: Launch, fault: runtime.Fault) -> DeviceFault:
        kind, detail = fault.kind.decode(), fault.detail.decode()
        if fault.address:
            detail += f", {self.memory.describe(fault.address)}"
        return DeviceFault(
            _FAULT_STATUS.get(kind, Status.LAUNCH_FAILED),
            f"{kind} in kernel {launch.kernel.name}: {detail}; block {tuple(fault.block)}, "
            f"thread {tuple(fault.thread)}, at `{launch.kernel.code.sites[fault.site]}`",
        )

    def _record(self, launch: Launch) -> LaunchRecord:
        record = LaunchRecord(
            launch.kernel.name,
            launch.grid,
            launch.block,
            launch.dynamic_shared,
            launch.is_dependent,
        )
        counts = runtime.last_counts() if launch.request.counting else []
        for count in sorted(counts, key=lambda count: count.site):
            if count.address:
                sectors = record.sectors_written if count.is_store else record.sectors_read
                sectors[self.memory.find(count.address)] += count.sectors
            else:
                instruction = launch.kernel.code.sites[count.site]
                record.shared.append(SharedAccess(instruction, count.executions, count.conflicts))
        return record


device = Device()
