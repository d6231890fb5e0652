"""Softmax and the norms. A task is a row, which it goes through a vector at a time."""

import math
from collections.abc import Callable, Mapping
from functools import cache

from trueno.backends.cpu.kernels.part import Given, NativePart
from trueno.backends.cpu.llvm.code import Code, Routine
from trueno.backends.cpu.llvm.instructions import exp, log2
from trueno.backends.cpu.llvm.printer import applied
from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.llvm.values import Pointer, Value, Whole
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.rows import AlongRows, LayerNorm, LogSoftmax, RmsNorm, Softmax
from trueno.graph.passes.products import FusedNormMaps
from trueno.kernels.ir.function import Function
from trueno.kernels.lowering.part import Lower
from trueno.runtime.buffer import Buffer

#: Gives the `Code.lanes` values from a column on. Those past the row's end are ignored.
Terms = Callable[[Value], Value]
#: After this many columns, float32 sums go into a float64 one.
_SPAN = 2048


def row_sum(code: Code, columns: Whole, terms: Terms) -> Value:
    whole = code.variable(0, "f64")
    for start in code.range(0, columns, _SPAN):
        sums = code.variable(0, "f32", code.lanes)
        for at in code.range(start, (start + _SPAN).min(columns), code.lanes):
            sums.value += code.first(columns - at, code.lanes).where(terms(at), 0)
        whole.value += sums.value.sum()
    return whole.value.to("f32")


def row_max(code: Code, columns: Whole, terms: Terms, kind: str = "f32") -> Value:
    """It ignores NaNs."""
    least = -math.inf if kind == "f32" else -(2**63 if kind == "i64" else 2**31)
    best = code.variable(least, kind, code.lanes)
    for at in code.range(0, columns, code.lanes):
        best.value = best.value.max(code.first(columns - at, code.lanes).where(terms(at), least))
    return best.value.reduce("fmax" if kind == "f32" else "smax")


def row_store(code: Code, out: Pointer, columns: Whole, terms: Terms) -> None:
    for at in code.range(0, columns, code.lanes):
        code.store(out + at, terms(at), columns - at)


def reader(code: Code, row: Pointer) -> Terms:
    return lambda at: (row + at).load(code.lanes)


def inverse_rms(code: Code, columns: Value, x: Terms) -> Value:
    squares = row_sum(code, columns, lambda at: x(at) * x(at))
    return 1 / (squares / columns + code.real("eps")).apply("sqrt")


@cache
def _rows(
    processor: Processor, op: type[AlongRows], function: Function | None, terms: tuple[bool, ...]
) -> Routine:
    """`function` follows a norm. `terms` says which of its other operands are no scalars."""
    code = Code(op.name, processor)
    columns = code.integer("columns")
    for row in code.tasks():
        start = row * columns
        out, x = code.buffer("out") + start, reader(code, code.buffer("x") + start)
        if op in (Softmax, LogSoftmax):
            _softmax(code, out, x, columns, op is LogSoftmax)
            continue
        normed = _normed(code, x, columns, op is LayerNorm)
        for at in code.range(0, columns, code.lanes):
            values = [normed(at)]
            for n, is_whole in enumerate(terms):
                term = code.buffer(f"term{n}")
                values.append((term + start + at).load(code.lanes) if is_whole else term[0])
            result = applied(code, function, values) if function else values[0]
            code.store(out + at, result.spread(code.lanes), columns - at)
    return code.finish()


def _softmax(code: Code, out: Pointer, x: Terms, columns: Value, takes_log: bool) -> None:
    peak = row_max(code, columns, x)
    if takes_log:
        total = row_sum(code, columns, lambda at: exp(x(at) - peak))
        log = total.equals(total).where(log2(total) * math.log(2), total)
        row_store(code, out, columns, lambda at: x(at) - peak - log)
        return
    row_store(code, out, columns, lambda at: exp(x(at) - peak))
    share = 1 / row_sum(code, columns, reader(code, out))
    row_store(code, out, columns, lambda at: reader(code, out)(at) * share)


def _normed(code: Code, x: Terms, columns: Value, centres: bool) -> Terms:
    mean = row_sum(code, columns, x) / columns if centres else 0
    scale = inverse_rms(code, columns, lambda at: x(at) - mean)

    def result(at: Value) -> Value:
        value = (x(at) - mean) * scale * reader(code, code.buffer("gamma"))(at)
        return value + reader(code, code.buffer("beta"))(at) if centres else value

    return result


class RowKernels(NativePart):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return dict.fromkeys((Softmax, LogSoftmax, RmsNorm, LayerNorm), self._lower)

    def _lower(self, node: TensorNode, out: Buffer, x: Buffer, *gains: Buffer) -> None:
        columns, op = x.shape[-1], node.operation
        given: Given = {"out": out, "x": x, "columns": columns}
        given |= {"eps": float(getattr(op, "eps", 0)), **dict(zip(("gamma", "beta"), gains))}  # noqa: B905
        function, terms = None, []
        if fused := node.fused:
            assert isinstance(fused, FusedNormMaps)
            function = Function.of(fused.steps, fused.arguments)
            terms = [self.recorder.buffer(index) for index in fused.operands]
        given |= {f"term{n}": term for n, term in enumerate(terms)}
        kind: type = type(op)
        kernel = _rows(self.processor, kind, function, tuple(term.size > 1 for term in terms))
        self.launch(kernel, x.size // columns, columns, given)
