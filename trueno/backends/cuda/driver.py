"""Memory and submission on CUDA. All of a device's work goes to one stream of its own."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any
from weakref import WeakSet

import cupy

from trueno.backends.cuda import interop
from trueno.backends.cuda.devices import Gpu
from trueno.backends.cuda.fp8 import FP8_MATMUL
from trueno.backends.cuda.memory import Allocator, Block, is_out_of_memory
from trueno.backends.cuda.pipeline import Pipeline
from trueno.backends.cuda.recording import Bindable, Recording, wait_for_every_stream
from trueno.backends.cuda.transfers import Downloads, Uploads
from trueno.core.config import Config
from trueno.core.errors import DeviceError, OutOfMemoryError
from trueno.graph.custom import Kernel
from trueno.kernels.templates import Shader
from trueno.quant.host import Shape
from trueno.runtime.driver import Builtin, Bytes, Copy, DeviceInfo, Driver, Launch, Limits
from trueno.runtime.memory import ALIGNMENT

_runtime = cupy.cuda.runtime
_CUDA_ERRORS = (_runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)
# A kernel that faulted, the watchdog, or failing memory. Every later call repeats the error.
_LOST = re.compile(r"Illegal|Misaligned|Launch_?(Fail|Timeout)|ECC_?Uncorrectable", re.IGNORECASE)
# About 50 microseconds: longer than Python takes to queue a launch and an event.
_CYCLES_PER_LAUNCH = 100_000
# An SM of sm_61 has 128 dp4a lanes: at 1.5 GHz and a quarter of their peak, a third of a second.
_PRODUCTS_PER_SM = 2**36


class CudaDriver(Driver):
    language = "cuda"

    def __init__(self, info: DeviceInfo, config: Config) -> None:
        self.info, self.submits_whole = info, config.graph_replay
        with self._errors("opening"):
            self.gpu = Gpu.numbered(info.index)
            is_integrated = bool(_runtime.getDeviceProperties(info.index)["integrated"])
            # The current device and stream belong to the calling thread, which is the worker.
            cupy.cuda.Device(info.index).use()
            self._stream = cupy.cuda.Stream(non_blocking=True)
            self._stream.use()
            self._uploads, self._downloads = Uploads(self._stream), Downloads(self._stream)
        self.limits = Limits(
            # Kernels count values in 32 bits, and the smallest value has two bytes.
            binding_bytes=2**33 - ALIGNMENT,
            # Every architecture gives a kernel this much without being asked.
            shared_bytes=48 << 10,
            buffers_per_kernel=64,
            products_per_submit=self.gpu.multiprocessors * _PRODUCTS_PER_SM,
            memory_bytes=self.gpu.memory_bytes,
            shares_host_memory=is_integrated,
        )
        self._allocator = Allocator(info.name)
        #: Blocks that another library can reach.
        self._shared: WeakSet[Block] = WeakSet()
        #: What each submission uses, by its number, until it is known to have ended.
        self._in_flight: deque[tuple[int, object]] = deque()
        self._submissions = 0

    def allocate(self, nbytes: int, zeroed: bool) -> Block:
        with self._errors(f"allocating {nbytes:,} bytes"):
            block = self._allocator.allocate(nbytes)
            if zeroed:
                _runtime.memsetAsync(block.address, 0, nbytes, self._stream.ptr)
        return block

    def write(self, handle: Block, data: Bytes) -> None:
        with self._errors(f"writing {data.nbytes:,} bytes"):
            self._follow_other_streams([handle])
            self._uploads.write(handle, data)

    def compile(self, kernel: Kernel | Builtin) -> Bindable:
        with self._errors(f"loading {kernel.name}"):
            if kernel != FP8_MATMUL:
                return Pipeline(kernel)
            # Only now, since nvmath-python is optional.
            from trueno.backends.cuda.cublaslt import Fp8Matmul

            return Fp8Matmul()

    def record(self, launches: Sequence[Launch], pipelines: Sequence[Bindable]) -> Recording:
        with self._errors("capturing a graph"):
            recording = Recording(launches, pipelines)
            if self.submits_whole:
                recording.capture(self._stream)
        return recording

    def submit(
        self,
        recording: Recording | None = None,
        before: Sequence[Copy] = (),
        after: Sequence[Copy] = (),
        reads: Sequence[tuple[Block, int]] = (),
    ) -> Callable[[], list[Bytes]]:
        copied = [block for copy in (*before, *after) for block in (copy.source, copy.target)]
        copied += [block for block, _ in reads]
        number = self._submissions = self._submissions + 1
        with self._errors("running"):
            self._follow_other_streams(copied, recording.blocks if recording else ())
            self._copy(before)
            if recording:
                recording.launch(self._stream)
            self._copy(after)
            download = self._downloads.start(reads)
        self._in_flight.append((number, (recording, copied, download)))

        def wait() -> list[Bytes]:
            with self._errors("running"):
                arrays = download()
            while self._in_flight and self._in_flight[0][0] <= number:
                self._in_flight.popleft()
            return arrays

        return wait

    def time(self, recording: Recording) -> list[float]:
        def delay(launches: int) -> None:
            cycles = {"cycles": launches * _CYCLES_PER_LAUNCH}
            self._delay.bind(Launch(Shader.of("delay", 1), {}, cycles, grid=1))()

        with self._errors("timing"):
            self._follow_other_streams(recording.blocks)
            return recording.time(self._stream, delay)

    def adopt(self, foreign: Any, shape: Shape | None, dtype: str | None) -> tuple[Any, Shape, str]:
        adopted = interop.adopt(foreign, shape, dtype, self.info.index)
        self._shared.add(adopted[0])
        return adopted

    def share(self, handle: Block, shape: Shape, dtype: str, owner: object) -> Any:
        # Runs end before they return, but an upload may still be on its way.
        self.submit()()
        handle.disown()
        self._shared.add(handle)
        return interop.as_array(handle, shape, dtype, owner, self.info.index)

    def free_bytes(self) -> int:
        with self._errors("asking for its free memory"):
            return int(_runtime.memGetInfo()[0])

    def close(self) -> None:
        # After a kernel has faulted every call fails, and the run that met it has said so.
        with suppress(*_CUDA_ERRORS):
            self._stream.synchronize()
        self._in_flight.clear()
        self._allocator.close()
        del self._uploads, self._downloads

    @cached_property
    def _delay(self) -> Pipeline:
        return Pipeline(Shader.of("delay", 1))

    def _follow_other_streams(self, *groups: Iterable[Block]) -> None:
        """Wait for whatever another library has queued, if it could touch one of these blocks.

        Nothing says which streams it has used since it got the memory, so this waits for all.
        """
        if self._shared and any(block in self._shared for group in groups for block in group):
            wait_for_every_stream()

    def _copy(self, copies: Sequence[Copy]) -> None:
        for copy in copies:
            source, target, kind = copy.source, copy.target, _runtime.memcpyDeviceToDevice
            _runtime.memcpyAsync(
                target.address + copy.target_offset,
                source.address + copy.source_offset,
                copy.nbytes,
                kind,
                self._stream.ptr,
            )

    @contextmanager
    def _errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except _CUDA_ERRORS as error:
            # A device that cannot be opened is a DeviceError, so that `auto` moves on.
            full = is_out_of_memory(error) and action != "opening"
            kind = OutOfMemoryError if full else DeviceError
            is_lost = _LOST.search(str(error))
            advice = "; CUDA will not work again in this process" if is_lost else ""
            raise kind(f"{self.info.name} failed while {action}: {error}{advice}") from None
