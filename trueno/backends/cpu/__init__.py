"""The NumPy backend: the reference for the others, and the last resort without an adapter.

It holds weights as float32, and its products are exact whatever `activations` says.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueno.core.config import Config
from trueno.core.errors import InvalidValueError, OutOfMemoryError
from trueno.graph.custom import Kernel
from trueno.graph.node import TensorNode
from trueno.graph.table import OPS
from trueno.quant.array import QuantizedArray
from trueno.quant.host import Shape
from trueno.quant.tensor import PLAIN_TYPES
from trueno.runtime.buffer import Buffer
from trueno.runtime.device import Device
from trueno.runtime.driver import Bytes, Copy, DeviceInfo, Driver, Launch, Limits, host_memory_bytes
from trueno.runtime.recorder import RecordingDispatch
from trueno.runtime.shaders import Shader


def find_devices() -> list[DeviceInfo]:
    return [DeviceInfo("cpu", "NumPy", is_software=True, driver=np.__version__)]


def open_device(info: DeviceInfo, config: Config) -> Device:
    return Device(config, lambda: CpuDriver(info), CpuDispatch)


class CpuDispatch(RecordingDispatch):
    """Every op is its NumPy meaning from the op table."""

    def _compute(self, node: TensorNode, out: Buffer, *inputs: Buffer) -> None:
        compute, params = OPS[node.op].compute, node.params
        kernel = Kernel(node.label, numpy=lambda **arrays: compute(params, *arrays.values()))
        self.emit(kernel, {**{f"input{i}": x for i, x in enumerate(inputs)}, "out": out})

    dispatch_mul_mat = dispatch_matmul = dispatch_get_rows = _compute
    dispatch_rms_norm = dispatch_layer_norm = dispatch_softmax = dispatch_reduce = _compute
    dispatch_add = dispatch_mul = dispatch_silu = dispatch_unary = dispatch_binary = _compute
    dispatch_rope = dispatch_attention = dispatch_copy = dispatch_layout = _compute


class CpuDriver(Driver):
    language = "numpy"

    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        memory = host_memory_bytes()
        self.limits = Limits(binding_bytes=memory or 2**40, memory_bytes=memory)

    def allocate(self, nbytes: int, zeroed: bool) -> Bytes:
        try:
            return np.zeros(nbytes, np.uint8)
        except MemoryError:
            raise OutOfMemoryError(f"the host has no {nbytes:,} bytes to spare") from None

    def write(self, handle: Bytes, data: Bytes) -> None:
        handle[: data.size] = data

    def packed_bytes(self, dtype: str, shape: Shape) -> int:
        return 4 * math.prod(shape)

    def pack(self, weights: QuantizedArray) -> Bytes:
        return weights.dequantize().reshape(-1).view(np.uint8)

    def share(self, handle: Bytes, shape: Shape, dtype: str, owner: object) -> NDArray[Any]:
        return (
            handle[: 4 * math.prod(shape)].view(PLAIN_TYPES.get(dtype, np.float32)).reshape(shape)
        )

    def compile(self, kernel: Kernel | Shader) -> None:
        return None

    def record(
        self, launches: Sequence[Launch], pipelines: Sequence[Any]
    ) -> list[Callable[[], None]]:
        return [self._bind(launch) for launch in launches]

    def submit(
        self,
        recording: Any = None,
        before: Sequence[Copy] = (),
        after: Sequence[Copy] = (),
        reads: Sequence[tuple[Bytes, int]] = (),
    ) -> Callable[[], list[Bytes]]:
        self._copy(before)
        self.time(recording or [])
        self._copy(after)
        arrays = [handle[:nbytes].copy() for handle, nbytes in reads]
        return lambda: arrays

    def time(self, recording: list[Callable[[], None]]) -> list[float]:
        seconds = []
        # Like a GPU, give infinities and NaNs without a warning.
        with np.errstate(all="ignore"):
            for step in recording:
                started = time.perf_counter()
                step()
                seconds.append(time.perf_counter() - started)
        return seconds

    def _copy(self, copies: Sequence[Copy]) -> None:
        for copy in copies:
            self.write(copy.target, copy.source[: copy.nbytes])

    def _bind(self, launch: Launch) -> Callable[[], None]:
        assert isinstance(launch.kernel, Kernel) and launch.kernel.numpy
        name, function = launch.kernel.name, launch.kernel.numpy
        arrays = {
            key: self.share(buffer._memory.handle, buffer.shape, buffer.dtype, None)
            for key, buffer in launch.buffers.items()
        }
        out = arrays.pop("out")
        scalars = {key: v for key, v in launch.params.items() if key not in ("size", "groups")}

        def run() -> None:
            try:
                value = function(**arrays, **scalars)
            except MemoryError as error:
                raise OutOfMemoryError(f"{name}: {error}") from None
            if np.shape(value) != out.shape:
                raise InvalidValueError(f"{name} gave shape {np.shape(value)}, not {out.shape}")
            out[...] = value

        return run
