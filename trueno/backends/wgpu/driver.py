"""Memory and submission on wgpu.

wgpu aborts the process on a command buffer that is submitted twice, on a submit with a destroyed
or mapped buffer, and on a binding of size 0. So commands are encoded anew for each run, nothing
is ever destroyed by hand, and only private staging buffers are mapped.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import wgpu
from wgpu.backends.wgpu_native._ffi import ffi, lib

from trueno.backends.wgpu.adapters import twins_before
from trueno.backends.wgpu.errors import device_errors
from trueno.backends.wgpu.memory_size import adapter_memory
from trueno.backends.wgpu.pipeline import Pipeline, compile_pipeline
from trueno.backends.wgpu.probes import probe_paths
from trueno.core.dtypes import DTYPES
from trueno.core.errors import DeviceError, InvalidValueError, OutOfMemoryError, UnsupportedError
from trueno.core.numbers import ceil_div, round_up
from trueno.graph.custom import Kernel
from trueno.quant.host import Shape
from trueno.runtime.buffer import memory_of
from trueno.runtime.driver import (
    CHEAP_ROWS_ON_CPU,
    Builtin,
    Bytes,
    Copy,
    DeviceInfo,
    Driver,
    Launch,
    Limits,
)
from trueno.runtime.memory import ALIGNMENT

_Usage = wgpu.BufferUsage
_TENSOR_USAGE = _Usage.STORAGE | _Usage.UNIFORM | _Usage.COPY_SRC | _Usage.COPY_DST
_GRID_AXIS = 65535
# llvmpipe silently leaves its loops after this many iterations of one thread.
_LLVMPIPE_ITERATIONS = 65535
_UNSETTLED_BYTES = 16 << 20
_KEPT_STAGING_BYTES = 64 << 20
_KEPT_STAGING_BUFFERS = 4
_MAX_QUERIES = 4096
#: The limits of a software adapter. It is slow, and fills every buffer as soon as it is made.
_OF_SOFTWARE: dict[str, Any] = {
    "is_emulated": True,
    "products_per_submit": 2**34,
    "cheap_rows": CHEAP_ROWS_ON_CPU,
    "cache_bytes": 2**27,
}


class _Dispatch(NamedTuple):
    pipeline: Any
    bind_group: Any
    grid: tuple[int, int]
    buffers: list[Any]


class WgpuDriver(Driver):
    language = "wgsl"

    def __init__(self, device: Any, info: DeviceInfo) -> None:
        self.info, self._device = info, device
        self._errors = partial(device_errors, info.name)
        with self._errors("opening"):
            #: Whether each optional path that the adapter offers has proved right.
            self.paths = probe_paths(device, info.name)
            entry = {"binding": 0, "visibility": "COMPUTE", "buffer": {"type": "read-only-storage"}}
            self._check_layout = device.create_bind_group_layout(entries=[entry])
        self.features = frozenset(name for name, is_right in self.paths.items() if is_right)
        limits = device.limits
        largest = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 2**31)
        adapter = device.adapter
        self._memory = partial(adapter_memory, adapter.info, twins_before(adapter))
        memory = None if info.is_software else self._memory()
        self.limits = Limits(
            binding_bytes=largest // ALIGNMENT * ALIGNMENT,
            memory_bytes=memory.total if memory else None,
            shares_host_memory=info.is_software or adapter.info["adapter_type"] == "IntegratedGPU",
            shared_bytes=limits["max-compute-workgroup-storage-size"],
            buffers_per_kernel=limits["max-storage-buffers-per-shader-stage"],
            iterations=_LLVMPIPE_ITERATIONS if "llvmpipe" in info.name else None,
        )
        if info.is_software:
            self.limits = replace(self.limits, **_OF_SOFTWARE)
        self._staging: list[Any] = []
        self._unsettled = 0
        #: Buffers that a user holds too, and might destroy.
        self._exposed: WeakSet[Any] = WeakSet()

    def allocate(self, nbytes: int, zeroed: bool) -> Any:
        return self._buffer(nbytes, _TENSOR_USAGE)

    def write(self, handle: Any, data: Bytes) -> None:
        with self._errors(f"writing {data.nbytes:,} bytes"):
            self._device.queue.write_buffer(handle, 0, data)
        self._unsettled += data.nbytes

    def free_bytes(self) -> int | None:
        memory = None if self.limits.is_emulated else self._memory()
        return memory.free if memory else None

    def settle(self) -> None:
        if self._unsettled > _UNSETTLED_BYTES:
            self.submit()()

    def compile(self, kernel: Kernel | Builtin) -> Pipeline:
        with self._errors(f"compiling {kernel.name}"):
            return compile_pipeline(self._device, kernel)

    def record(self, launches: Sequence[Launch], pipelines: Sequence[Pipeline]) -> list[_Dispatch]:
        # One uniform buffer holds the parameters of all launches.
        step = max(self._device.limits["min-uniform-buffer-offset-alignment"], ALIGNMENT)
        packed = [p.pack(launch.params) for launch, p in zip(launches, pipelines, strict=True)]
        padded = [params.ljust(round_up(len(params) or 1, step), b"\0") for params in packed]
        offsets = list(accumulate(map(len, padded), initial=0))
        uniforms = self._buffer(offsets[-1], _Usage.UNIFORM | _Usage.COPY_DST)
        self.write(uniforms, np.frombuffer(b"".join(padded), np.uint8))
        return [
            self._bind(
                launch, pipeline, {"buffer": uniforms, "offset": offset, "size": len(params)}
            )
            for launch, pipeline, offset, params in zip(
                launches, pipelines, offsets, padded, strict=False
            )
        ]

    def submit(
        self,
        recording: list[_Dispatch] | None = None,
        before: Sequence[Copy] = (),
        after: Sequence[Copy] = (),
        reads: Sequence[tuple[Any, int]] = (),
    ) -> Callable[[], list[Bytes]]:
        self._check_alive(buffer for dispatch in recording or () for buffer in dispatch.buffers)
        self._check_alive(
            [*(copy.source for copy in (*before, *after)), *(read[0] for read in reads)]
        )
        encoder = self._device.create_command_encoder()
        _encode_copies(encoder, before)
        if recording:
            _encode_pass(encoder.begin_compute_pass(), recording)
        _encode_copies(encoder, after)
        return self._finish(encoder, reads)

    def time(self, recording: list[_Dispatch]) -> list[float]:
        if "timestamp-query" not in self._device.features:
            raise UnsupportedError(f"{self.info.name} has no timestamp queries to profile with")
        # wgpu-py has no call for the length of a tick.
        tick = lib.wgpuQueueGetTimestampPeriod(self._device.queue._internal) * 1e-9
        seconds: list[float] = []
        for first in range(0, len(recording), _MAX_QUERIES // 2):
            chunk = recording[first : first + _MAX_QUERIES // 2]
            count = 2 * len(chunk)
            with self._errors("timing"):
                queries = self._device.create_query_set(type="timestamp", count=count)
            stamps = self._buffer(8 * count, _Usage.QUERY_RESOLVE | _Usage.COPY_SRC)
            encoder = self._device.create_command_encoder()
            for number, dispatch in enumerate(chunk):
                writes = {
                    "query_set": queries,
                    "beginning_of_pass_write_index": 2 * number,
                    "end_of_pass_write_index": 2 * number + 1,
                }
                _encode_pass(encoder.begin_compute_pass(timestamp_writes=writes), [dispatch])
            self._finish(encoder, ())()
            # Some drivers resolve a query before the work that it follows has ended.
            encoder = self._device.create_command_encoder()
            encoder.resolve_query_set(queries, 0, count, stamps, 0)
            ticks = self._finish(encoder, [(stamps, 8 * count)])()[0].view(np.int64)
            seconds += (np.maximum(ticks[1::2] - ticks[::2], 0) * tick).tolist()
        return seconds

    def adopt(self, foreign: Any, shape: Shape | None, dtype: str | None) -> tuple[Any, Shape, str]:
        if not isinstance(foreign, wgpu.GPUBuffer):
            kind = type(foreign).__name__
            raise InvalidValueError(f"wgpu adopts a GPUBuffer, not {kind}; upload copies others")
        shape, dtype = (foreign.size // 4,) if shape is None else shape, dtype or "f32"
        if dtype not in DTYPES:
            raise InvalidValueError(f"adopt: dtype is {dtype!r}, not in {list(DTYPES)}")
        needed = DTYPES[dtype].size * int(np.prod(shape))
        problems = {
            "it is from another GPUDevice; see adopt_device": foreign._device is not self._device,
            "its usage needs STORAGE and COPY_SRC": ~foreign.usage
            & (_Usage.STORAGE | _Usage.COPY_SRC),
            "it is mapped": foreign.map_state != "unmapped",
            f"it has {foreign.size} bytes but {shape} takes {needed}": foreign.size
            < max(needed, 4),
        }
        for problem in (problem for problem, present in problems.items() if present):
            raise InvalidValueError(f"cannot adopt the GPUBuffer: {problem}")
        self._exposed.add(foreign)
        return foreign, shape, dtype

    def share(self, handle: Any, shape: Shape, dtype: str, owner: object) -> Any:
        self._exposed.add(handle)
        return handle

    def close(self) -> None:
        with suppress(DeviceError, OutOfMemoryError):  # A lost or full device must still close.
            self.submit()()
        self._staging.clear()
        self._device = self._check_layout = None

    def _buffer(self, nbytes: int, usage: int) -> Any:
        limit = self._device.limits["max-buffer-size"]
        if nbytes > limit:
            raise OutOfMemoryError(f"{nbytes:,} bytes exceed {self.info.name}'s limit of {limit:,}")
        with self._errors(f"allocating {nbytes:,} bytes"):
            return self._device.create_buffer(size=nbytes, usage=usage)

    def _bind(self, launch: Launch, pipeline: Pipeline, params: dict[str, Any]) -> _Dispatch:
        resources = []
        for name in pipeline.bindings:
            if name is None:
                resources.append(params)
                continue
            if name not in launch.buffers:
                raise InvalidValueError(
                    f"{pipeline.name}: its source wants the buffer {name!r}, "
                    f"but got {list(launch.buffers)}"
                )
            memory = memory_of(launch.buffers[name])
            handle = memory.handle
            # Built-in kernels may load the padding. A user's may ask for arrayLength.
            size = handle.size if isinstance(launch.kernel, Builtin) else memory.nbytes or 4
            size = min(size // 4 * 4, self.limits.binding_bytes)
            if name in pipeline.uniform:  # It may have been given a large temporary's memory.
                size = min(size, self._device.limits["max-uniform-buffer-binding-size"])
            resources.append({"buffer": handle, "offset": 0, "size": size})
        _check_access(launch, pipeline)
        entries = [{"binding": i, "resource": resource} for i, resource in enumerate(resources)]
        with self._errors(f"binding the buffers of {pipeline.name}"):
            bind_group = self._device.create_bind_group(layout=pipeline.layout, entries=entries)
        rows = ceil_div(launch.grid, _GRID_AXIS)
        if rows > 1 and not pipeline.folds_grid:
            raise InvalidValueError(
                f"{pipeline.name}: {launch.grid:,} workgroups exceed an axis of {_GRID_AXIS:,}; "
                "number them with workgroup_index(workgroup_id, num_workgroups)"
            )
        buffers = [resource["buffer"] for resource in resources]
        return _Dispatch(
            pipeline.pipeline, bind_group, (ceil_div(launch.grid, rows), rows), buffers
        )

    def _check_alive(self, buffers: Iterable[Any]) -> None:
        """A destroyed buffer aborts a submit. Only binding it anew reports that as an error."""
        for buffer in set(buffers).intersection(self._exposed) if self._exposed else ():
            entry = {"binding": 0, "resource": {"buffer": buffer, "offset": 0, "size": 4}}
            with self._errors("using a GPUBuffer of yours"):
                self._device.create_bind_group(layout=self._check_layout, entries=[entry])

    def _finish(self, encoder: Any, reads: Sequence[tuple[Any, int]]) -> Callable[[], list[Bytes]]:
        offsets = list(accumulate((round_up(nbytes, 8) for _, nbytes in reads), initial=0))
        # Mapping the staging buffer is also how a run without reads waits.
        staging = self._take_staging(max(offsets[-1], 8))
        for (handle, nbytes), offset in zip(reads, offsets, strict=False):
            encoder.copy_buffer_to_buffer(handle, 0, staging, offset, nbytes)
        if not reads:
            encoder.clear_buffer(staging, 0, 8)
        with self._errors("running"):
            self._device.queue.submit([encoder.finish()])
        self._unsettled = 0
        # Plain "READ" makes a submit of its own.
        mapped = staging.map_async("READ_NOSYNC", 0, max(offsets[-1], 8))

        def wait() -> list[Bytes]:
            with self._errors("running"):
                mapped.sync_wait()
            arrays = [
                np.frombuffer(staging.read_mapped(offset, nbytes), np.uint8)
                for (_, nbytes), offset in zip(reads, offsets, strict=False)
            ]
            staging.unmap()
            if staging.size <= _KEPT_STAGING_BYTES:
                self._staging = [staging, *self._staging][:_KEPT_STAGING_BUFFERS]
            return arrays

        return wait

    def _take_staging(self, nbytes: int) -> Any:
        if fitting := [buffer for buffer in self._staging if buffer.size >= nbytes]:
            smallest = min(fitting, key=lambda buffer: buffer.size)
            self._staging.remove(smallest)
            return smallest
        return self._buffer(round_up(nbytes, 4096), _Usage.MAP_READ | _Usage.COPY_DST)


def _check_access(launch: Launch, pipeline: Pipeline) -> None:
    """Refuse a user's kernel that could overwrite its inputs, which others may still read."""
    if isinstance(launch.kernel, Kernel):
        for name in pipeline.written - {"out"}:
            raise InvalidValueError(
                f"{pipeline.name}: only out may be read_write; declare {name} as var<storage, read>"
            )


def _encode_copies(encoder: Any, copies: Sequence[Copy]) -> None:
    for copy in copies:
        encoder.copy_buffer_to_buffer(
            copy.source, copy.source_offset, copy.target, copy.target_offset, copy.nbytes
        )


def _encode_pass(compute_pass: Any, dispatches: Sequence[_Dispatch]) -> None:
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
