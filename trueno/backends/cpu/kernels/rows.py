"""Softmax and the norms. A task is a row, which it goes through a vector at a time."""

from collections.abc import Callable, Mapping
from functools import lru_cache

from trueno.backends.cpu.kernels.part import Arguments, NativePart
from trueno.backends.cpu.llvm.code import KEPT_VARIANTS, Code, Routine
from trueno.backends.cpu.llvm.instructions import exp, log
from trueno.backends.cpu.llvm.printer import applied
from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.llvm.values import Integer, Pointer, Value, lowest
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.rows import LayerNorm, LogSoftmax, RmsNorm, Softmax
from trueno.graph.passes.products import FusedNormMaps
from trueno.kernels.ir.function import Function
from trueno.kernels.lowering.part import Lower
from trueno.runtime.buffer import Buffer

#: Gives the `Code.lanes` values from a column on. Those past the row's end are ignored.
Terms = Callable[[Value], Value]
#: After this many columns, float32 sums go into a float64 one.
_SPAN = 2048


def reader(code: Code, row: Pointer) -> Terms:
    return lambda at: (row + at).load(code.lanes)


def row_sum(code: Code, columns: Integer, terms: Terms) -> Value:
    whole = code.variable(0, "f64")
    for start in code.range(0, columns, _SPAN):
        sums = code.variable(code.zeros(code.lanes))
        for at in code.range(start, (start + _SPAN).min(columns), code.lanes):
            exists = code.first_lanes(columns - at, code.lanes)
            sums.value += exists.where(terms(at), 0)
        whole.value += sums.value.sum()
    return whole.value.to("f32")


def row_max(code: Code, columns: Integer, terms: Terms, kind: str = "f32") -> Value:
    """It ignores NaNs."""
    best = code.variable(lowest(kind), kind, code.lanes)
    for at in code.range(0, columns, code.lanes):
        exists = code.first_lanes(columns - at, code.lanes)
        best.value = best.value.max(exists.where(terms(at), lowest(kind)))
    return best.value.largest()


def row_store(code: Code, out: Pointer, columns: Integer, terms: Terms) -> None:
    for at in code.range(0, columns, code.lanes):
        code.store(out + at, terms(at), columns - at)


def sum_of_squares(code: Code, columns: Value, x: Terms) -> Value:
    return row_sum(code, columns, lambda at: x(at) * x(at))


def inverse_rms(code: Code, columns: Value, x: Terms) -> Value:
    return 1 / (sum_of_squares(code, columns, x) / columns + code.real("eps")).sqrt()


@lru_cache(KEPT_VARIANTS)
def _softmax(processor: Processor, takes_log: bool) -> Routine:
    code = Code("log_softmax" if takes_log else "softmax", processor)
    columns = code.integer("columns")
    for row in code.tasks():
        x = reader(code, code.buffer("x") + row * columns)
        out = code.buffer("out") + row * columns
        peak = row_max(code, columns, x)
        if takes_log:
            total = row_sum(code, columns, lambda at: exp(x(at) - peak))
            log_total = total.is_nan().where(total, log(total))
            row_store(code, out, columns, lambda at: x(at) - peak - log_total)
        else:
            row_store(code, out, columns, lambda at: exp(x(at) - peak))
            weights = reader(code, out)
            share = 1 / row_sum(code, columns, weights)
            row_store(code, out, columns, lambda at: weights(at) * share)
    return code.finish()


@lru_cache(KEPT_VARIANTS)
def _norm(
    processor: Processor, centres: bool, function: Function | None, are_scalars: tuple[bool, ...]
) -> Routine:
    """A layer norm if it `centres`, or else an RMS norm.

    `function` takes the norm's value and some terms, each a scalar or of the shape of `x`.
    """
    code = Code("layer_norm" if centres else "rms_norm", processor)
    columns = code.integer("columns")
    for row in code.tasks():
        start = row * columns
        x = reader(code, code.buffer("x") + start)
        mean = row_sum(code, columns, x) / columns if centres else 0
        scale = inverse_rms(code, columns, lambda at: x(at) - mean)

        def term(n: int, at: Value) -> Value:
            values = code.buffer(f"term{n}")
            return values[0] if are_scalars[n] else (values + start + at).load(code.lanes)

        def result(at: Value) -> Value:
            value = (x(at) - mean) * scale * (code.buffer("gamma") + at).load(code.lanes)
            if centres:
                value += (code.buffer("beta") + at).load(code.lanes)
            if function:
                terms = [term(n, at) for n in range(len(are_scalars))]
                value = applied(code, function, [value, *terms])
            return value.splat(code.lanes)

        row_store(code, code.buffer("out") + start, columns, result)
    return code.finish()


class RowKernels(NativePart):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {
            Softmax: self._softmax,
            LogSoftmax: self._softmax,
            RmsNorm: self._norm,
            LayerNorm: self._norm,
        }

    def _softmax(self, node: TensorNode, out: Buffer, x: Buffer) -> None:
        kernel = _softmax(self.processor, takes_log=isinstance(node.operation, LogSoftmax))
        self._launch_rows(kernel, out, x, {})

    def _norm(
        self, node: TensorNode, out: Buffer, x: Buffer, gamma: Buffer, beta: Buffer | None = None
    ) -> None:
        function, terms = None, []
        if isinstance(fused := node.fused, FusedNormMaps):
            function = Function.of(fused.steps, fused.arguments)
            terms = [self.recorder.buffer(index) for index in fused.operands]
        arguments: Arguments = {"gamma": gamma, "beta": beta, "eps": float(node.operation.eps)}
        arguments |= {f"term{n}": term for n, term in enumerate(terms)}
        are_scalars = tuple(term.size == 1 for term in terms)
        kernel = _norm(self.processor, beta is not None, function, are_scalars)
        self._launch_rows(kernel, out, x, arguments)

    def _launch_rows(self, kernel: Routine, out: Buffer, x: Buffer, others: Arguments) -> None:
        columns = x.shape[-1]
        arguments = {"out": out, "x": x, "columns": columns, **others}
        self.launch(kernel, arguments, tasks=x.size // columns, task_values=columns)
