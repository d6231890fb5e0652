"""The base of every backend's dispatcher. It records launches; a `Program` replays them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from trueno.core.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from trueno.core.numbers import ceil_div, whole_number
from trueno.graph.custom import Kernel
from trueno.graph.dispatch import KernelDispatch
from trueno.graph.node import TensorNode
from trueno.graph.ops.custom import Custom
from trueno.graph.ops.layout import Reshape
from trueno.quant.host import Shape
from trueno.runtime.buffer import Buffer, memory_of, share_memory_with
from trueno.runtime.executor import Executor, executor_of
from trueno.runtime.recorder import Recorder

_MAX_GRID = 2**31 - 1


class RecordingDispatch(KernelDispatch):
    """To swap a kernel, override its `dispatch_` method and call `emit`."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self._recorder = Recorder(executor_of(device))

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
        executor = executor_of(self.device)
        driver = executor.driver
        if not isinstance(kernel, Kernel):
            raise InvalidTypeError(f"emit takes a trueno.Kernel, not {kernel!r}")
        check_language(kernel, executor)
        if not isinstance(buffers.get("out"), Buffer):
            raise InvalidValueError(f"{kernel.name}: buffers must name its result 'out'")
        for name, buffer in buffers.items():
            shares_out = memory_of(executor.check_owns(buffer)) is memory_of(buffers["out"])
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
        self._recorder.launch(plain, grid, buffers, {"size": size, **(params or {})})

    def scratch(self, shape: Shape, dtype: str = "f32") -> Buffer:
        """A temporary. Its memory is shared with others before its first use and after its last."""
        return self._recorder.scratch(shape, dtype)

    def buffer(self, index: int) -> Buffer:
        """The value of the node `index`, for the operands that `node.fused` names."""
        return self._recorder.values[index]

    def storage(self, node: TensorNode) -> Buffer:
        if node.value is None:
            value: Buffer = self.scratch(node.shape, node.dtype)
        elif isinstance(node.value, Buffer):
            value = executor_of(self.device).check_owns(node.value)
        else:
            value = self.device.upload(node.value, node.dtype)
        self._recorder.values[node.index] = value
        return value

    def _lower(self, node: TensorNode, out: Any, *inputs: Buffer) -> None:
        operation = node.operation
        if isinstance(operation, Reshape):
            share_memory_with(out, *inputs)
        elif isinstance(operation, Custom):
            kernel = operation.custom
            grid = kernel.grid(*(x.shape for x in inputs)) if kernel.grid else None
            named = dict(zip(kernel.inputs, inputs, strict=True))
            self.emit(kernel, {**named, "out": out}, operation.scalars, grid)
        else:
            self._launch(node, out, *inputs)

    def _launch(self, node: TensorNode, out: Any, *inputs: Buffer) -> None:
        """Record the backend's own kernels for a node."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.device.info})"


def recorder_of(dispatcher: RecordingDispatch) -> Recorder:
    return dispatcher._recorder


@contextmanager
def recording(dispatcher: RecordingDispatch) -> Iterator[Recorder]:
    """A fresh recorder for one program, of which the dispatcher keeps nothing afterwards."""
    executor = executor_of(dispatcher.device)
    recorder = dispatcher._recorder = Recorder(executor)
    try:
        yield recorder
    finally:
        dispatcher._recorder.finish()
        dispatcher._recorder = Recorder(executor)


def check_language(kernel: Kernel, executor: Executor) -> None:
    driver = executor.driver
    if getattr(kernel, driver.language) is None:
        raise UnsupportedError(
            f"{kernel.name} cannot run on the {driver.info.backend} backend: "
            f"it has no {driver.language}= source"
        )
