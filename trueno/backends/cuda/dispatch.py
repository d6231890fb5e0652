"""The CUDA backend's dispatcher."""

from trueno.backends.cuda.attention import CudaAttention
from trueno.backends.cuda.products import CudaProducts
from trueno.kernels.lowering.gpu import GpuDispatch
from trueno.runtime.device import Device


class CudaDispatch(GpuDispatch):
    """Lowers a graph to the kernels in `shaders/cuda`."""

    def __init__(self, device: Device) -> None:
        super().__init__(device, (CudaProducts, CudaAttention))
