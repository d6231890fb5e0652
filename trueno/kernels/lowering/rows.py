"""Softmax and the norms, in which a workgroup owns a row."""

from collections.abc import Mapping
from typing import Any

from trueno.core.numbers import ceil_div
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.rows import LayerNorm, LogSoftmax, RmsNorm, Softmax
from trueno.graph.passes.products import FusedNormMaps
from trueno.kernels.ir.function import Function
from trueno.kernels.lowering.part import Lower, Part
from trueno.kernels.templates import Shader
from trueno.runtime.buffer import Buffer
from trueno.runtime.recorder import Recorder


class RowLowering(Part):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        softmax, norm = self._softmax, self._norm
        return {Softmax: softmax, LogSoftmax: softmax, RmsNorm: norm, LayerNorm: norm}

    def _softmax(self, node: TensorNode, out: Buffer, x: Buffer) -> None:
        is_log = isinstance(node.operation, LogSoftmax)
        _by_rows(self.recorder, "softmax", {"x": x, "out": out}, 0.0, LOG=is_log)

    def _norm(self, node: TensorNode, out: Buffer, *inputs: Buffer) -> None:
        buffers = dict(zip(("out", "x", "gamma", "beta"), (out, *inputs), strict=False))
        function, terms = None, {}
        if isinstance(fused := node.fused, FusedNormMaps):
            function = Function.of(fused.steps, fused.arguments)
            terms = {f"term{n}": self.recorder.buffer(i) for n, i in enumerate(fused.operands)}
        defines = {
            "CENTERED": "beta" in buffers,
            "FUNCTION": function,
            "TERMS": tuple((name, term.size > 1) for name, term in terms.items()),
        }
        _by_rows(self.recorder, "norm", buffers | terms, node.operation.eps, **defines)


def rms_norm(recorder: Recorder, out: Buffer, x: Buffer, gamma: Buffer, eps: float) -> None:
    buffers = {"x": x, "gamma": gamma, "out": out}
    _by_rows(recorder, "norm", buffers, eps, CENTERED=False, FUNCTION=None, TERMS=())


def row_threads(columns: int) -> int:
    """The size of a workgroup that owns a row."""
    return 64 if columns <= 1024 else 256


def _by_rows(
    recorder: Recorder, name: str, buffers: dict[str, Buffer], eps: float, **defines: Any
) -> None:
    columns = buffers["x"].shape[-1]
    threads = row_threads(columns)
    recorder.launch(
        Shader.of(name, threads, ALIGNED=columns % 4 == 0, **defines),
        buffers["x"].size // max(columns, 1),
        buffers,
        {"columns": columns, "eps": float(eps)},
        iterations=3 * ceil_div(columns, 4 * threads) + 16,
    )
