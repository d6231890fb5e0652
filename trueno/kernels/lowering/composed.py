"""A dispatcher made of parts."""

from collections.abc import Iterable
from typing import Any

from trueno.core.errors import UnsupportedError
from trueno.graph.dispatch import method_name
from trueno.graph.node import TensorNode, TensorOp
from trueno.kernels.lowering.part import Lower, Part
from trueno.runtime.device import Device
from trueno.runtime.dispatch import RecordingDispatch, recorder_of
from trueno.runtime.recorder import Recorder


class ComposedDispatch(RecordingDispatch):
    """Each node goes to the one of `parts` that lowers its record."""

    def __init__(self, device: Device, parts: Iterable[type[Part]]) -> None:
        super().__init__(device)
        self._parts = list(parts)

    def supports(self, node: TensorNode) -> bool:
        return node.op is TensorOp.CUSTOM or self._lowering(node) is not None

    def supports_fusion(self, op: TensorOp) -> bool:
        """True, unless a subclass overrides the op's method. Override this too, to opt in."""
        return self._is_built_in(op)

    def _lower(self, node: TensorNode, out: Any, *inputs: Any) -> None:
        lower = self._lowering(node)
        if lower is None:
            raise UnsupportedError(f"no kernel runs {node!r}; let supports(node) decline it")
        lower(node, out, *inputs)

    dispatch_mul_mat = dispatch_matmul = dispatch_get_rows = dispatch_rope = _lower
    dispatch_rms_norm = dispatch_layer_norm = dispatch_softmax = dispatch_reduce = _lower
    dispatch_add = dispatch_mul = dispatch_silu = dispatch_unary = dispatch_binary = _lower
    dispatch_attention = dispatch_copy = dispatch_layout = dispatch_op = _lower

    def _is_built_in(self, op: TensorOp) -> bool:
        name = method_name(op)
        return getattr(type(self), name) is getattr(self.device.dispatcher_type, name)

    def _lowering(self, node: TensorNode) -> Lower | None:
        table = recorder_of(self).once(self._table)
        for record in type(node.operation).__mro__:
            if record in table and table[record][0].supports(node):
                return table[record][1]
        return None

    def _table(self, recorder: Recorder) -> dict[type, tuple[Part, Lower]]:
        parts = [part(recorder) for part in self._parts]
        return {op: (part, lower) for part in parts for op, lower in part.lowerings().items()}
