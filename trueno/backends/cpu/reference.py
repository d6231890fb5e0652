"""NumPy as a device: the reference for the others, and the last resort without an adapter.

It holds weights as float32, and its products are exact whatever `activations` says.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueno.core.errors import InvalidValueError, OutOfMemoryError
from trueno.core.host import host_memory_bytes
from trueno.graph.custom import Kernel
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.quant.array import QuantizedArray
from trueno.quant.formats import element_type
from trueno.quant.host import Shape
from trueno.runtime.buffer import Buffer, memory_of
from trueno.runtime.dispatch import RecordingDispatch, recorder_of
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
from trueno.runtime.recorder import Recorder


@dataclass(frozen=True)
class _Meaning(Builtin):
    """An op's own NumPy. Its launch has the inputs, and then the results, in order."""

    operation: Op = field(compare=False)


def launch_meaning(
    recorder: Recorder, node: TensorNode, out: Buffer | tuple[Buffer, ...], *inputs: Buffer
) -> None:
    buffers = {f"in{n}": x for n, x in enumerate(inputs)}
    buffers |= {f"out {n}": x for n, x in enumerate(out if isinstance(out, tuple) else [out])}
    recorder.launch(_Meaning(node.label, 1, node.operation), 1, buffers, {})


class NumpyDispatch(RecordingDispatch):
    """Every op is the NumPy meaning in its record."""

    def supports(self, node: TensorNode) -> bool:
        return True

    def _launch(self, node: TensorNode, out: Buffer | tuple[Buffer, ...], *inputs: Buffer) -> None:
        launch_meaning(recorder_of(self), node, out, *inputs)


def _quietly() -> np.errstate:
    """Like a GPU, give infinities and NaNs without a warning."""
    return np.errstate(all="ignore")


class NumpyDriver(Driver):
    language = "numpy"
    queues = False

    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        self.limits = Limits(
            binding_bytes=host_memory_bytes() or 2**40,
            shares_host_memory=True,
            cheap_rows=CHEAP_ROWS_ON_CPU,
        )
        #: For the next submit, by the address of the memory that each stands in for.
        self.stand_ins: dict[int, Bytes] = {}

    def allocate(self, nbytes: int, zeroed: bool) -> Bytes:
        try:
            return np.zeros(nbytes, np.uint8)
        except MemoryError:
            raise OutOfMemoryError(f"the host has no {nbytes:,} bytes to spare") from None

    def write(self, handle: Bytes, data: Bytes) -> None:
        handle[: data.size] = data

    def packed_bytes(self, dtype: str, shape: Shape) -> int:
        return element_type(dtype).size * math.prod(shape)

    def write_weights(self, handle: Bytes, weights: QuantizedArray) -> int:
        values = weights.dequantize()
        self.write(handle, values.reshape(-1).view(np.uint8))
        return values.nbytes

    def share(self, handle: Bytes, shape: Shape, dtype: str, owner: object) -> NDArray[Any]:
        stored = element_type(dtype).stored
        return handle[: stored.size * math.prod(shape)].view(stored.numpy).reshape(shape)

    def compile(self, kernel: Kernel | Builtin) -> None:
        return None

    def record(
        self, launches: Sequence[Launch], pipelines: Sequence[Any]
    ) -> list[Callable[[], None]]:
        return [self.bind(launch) for launch in launches]

    def submit(
        self,
        recording: Any = None,
        before: Sequence[Copy] = (),
        after: Sequence[Copy] = (),
        reads: Sequence[tuple[Bytes, int]] = (),
    ) -> Callable[[], list[Bytes]]:
        try:
            self._copy(before)
            with _quietly():
                for step in recording or []:
                    step()
            self._copy(after)
            arrays = [self._read(handle, nbytes) for handle, nbytes in reads]
        finally:
            self.stand_ins.clear()
        return lambda: arrays

    def use_stand_ins(self, stand_ins: Sequence[tuple[Bytes, Bytes]]) -> None:
        self.stand_ins.update((handle.ctypes.data, array) for handle, array in stand_ins)

    def _current(self, handle: Bytes) -> Bytes:
        return self.stand_ins.get(handle.ctypes.data, handle) if self.stand_ins else handle

    def _read(self, handle: Bytes, nbytes: int) -> Bytes:
        array = self._current(handle)
        return handle[:nbytes].copy() if array is handle else array

    def time(self, recording: list[Callable[[], None]]) -> list[float]:
        seconds = []
        with _quietly():
            for step in recording:
                started = time.perf_counter()
                step()
                seconds.append(time.perf_counter() - started)
        return seconds

    def _copy(self, copies: Sequence[Copy]) -> None:
        for copy in copies:
            source = copy.source[copy.source_offset :][: copy.nbytes]
            self.write(copy.target[copy.target_offset :], source)

    def bind(self, launch: Launch) -> Callable[[], None]:
        """A launch of NumPy, ready to run."""
        kernel, name = launch.kernel, launch.kernel.name
        scalars = {key: v for key, v in launch.params.items() if key not in ("size", "groups")}
        handles = {key: memory_of(buffer).handle for key, buffer in launch.buffers.items()}
        specs = {key: (buffer.shape, buffer.dtype) for key, buffer in launch.buffers.items()}
        out_keys = [key for key in handles if key.partition(" ")[0] == "out"]

        def array(key: str) -> NDArray[Any]:
            return self.share(self._current(handles[key]), *specs[key], None)

        def compute() -> Any:
            inputs = {
                key: array(key).astype(element_type(dtype).numpy, copy=False)
                for key, (_, dtype) in specs.items()
                if key not in out_keys
            }
            if isinstance(kernel, _Meaning):
                return kernel.operation.numpy(*inputs.values())
            assert isinstance(kernel, Kernel) and kernel.numpy
            return kernel.numpy(**inputs, **scalars)

        def run() -> None:
            try:
                result = compute()
            except MemoryError as error:
                raise OutOfMemoryError(f"{name}: {error}") from None
            results = result if len(out_keys) > 1 else [result]
            for out, value in zip(map(array, out_keys), results, strict=True):
                if np.shape(value) != out.shape:
                    raise InvalidValueError(f"{name} gave shape {np.shape(value)}, not {out.shape}")
                out[...] = value

        return run
