"""A dispatcher made of parts."""

from collections.abc import Iterable
from typing import Any

from trueno.core.errors import UnsupportedError
from trueno.graph.node import TensorNode
from trueno.graph.ops.custom import Custom
from trueno.kernels.lowering.part import Lower, Part
from trueno.runtime.device import Device
from trueno.runtime.dispatch import RecordingDispatch, recorder_of
from trueno.runtime.recorder import Recorder


class ComposedDispatch(RecordingDispatch):
    """Each node goes to the one of `parts` that lowers its record."""

    _fuses = True

    def __init__(self, device: Device, parts: Iterable[type[Part]]) -> None:
        super().__init__(device)
        self._parts = list(parts)

    def supports(self, node: TensorNode) -> bool:
        return isinstance(node.operation, Custom) or self._lowering(node) is not None

    def _launch(self, node: TensorNode, out: Any, *inputs: Any) -> None:
        lower = self._lowering(node)
        if lower is None:
            raise UnsupportedError(f"no kernel runs {node!r}; let supports(node) decline it")
        lower(node, out, *inputs)

    def _lowering(self, node: TensorNode) -> Lower | None:
        table = recorder_of(self).once(self._table)
        for record in type(node.operation).__mro__:
            if record in table and table[record][0].supports(node):
                return table[record][1]
        return None

    def _table(self, recorder: Recorder) -> dict[type, tuple[Part, Lower]]:
        parts = [part(recorder) for part in self._parts]
        return {op: (part, lower) for part in parts for op, lower in part.lowerings().items()}
