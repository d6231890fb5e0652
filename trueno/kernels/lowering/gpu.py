"""The parts that both GPU backends share.

Each hand-written kernel has the same name, template parameters, buffers and scalars in every
shader language.
"""

from collections.abc import Iterable

from trueno.kernels.lowering.attention import AttentionLowering
from trueno.kernels.lowering.composed import ComposedDispatch
from trueno.kernels.lowering.delta import DeltaLowering
from trueno.kernels.lowering.doubles import DoubleProducts
from trueno.kernels.lowering.generated import GeneratedKernels
from trueno.kernels.lowering.paged import PagedRows
from trueno.kernels.lowering.part import Part
from trueno.kernels.lowering.products import ProductLowering
from trueno.kernels.lowering.rope import RopeLowering
from trueno.kernels.lowering.rows import RowLowering
from trueno.kernels.lowering.sampling import SamplingLowering
from trueno.kernels.lowering.sorting import Sorting
from trueno.runtime.device import Device

_PARTS = (
    *(GeneratedKernels, RowLowering, PagedRows, Sorting, DoubleProducts, ProductLowering),
    *(RopeLowering, AttentionLowering, DeltaLowering, SamplingLowering),
)


class GpuDispatch(ComposedDispatch):
    def __init__(self, device: Device, own_parts: Iterable[type[Part]] = ()) -> None:
        """`own_parts` are a backend's subclasses of the shared parts, which they replace."""
        own = tuple(own_parts)
        parts = [next((x for x in own if issubclass(x, part)), part) for part in _PARTS]
        super().__init__(device, parts)
