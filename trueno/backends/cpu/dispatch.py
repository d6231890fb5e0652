"""The native dispatcher."""

from collections.abc import Mapping
from typing import Any

from trueno.backends.cpu.kernels.accumulating import AccumulatingKernels
from trueno.backends.cpu.kernels.attention import AttentionKernels
from trueno.backends.cpu.kernels.delta import DeltaKernels
from trueno.backends.cpu.kernels.experts import ExpertKernels
from trueno.backends.cpu.kernels.generated import GeneratedKernels
from trueno.backends.cpu.kernels.paged import PagedKernels
from trueno.backends.cpu.kernels.products import ProductKernels
from trueno.backends.cpu.kernels.routing import RoutingKernels
from trueno.backends.cpu.kernels.rows import RowKernels
from trueno.backends.cpu.kernels.sampling import SamplingKernels
from trueno.backends.cpu.kernels.sorting import SortingKernels
from trueno.backends.cpu.reference import launch_meaning
from trueno.graph.custom import Kernel
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.kernels.lowering.composed import ComposedDispatch
from trueno.kernels.lowering.part import Lower, Part
from trueno.quant.formats import is_packed
from trueno.runtime.buffer import Buffer
from trueno.runtime.device import Device
from trueno.runtime.dispatch import recorder_of
from trueno.runtime.recorder import Recorder


def _for_numpy(recorder: Recorder, buffer: Buffer) -> Buffer:
    """NumPy gets packed weights as float32."""
    if isinstance(buffer, Buffer) and is_packed(buffer.dtype):
        return ProductKernels(recorder).unpacked(recorder.executor.check_owns(buffer))
    return buffer


class _NumpyMeanings(Part):
    """The last resort, for an op that has no native kernel and is not made of other ops."""

    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {Op: self._lower}

    def supports(self, node: TensorNode) -> bool:
        return node.operation.decompose is None

    def _lower(self, node: TensorNode, out: Any, *inputs: Buffer) -> None:
        assert not node.fused
        launch_meaning(self.recorder, node, out, *(_for_numpy(self.recorder, x) for x in inputs))


_PARTS = (
    GeneratedKernels,
    RowKernels,
    SortingKernels,
    AccumulatingKernels,
    ProductKernels,
    RoutingKernels,
    ExpertKernels,
    AttentionKernels,
    DeltaKernels,
    PagedKernels,
    SamplingKernels,
    _NumpyMeanings,
)


class NativeDispatch(ComposedDispatch):
    def __init__(self, device: Device) -> None:
        super().__init__(device, _PARTS)

    def emit(
        self,
        kernel: Kernel,
        buffers: Mapping[str, Buffer],
        params: Mapping[str, int | float] | None = None,
        grid: int | None = None,
    ) -> None:
        """A user's kernel is NumPy."""
        plain = {name: _for_numpy(recorder_of(self), buffer) for name, buffer in buffers.items()}
        super().emit(kernel, plain, params, grid)
