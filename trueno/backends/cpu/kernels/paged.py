"""The kernel that stores paged rows."""

from collections.abc import Mapping
from functools import cache

from trueno.backends.cpu.kernels.part import Arguments, NativePart
from trueno.backends.cpu.kernels.rows import reader, row_store
from trueno.backends.cpu.llvm.code import Code, Routine
from trueno.backends.cpu.llvm.processor import Processor
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.paged import StoreRows
from trueno.kernels.lowering.part import Lower
from trueno.runtime.buffer import Buffer


@cache
def _store_rows(processor: Processor) -> Routine:
    """A task is a row."""
    code = Code("store_rows", processor)
    size = code.integer("size")
    for row in code.tasks():
        slot = code.buffer("slots", "i32")[row].to("i64")
        values = reader(code, code.buffer("x") + row * size)
        row_store(code, code.buffer("out") + row * size, size, values)
        with code.when(slot.is_below(code.integer("count"))):
            row_store(code, code.buffer("words") + slot * size, size, values)
    return code.finish()


class PagedKernels(NativePart):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {StoreRows: self._store}

    def _store(
        self, node: TensorNode, out: Buffer, x: Buffer, words: Buffer, slots: Buffer
    ) -> None:
        rows, size = x.shape
        arguments: Arguments = {"x": x, "words": words, "slots": slots, "out": out}
        arguments |= {"size": size, "count": words.size // size}
        self.launch(_store_rows(self.processor), arguments, tasks=rows, task_values=size)
