"""The op methods that `ComputeGraph`, `GpuCommandBatch` and their handles share."""

from trueno.graph.methods.attention import AttentionMethods
from trueno.graph.methods.base import Id
from trueno.graph.methods.images import ImageMethods
from trueno.graph.methods.products import ProductMethods
from trueno.graph.methods.tensors import TensorMethods


class OpMethods(TensorMethods[Id], ProductMethods[Id], ImageMethods[Id], AttentionMethods[Id]):
    """Each method checks its shapes, queues an op, and returns the handle of its result."""
