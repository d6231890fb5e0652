"""Running totals along an axis."""

from typing import Any, ClassVar

import numpy as np

from trueno.core.expr import Expr, Place, where
from trueno.core.numbers import ceil_div
from trueno.graph.op import Array, Op, Operand, Reduction, State
from trueno.graph.ops.layout import Slice, replaced
from trueno.graph.ops.reductions import AlongAxis, Max, Min, Prod, Sum
from trueno.graph.rules import axis_index, common_dtype
from trueno.graph.tensor import Tensor
from trueno.graph.value import Result, Spec
from trueno.quant.host import Shape

#: Values that a thread adds up. Its neighbours read the same ones, so they come from the cache.
_CHUNK = 16


class Scan(Op, abstract=True):
    axis: int = 0
    total: ClassVar[type[AlongAxis]]
    ufunc: ClassVar[np.ufunc]

    def rule(self, x: Spec) -> Result:
        axis_index(self.axis, x.shape)
        return Result(x.shape, common_dtype([x], self.total.takes))

    def numpy(self, x: Array) -> Any:
        return self.ufunc.accumulate(x, self.axis, np.float64 if x.dtype.kind == "f" else x.dtype)

    def decompose(self, x: Tensor) -> Any:
        """The totals of whole chunks are scanned in their turn, so rounding grows as log(n)."""
        axis = axis_index(self.axis, x.shape)
        within = ChunkScan(type(self)(axis))
        chunks = ceil_div(x.shape[axis], _CHUNK) - 1
        if chunks < 1:
            return within(x)
        whole = Slice(0, chunks * _CHUNK, 1, axis)(x)
        totals = self.total(axis + 1)(whole.reshape(replaced(x.shape, axis, chunks, _CHUNK)))
        return within(x, type(self)(axis)(totals))


class ChunkScan(Reduction):
    """The running total within each chunk of an axis. A second input, the running total at the
    end of each chunk, carries over into the next."""

    scan: Scan
    arity = (1, 2)

    @property
    def axis(self) -> int:
        return self.scan.axis

    @property
    def total(self) -> AlongAxis:
        return self.scan.total(self.axis)

    def rule(self, x: Spec, *ends: Spec) -> Result:
        return Result(x.shape, x.dtype)

    def numpy(self, x: Array, *ends: Array) -> Any:
        cuts = range(_CHUNK, x.shape[self.axis], _CHUNK)
        chunks = [self.scan.numpy(chunk) for chunk in np.split(x, cuts, self.axis)]
        for carried in ends:
            for n in range(1, len(chunks)):
                chunks[n] = self.scan.ufunc(carried.take([n - 1], self.axis), chunks[n])
        return np.concatenate(chunks, self.axis)

    def window(self, x: Spec, *ends: Spec) -> Shape:
        return (_CHUNK,)

    def term(self, at: Place, step: Place, x: Operand, *ends: Operand) -> State:
        index, nothing = at[self.axis], self.start(x.dtype)[0]
        own, _ = (index // _CHUNK * _CHUNK + step[0]).within(x.shape[self.axis])
        wanted = step[0].value <= (index % _CHUNK).value
        state: State = (where(wanted, self._read(x, replaced(at, self.axis, own)), nothing),)
        for carried in ends:
            chunk, exists = (index // _CHUNK - 1).within(carried.shape[self.axis])
            carry = self._read(carried, replaced(at, self.axis, chunk))
            state = self.combine(state, (where(exists & step[0].value.equals(0), carry, nothing),))
        return state

    def start(self, dtype: str) -> State:
        return self.total.start(dtype)

    def combine(self, a: State, b: State) -> State:
        return self.total.combine(a, b)

    def finish(self, state: State, count: int, dtype: str) -> Expr:
        return self.total.finish(state, count, dtype)

    def _read(self, x: Operand, at: Place) -> Expr:
        return self.total.term(replaced(at, self.axis), at[self.axis : self.axis + 1], x)[0]


class Cumsum(Scan):
    total, ufunc = Sum, np.add


class Cumprod(Scan):
    total, ufunc = Prod, np.multiply


class Cummax(Scan):
    total, ufunc = Max, np.maximum


class Cummin(Scan):
    total, ufunc = Min, np.minimum
