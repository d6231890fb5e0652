"""The kernel that stores paged rows. Reading them back is a gather like any other."""

from collections.abc import Mapping

from trueno.core.expr import bits, parameter, position
from trueno.core.numbers import ceil_div
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.paged import StoreRows
from trueno.kernels.ir.kernel import Kernel
from trueno.kernels.lowering.generated import launch
from trueno.kernels.lowering.part import Lower, Part
from trueno.runtime.buffer import Buffer

_THREADS = 128


class PagedRows(Part):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {StoreRows: self._store}

    def _store(
        self, node: TensorNode, out: Buffer, x: Buffer, words: Buffer, slots: Buffer
    ) -> None:
        size, kernel = x.shape[1], Kernel("store_rows", _THREADS, ceil_div(x.size, _THREADS))
        source, places = kernel.array("x", "f32", "read"), kernel.array("slots", "i32", "read")
        kept, result = kernel.array("words", "i32", "write"), kernel.array("out", "f32", "write")
        at, count = kernel.group * _THREADS + kernel.thread, words.size // size
        with kernel.when(at.value < parameter(x.size, "i32")):
            value, slot = kernel.fix(source[at]), kernel.fix(places[at // size])
            kernel.store(result, at, [value])
            with kernel.when((slot >= 0) & (slot < parameter(count, "i32"))):
                kernel.store(kept, position(slot, count) * size + at % size, [bits(value)])
        launch(self.recorder, kernel, {"x": x, "slots": slots, "words": words, "out": out})
