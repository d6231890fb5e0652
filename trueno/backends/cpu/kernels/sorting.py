"""The first few values of a sort. A longer one runs its NumPy meaning."""

from collections.abc import Mapping
from functools import cache

from trueno.backends.cpu.kernels.part import Given, NativePart
from trueno.backends.cpu.kernels.ranks import FIRST, LAST, id_of, ranks
from trueno.backends.cpu.llvm.code import Code, Routine
from trueno.backends.cpu.llvm.processor import Processor
from trueno.core.dtypes import DTYPES
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.sorting import TopK
from trueno.kernels.lowering.part import Lower
from trueno.runtime.buffer import Buffer

_MOST_KEPT = 128


@cache
def _top_k(processor: Processor, kind: str, largest: bool) -> Routine:
    """A task is a row. The best so far stay in order, and most vectors have none to add."""
    code = Code("top_k", processor)
    columns, k = code.integer("columns"), code.integer("k")
    best = code.local("i64", 1 + _MOST_KEPT)
    for row in code.tasks():
        x = code.buffer("x", kind) + row * columns
        for n in code.range(0, k + 1):
            best[n] = n.equals(0).where(FIRST, code.number(LAST, "i64"))
        for at in code.range(0, columns, code.lanes):
            own = ranks(code, (x + at).load(code.lanes), at) ^ (0 if largest else -1 << 32)
            with code.when((own > best[k]).reduce("or")):
                for lane in code.range(0, (columns - at).min(code.lanes)):
                    rank, place = own.lane(lane), code.variable(k)
                    with code.when(rank > best[k]):
                        with code.repeat(lambda: best[place.value - 1] < rank):
                            best[place.value] = best[place.value - 1]
                            place.value -= 1
                        best[place.value] = rank
        for n in code.range(0, k):
            code.buffer("order", "i32")[row * k + n] = column = id_of(best[n + 1])
            code.buffer("out", kind)[row * k + n] = x[column]
    return code.finish()


class SortingKernels(NativePart):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {TopK: self._lower}

    def supports(self, node: TensorNode) -> bool:
        return node.shape[-1] <= _MOST_KEPT

    def _lower(self, node: TensorNode, out: tuple[Buffer, Buffer], x: Buffer) -> None:
        columns, op = x.shape[-1], node.operation
        given: Given = {"x": x, "out": out[0], "order": out[1], "columns": columns, "k": op.k}
        kernel = _top_k(self.processor, DTYPES[x.dtype].stored.name, op.largest)
        self.launch(kernel, x.size // columns, columns, given)
