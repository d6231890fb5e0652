"""Submits work, and waits for one submit while later ones run.

wgpu-py's own `map_async` starts a poll that waits for the whole queue, and that blocks every
submit meanwhile. So this goes through the C API, which can wait for one submit by its index.

Drivers kill a submit that takes too long: Metal has done so at 0.6 s. After that a wait may never
end, or may report success. So long runs are cut, waits have a deadline, and passes are counted.
"""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import accumulate, pairwise
from queue import SimpleQueue
from threading import Event, Thread
from typing import Any, NamedTuple

import numpy as np
import wgpu
from wgpu.backends.wgpu_native._api import libf
from wgpu.backends.wgpu_native._ffi import ffi, lib

from trueno.backends.wgpu.errors import device_errors
from trueno.backends.wgpu.pipeline import compile_pipeline
from trueno.core.errors import DeviceError, OutOfMemoryError
from trueno.core.numbers import round_up
from trueno.kernels.templates import Shader
from trueno.runtime.driver import Bytes, Copy

_KEPT_STAGING_BYTES = 64 << 20
_KEPT_STAGING_BUFFERS = 4
# A staging buffer begins with the count of passes, and each read at a multiple of its size.
_COUNT_BYTES = 8


class Dispatch(NamedTuple):
    pipeline: Any
    bind_group: Any
    grid: tuple[int, int]
    buffers: list[Any]


@dataclass
class Recording:
    dispatches: list[Dispatch]
    #: What its last run took. A wait that comes late makes this too long, which does no harm.
    seconds: float = 0.0


class Watchdog(NamedTuple):
    #: What one submit should take.
    submit_seconds: float
    #: How much longer than its last run a wait may take. None is for ever.
    patience_seconds: float | None


ON_A_GPU = Watchdog(submit_seconds=0.1, patience_seconds=120.0)
#: Nothing kills a software adapter's work, and on a busy host it may take any time.
ON_SOFTWARE = Watchdog(submit_seconds=math.inf, patience_seconds=None)


class _Submitted(NamedTuple):
    submission: int
    staging: Any
    #: Of each read in `staging`: its offset and its size.
    places: list[tuple[int, int]]
    #: The passes that had been submitted with it, and those that were then known to be killed.
    passes: int
    killed_passes: int


