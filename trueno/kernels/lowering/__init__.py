"""Turns nodes into launches, once for both GPU backends.

Each kernel has the same name, template parameters, buffers and scalars in every shader language.
"""

from trueno.graph.dispatch import method_name
from trueno.graph.node import TensorOp
from trueno.kernels.lowering.attention import AttentionLowering
from trueno.kernels.lowering.elementwise import ElementwiseLowering
from trueno.kernels.lowering.products import ProductLowering


class GpuDispatch(ElementwiseLowering, ProductLowering, AttentionLowering):
    def supports_fusion(self, op: TensorOp) -> bool:
        """True, unless a subclass overrides the op's method. Override this too, to opt in."""
        name = method_name(op)
        return getattr(type(self), name) is getattr(self.device.dispatcher_type, name)
