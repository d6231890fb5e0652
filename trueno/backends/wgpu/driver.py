"""Memory and recordings on wgpu. `queue.py` submits them.

wgpu aborts the process on a command buffer that is submitted twice, on a submit with a destroyed
or mapped buffer, and on a binding of size 0. So commands are encoded anew for each run, nothing
is ever destroyed by hand, and only private staging buffers are mapped.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any
from weakref import WeakSet

import numpy as np
import wgpu
from wgpu.backends.wgpu_native._ffi import lib

from trueno.backends.wgpu.adapters import twins_before
from trueno.backends.wgpu.errors import device_errors
from trueno.backends.wgpu.memory_size import adapter_memory
from trueno.backends.wgpu.pipeline import ComputePipeline, compile_pipeline
from trueno.backends.wgpu.probes import probe_paths
from trueno.backends.wgpu.queue import (
    ON_A_GPU,
    ON_SOFTWARE,
    Dispatch,
    Queue,
    Recording,
    create_buffer,
    encode_pass,
)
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
_MAX_QUERIES = 4096
#: An M1 takes 0.1 s for 2^37 multiply-adds. The queue cuts further where that proves too long.
_OF_A_GPU: dict[str, Any] = {"products_per_submit": 2**37}
#: The limits of a software adapter. It is slow, and fills every buffer as soon as it is made.
_OF_SOFTWARE: dict[str, Any] = {
    "is_emulated": True,
    "products_per_submit": 2**34,
    "cheap_rows": CHEAP_ROWS_ON_CPU,
    "cache_bytes": 2**27,
}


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
        self.limits = replace(self.limits, **(_OF_SOFTWARE if info.is_software else _OF_A_GPU))
        with self._errors("opening"):
            self.queue = Queue(device, info.name, ON_SOFTWARE if info.is_software else ON_A_GPU)
        self._unsettled = 0
        #: Buffers that a user holds too, and might destroy.
        self._exposed: WeakSet[Any] = WeakSet()

    def allocate(self, nbytes: int, zeroed: bool) -> Any:
        return self._buffer(nbytes, _TENSOR_USAGE)

    def write(self, handle: Any, data: Bytes) -> None:
        self.queue.check_is_running()
        with self._errors(f"writing {data.nbytes:,} bytes"):
            self._device.queue.write_buffer(handle, 0, data)
        self._unsettled += data.nbytes

    def free_bytes(self) -> int | None:
        memory = None if self.limits.is_emulated else self._memory()
        return memory.free if memory else None

    def settle(self) -> None:
        if self._unsettled > _UNSETTLED_BYTES:
            self.submit()()

    def compile(self, kernel: Kernel | Builtin) -> ComputePipeline:
        with self._errors(f"compiling {kernel.name}"):
            return compile_pipeline(self._device, kernel)

    def record(self, launches: Sequence[Launch], pipelines: Sequence[ComputePipeline]) -> Recording:
        # One uniform buffer holds the parameters of all launches.
        step = max(self._device.limits["min-uniform-buffer-offset-alignment"], ALIGNMENT)
        packed = [p.pack(launch.params) for launch, p in zip(launches, pipelines, strict=True)]
        padded = [params.ljust(round_up(len(params) or 1, step), b"\0") for params in packed]
        offsets = list(accumulate(map(len, padded), initial=0))
        uniforms = self._buffer(offsets[-1], _Usage.UNIFORM | _Usage.COPY_DST)
        self.write(uniforms, np.frombuffer(b"".join(padded), np.uint8))
        dispatches = [
            self._bind(
                launch, pipeline, {"buffer": uniforms, "offset": offset, "size": len(params)}
            )
            for launch, pipeline, offset, params in zip(
                launches, pipelines, offsets, padded, strict=False
            )
        ]
        return Recording(dispatches)

    def submit(
        self,
        recording: Recording | None = None,
        before: Sequence[Copy] = (),
        after: Sequence[Copy] = (),
        reads: Sequence[tuple[Any, int]] = (),
    ) -> Callable[[], list[Bytes]]:
        recording, self._unsettled = recording or Recording([]), 0
        self._check_alive(x for dispatch in recording.dispatches for x in dispatch.buffers)
        self._check_alive(
            [*(copy.source for copy in (*before, *after)), *(read[0] for read in reads)]
        )
        return self.queue.submit(recording, before, after, reads)

    def time(self, recording: Recording) -> list[float]:
        if "timestamp-query" not in self._device.features:
            raise UnsupportedError(f"{self.info.name} has no timestamp queries to profile with")
        # wgpu-py has no call for the length of a tick.
        tick = lib.wgpuQueueGetTimestampPeriod(self._device.queue._internal) * 1e-9
        seconds: list[float] = []
        for first in range(0, len(recording.dispatches), _MAX_QUERIES // 2):
            chunk = recording.dispatches[first : first + _MAX_QUERIES // 2]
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
                encode_pass(encoder.begin_compute_pass(timestamp_writes=writes), [dispatch])
            self.queue.run(encoder)
            # Some drivers resolve a query before the work that it follows has ended.
            encoder = self._device.create_command_encoder()
            encoder.resolve_query_set(queries, 0, count, stamps, 0)
            ticks = self.queue.run(encoder, [(stamps, 8 * count)])[0].view(np.int64)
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
        self.queue.close()
        self._device = self._check_layout = None

    def _buffer(self, nbytes: int, usage: int) -> Any:
        self.queue.check_is_running()
        return create_buffer(self._device, self.info.name, nbytes, usage)

    def _bind(self, launch: Launch, pipeline: ComputePipeline, params: dict[str, Any]) -> Dispatch:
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
        return Dispatch(pipeline.pipeline, bind_group, (ceil_div(launch.grid, rows), rows), buffers)

    def _check_alive(self, buffers: Iterable[Any]) -> None:
        """A destroyed buffer aborts a submit. Only binding it anew reports that as an error."""
        for buffer in set(buffers).intersection(self._exposed) if self._exposed else ():
            entry = {"binding": 0, "resource": {"buffer": buffer, "offset": 0, "size": 4}}
            with self._errors("using a GPUBuffer of yours"):
                self._device.create_bind_group(layout=self._check_layout, entries=[entry])


def _check_access(launch: Launch, pipeline: ComputePipeline) -> None:
    """Refuse a user's kernel that could overwrite its inputs, which others may still read."""
    if isinstance(launch.kernel, Kernel):
        for name in pipeline.written - {"out"}:
            raise InvalidValueError(
                f"{pipeline.name}: only out may be read_write; declare {name} as var<storage, read>"
            )