class _Poller:
    """A poll takes no timeout, so this thread makes it. It may be left behind in one."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Future[list[Bytes]], Any, _Submitted] | None] = SimpleQueue()
        self._thread = Thread(target=self._serve, name="trueno-poller", daemon=True)
        self._thread.start()

    def read(self, device: Any, submitted: _Submitted) -> Future[list[Bytes]]:
        future: Future[list[Bytes]] = Future()
        self._jobs.put((future, device, submitted))
        return future

    def stop(self, wait: bool) -> None:
        self._jobs.put(None)
        if wait:
            self._thread.join()

    def _serve(self) -> None:
        while job := self._jobs.get():
            future, device, submitted = job
            try:
                future.set_result(_read(device, submitted))
            except Exception as error:
                future.set_exception(error)
            del job, future, device, submitted  # They hold memory.


class Queue:
    def __init__(self, device: Any, name: str, watchdog: Watchdog) -> None:
        self.watchdog, self._device, self._name = watchdog, device, name
        self._staging: list[Any] = []
        self._ended_passes = device.create_buffer(size=_COUNT_BYTES, usage="STORAGE|COPY_SRC")
        self._count_pass = _counting_dispatch(device, self._ended_passes)
        self._passes = self._killed_passes = 0
        self._last_finish = 0.0
        self._is_stuck = False
        self._poller = _Poller()

    def submit(
        self,
        recording: Recording,
        before: Sequence[Copy],
        after: Sequence[Copy],
        reads: Sequence[tuple[Any, int]],
    ) -> Callable[[], list[Bytes]]:
        """As `Driver.submit`."""
        self.check_is_running()
        started = time.perf_counter()
        encoder = self._device.create_command_encoder()
        _encode_copies(encoder, before)
        passes = self._cut(recording)
        for number, dispatches in enumerate(passes):
            if number:
                self._submit_encoded(encoder, passes=1)
                encoder = self._device.create_command_encoder()
            encode_pass(encoder.begin_compute_pass(), [*dispatches, self._count_pass])
        _encode_copies(encoder, after)
        submitted = self._submit_with_reads(encoder, reads, passes=min(len(passes), 1))
        return lambda: self._collect(submitted, recording, started)

    def run(self, encoder: Any, reads: Sequence[tuple[Any, int]] = ()) -> list[Bytes]:
        """Submit the caller's own commands, and wait for them."""
        self.check_is_running()
        submitted = self._submit_with_reads(encoder, reads, passes=0)
        return self._collect(submitted, Recording([]), time.perf_counter())

    def check_is_running(self) -> None:
        if self._is_stuck:
            raise DeviceError(
                f"{self._name} has stopped answering: a kernel never ends, or its driver has "
                "killed one. Close it, and open a device again"
            )

    def close(self) -> None:
        self._staging.clear()
        self._poller.stop(wait=not self._is_stuck)
        self._device = self._ended_passes = None
        del self._count_pass

    def _cut(self, recording: Recording) -> list[list[Dispatch]]:
        """Into equal numbers of dispatches, since a model's layers are alike."""
        dispatches = recording.dispatches
        parts = max(1, math.ceil(recording.seconds / self.watchdog.submit_seconds))
        cuts = sorted({len(dispatches) * part // parts for part in range(parts + 1)})
        return [dispatches[first:end] for first, end in pairwise(cuts)]

    def _submit_with_reads(
        self, encoder: Any, reads: Sequence[tuple[Any, int]], passes: int
    ) -> _Submitted:
        reads = [(self._ended_passes, _COUNT_BYTES), *reads]
        sizes = [nbytes for _, nbytes in reads]
        *offsets, end = accumulate((round_up(size, _COUNT_BYTES) for size in sizes), initial=0)
        staging = self._take_staging(end)
        for (buffer, nbytes), offset in zip(reads, offsets, strict=True):
            encoder.copy_buffer_to_buffer(buffer, 0, staging, offset, nbytes)
        index = self._submit_encoded(encoder, passes)
        places = list(zip(offsets, sizes, strict=True))
        return _Submitted(index, staging, places, self._passes, self._killed_passes)

    def _submit_encoded(self, encoder: Any, passes: int) -> int:
        with device_errors(self._name, "running"):
            commands = encoder.finish()
            queue = self._device.queue._internal
            index: int = libf.wgpuQueueSubmitForIndex(queue, 1, [commands._internal])
        self._passes += passes
        return index

    def _collect(self, submitted: _Submitted, recording: Recording, started: float) -> list[Bytes]:
        self.check_is_running()
        patience = self.watchdog.patience_seconds
        timeout = None if patience is None else patience + recording.seconds
        try:
            with device_errors(self._name, "running"):
                count, *arrays = self._poller.read(self._device, submitted).result(timeout)
        except TimeoutError:
            self._is_stuck = True
            self.check_is_running()
        # It began when it was submitted, or when the run before it ended.
        now = time.perf_counter()
        recording.seconds = now - max(started, self._last_finish)
        self._last_finish = now
        if submitted.staging.size <= _KEPT_STAGING_BYTES:
            self._staging = [submitted.staging, *self._staging][:_KEPT_STAGING_BUFFERS]
        self._check_count(submitted, ended_passes=int(count.view(np.uint32)[0]))
        return arrays

    def _check_count(self, submitted: _Submitted, ended_passes: int) -> None:
        """A run that was queued behind a killed one fails too: it may have read its results."""
        missing = (submitted.passes - ended_passes) % 2**32
        self._killed_passes = max(self._killed_passes, missing)
        if missing > submitted.killed_passes:
            raise DeviceError(
                f"{self._name}'s driver killed a run before its end, so its results are lost. "
                "The run took too long, or the GPU is out of memory: give it less work at a time"
            )

    def _take_staging(self, nbytes: int) -> Any:
        if fitting := [buffer for buffer in self._staging if buffer.size >= nbytes]:
            smallest = min(fitting, key=lambda buffer: buffer.size)
            self._staging.remove(smallest)
            return smallest
        usage = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST
        return create_buffer(self._device, self._name, round_up(nbytes, 4096), usage)


def create_buffer(device: Any, device_name: str, nbytes: int, usage: int) -> Any:
    limit = device.limits["max-buffer-size"]
    if nbytes > limit:
        raise OutOfMemoryError(f"{nbytes:,} bytes exceed {device_name}'s limit of {limit:,}")
    with device_errors(device_name, f"allocating {nbytes:,} bytes"):
        return device.create_buffer(size=nbytes, usage=usage)


def _counting_dispatch(device: Any, counter: Any) -> Dispatch:
    pipeline = compile_pipeline(device, Shader.of("probes/pass_ended", 1))
    entries = [{"binding": 0, "resource": {"buffer": counter}}]
    bind_group = device.create_bind_group(layout=pipeline.layout, entries=entries)
    return Dispatch(pipeline.pipeline, bind_group, (1, 1), [counter])


def _read(device: Any, submitted: _Submitted) -> list[Bytes]:
    """Waits for one submit, and copies out what it read."""
    staging = submitted.staging._internal
    size = round_up(sum(submitted.places[-1]), _COUNT_BYTES)
    libf.wgpuDevicePoll(
        device._internal, True, ffi.new("WGPUSubmissionIndex *", submitted.submission)
    )
    _map(device, staging, size)
    memory = ffi.buffer(libf.wgpuBufferGetConstMappedRange(staging, 0, size), size)
    arrays = [
        np.frombuffer(memory, np.uint8, nbytes, offset).copy()
        for offset, nbytes in submitted.places
    ]
    libf.wgpuBufferUnmap(staging)
    return arrays


class _Mapping:
    def __init__(self) -> None:
        self.is_done, self.has_succeeded = Event(), False


def _on_mapped(status: int, _message: Any, mapping_handle: Any, _unused: Any) -> None:
    mapping = ffi.from_handle(mapping_handle)
    mapping.has_succeeded = status == lib.WGPUMapAsyncStatus_Success
    mapping.is_done.set()


_ON_MAPPED = ffi.callback("void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)", _on_mapped)


def _map(device: Any, buffer: Any, size: int) -> None:
    """For reading, when no submit uses the buffer any more."""
    mapping = _Mapping()
    handle = ffi.new_handle(mapping)
    mode = lib.WGPUCallbackMode_AllowProcessEvents
    callback = {"mode": mode, "callback": _ON_MAPPED, "userdata1": handle}
    libf.wgpuBufferMapAsync(buffer, lib.WGPUMapMode_Read, 0, size, callback)
    # This calls back at once, unless the owner of an adopted device is polling it too.
    libf.wgpuDevicePoll(device._internal, False, ffi.NULL)
    mapping.is_done.wait()
    if not mapping.has_succeeded:
        raise RuntimeError("its results could not be read back")


def _encode_copies(encoder: Any, copies: Sequence[Copy]) -> None:
    for copy in copies:
        encoder.copy_buffer_to_buffer(
            copy.source, copy.source_offset, copy.target, copy.target_offset, copy.nbytes
        )


def encode_pass(compute_pass: Any, dispatches: Sequence[Dispatch]) -> None:
    """Through the C API: wgpu-py's wrappers would take most of a decode step's host time.

    All that they could refuse was checked when it was recorded, and `finish` validates again.
    """
    native, no_offsets = compute_pass._internal, ffi.NULL
    set_pipeline = lib.wgpuComputePassEncoderSetPipeline
    set_bind_group = lib.wgpuComputePassEncoderSetBindGroup
    dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
    for pipeline, bind_group, (x, y), _ in dispatches:
        set_pipeline(native, pipeline._internal)
        set_bind_group(native, 0, bind_group._internal, 0, no_offsets)
        dispatch(native, x, y, 1)
    compute_pass.end()
