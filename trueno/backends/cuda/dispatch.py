"""The CUDA backend's dispatcher."""

from typing import Any

from trueno.backends.cuda.attention import CudaAttention
from trueno.backends.cuda.devices import gpu_of
from trueno.backends.cuda.paths import DEPENDENT_LAUNCH
from trueno.backends.cuda.products import CudaProducts
from trueno.graph.node import TensorNode
from trueno.kernels.lowering.gpu import GpuDispatch
from trueno.kernels.paths import may_take
from trueno.kernels.tiles import tiles_of
from trueno.runtime.device import Device
from trueno.runtime.dispatch import recorder_of
from trueno.runtime.recorder import Recorder


class CudaDispatch(GpuDispatch):
    """Lowers a graph to the kernels in `shaders/cuda`."""

    def __init__(self, device: Device) -> None:
        super().__init__(device, (CudaProducts, CudaAttention))

    def _launch(self, node: TensorNode, out: Any, *inputs: Any) -> None:
        recorder_of(self).once(_choose_features)
        super()._launch(node, out, *inputs)


def _choose_features(recorder: Recorder) -> None:
    device = recorder.device
    is_wanted = gpu_of(recorder).has_dependent_launch and tiles_of(device).dependent_launch
    if is_wanted and may_take(device, DEPENDENT_LAUNCH):
        recorder.features |= {DEPENDENT_LAUNCH.name}
