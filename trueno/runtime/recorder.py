"""The base of every backend's dispatcher. It records launches; a `Program` replays them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from trueno.core.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from trueno.graph.custom import Kernel
from trueno.graph.dispatch import KernelDispatch
from trueno.graph.node import TensorNode, whole_number
from trueno.quant.host import Shape
from trueno.runtime.buffer import Buffer
from trueno.runtime.driver import Launch
from trueno.runtime.memory import ceil_div
from trueno.runtime.shaders import Shader

if TYPE_CHECKING:
    from trueno.runtime.device import Device

_MAX_GRID = 2**31 - 1


class RecordingDispatch(KernelDispatch):
    """To swap a kernel, override its `dispatch_` method and call `emit`."""

    def __init__(self, device: "Device") -> None:
        self.device = device
        self._reset()

    def _reset(self) -> None:
        self._launches: list[Launch] = []
        self._values: dict[int, Buffer] = {}
        self._label = ""
        self._tables: dict[bytes, Buffer] = {}
        #: What kernels can find out of range, and the limit. They report by position, from 1.
        self._checks: list[tuple[str, int]] = []
        self._fault = self.scratch((2,), "i32")

    def emit(
        self,
        kernel: Kernel,
        buffers: Mapping[str, Buffer],
        params: Mapping[str, int | float] | None = None,
        grid: int | None = None,
    ) -> None:
        """Record one launch. The kernel picks from `buffers` and `params` by name.

        It may also ask for `size`, the number of values in the buffer `out`, and for `groups`,
        which is `grid`. Without a `grid` of workgroups, there is a thread for each such value.
        """
        driver = self.device._driver
        if not isinstance(kernel, Kernel):
            raise InvalidTypeError(f"emit takes a trueno.Kernel, not {kernel!r}")
        check_language(kernel, self.device)
        if not isinstance(buffers.get("out"), Buffer):
            raise InvalidValueError(f"{kernel.name}: buffers must name its result 'out'")
        for name, buffer in buffers.items():
            shares_out = self.device._check_owns(buffer)._memory is buffers["out"]._memory
            if shares_out and name != "out":
                raise InvalidValueError(
                    f"{kernel.name}: out is also an input, {name!r}; use scratch"
                )
        size = buffers["out"].size
        grid = ceil_div(size, kernel.threads) if grid is None else whole_number("grid", grid)
        if not 0 <= grid <= _MAX_GRID:
            raise InvalidValueError(f"{kernel.name}: grid is {grid}, not 0 to {_MAX_GRID}")
        # Without what only a CustomOp has, equal sources share a pipeline.
        source = {driver.language: getattr(kernel, driver.language)}
        plain = Kernel(kernel.name, threads=kernel.threads, **source)
        self._launch(plain, grid, buffers, {"size": size, **(params or {})})

    def scratch(self, shape: Shape, dtype: str = "f32") -> Buffer:
        """A temporary. Its memory is shared with others before its first use and after its last."""
        return self.device._describe(shape, dtype)

    def buffer(self, index: int) -> Buffer:
        """The value of the node `index`, for the operands that `node.fused` names."""
        return self._values[index]

    def storage(self, node: TensorNode) -> Buffer:
        if node.value is None:
            value = self.scratch(node.shape, node.dtype)
        elif isinstance(node.value, Buffer):
            value = self.device._check_owns(node.value)
        else:
            value = self.device.upload(node.value, node.dtype)
        self._values[node.index] = value
        return value

    def dispatch_reshape(self, node: TensorNode, out: Buffer, x: Buffer) -> None:
        out._pieces = [x._memory]

    def dispatch_custom(self, node: TensorNode, out: Buffer, *inputs: Buffer) -> None:
        op = node.params.custom
        assert op is not None
        grid = op.grid(*(x.shape for x in inputs)) if op.grid else None
        named = dict(zip(op.inputs, inputs, strict=True))
        self.emit(op, {**named, "out": out}, node.params.scalars, grid)

    def _launch(
        self,
        kernel: Kernel | Shader,
        grid: int,
        buffers: Mapping[str, Buffer | None],
        params: Mapping[str, int | float],
        *,
        iterations: int = 0,
        nbytes: int | None = None,
    ) -> None:
        """`iterations` bounds one thread's loops. `nbytes` is for kernels that skip much data."""
        limit = self.device._driver.limits.iterations
        if limit is not None and iterations > limit:
            raise UnsupportedError(
                f"{self._label}: a thread would loop {iterations:,} times, and "
                f"{self.device.info.name} stops at {limit:,}; use shorter rows or a shorter context"
            )
        bound = {name: buffer for name, buffer in buffers.items() if buffer is not None}
        touched = sum(buffer._memory.nbytes for buffer in bound.values())
        if grid:
            moved = touched if nbytes is None else nbytes
            params = {**params, "groups": grid}
            self._launches.append(Launch(kernel, bound, params, grid, self._label, moved))

    def _table(self, values: NDArray[Any]) -> Buffer:
        """A small constant of 32-bit words, uploaded once however many launches read it."""
        key = values.tobytes()
        if key not in self._tables:
            self._tables[key] = self.device.upload(values.view(np.int32), "i32")
        return self._tables[key]

    def _check(self, what: str, limit: int) -> int:
        """The number under which a kernel reports, in `_fault`, a value that is out of range."""
        if (what, limit) not in self._checks:
            self._checks.append((what, limit))
        return self._checks.index((what, limit)) + 1

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.device.info})"


def check_language(kernel: Kernel, device: "Device") -> None:
    language = device._driver.language
    if getattr(kernel, language) is None:
        raise UnsupportedError(
            f"{kernel.name} cannot run on the {device.info.backend} backend: "
            f"it has no {language}= source"
        )
