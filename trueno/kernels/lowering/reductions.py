"""Ops in which threads combine their values: reductions, softmax and norms."""

import math

from trueno.graph.node import TensorNode, TensorOp
from trueno.graph.shapes import axis_index
from trueno.runtime.buffer import Buffer
from trueno.runtime.memory import ceil_div
from trueno.runtime.recorder import RecordingDispatch
from trueno.runtime.shaders import Shader

_REDUCE_THREADS = 256
# Longer runs go through more stages, which keeps float32 sums accurate and the chip full.
_VALUES_PER_THREAD = 32
_REDUCTIONS = {TensorOp.MAX: "max", TensorOp.MIN: "min", TensorOp.ARGMAX: "argmax"}


def row_threads(columns: int) -> int:
    """The size of a workgroup that owns a row."""
    return 64 if columns <= 1024 else 256


class ReductionLowering(RecordingDispatch):
    def dispatch_reduce(self, node: TensorNode, out: Buffer, *inputs: Buffer) -> None:
        x = inputs[0]
        length, inner = x.size, 1
        if node.params.axis is not None and node.op is not TensorOp.DOT:
            axis = axis_index(node.params.axis, x.shape)
            length, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
        factor = (1 / length if length else math.nan) if node.op is TensorOp.MEAN else 1.0
        reduction = _REDUCTIONS.get(node.op, "sum")
        other = inputs[1] if node.op is TensorOp.DOT else None
        while True:
            lanes = 1 if length <= 16 else 8 if inner > 1 else 32 if length <= 1024 else 256
            span = lanes * _VALUES_PER_THREAD
            chunks = max(1, ceil_div(length, span))
            count = out.size * chunks
            values = out if chunks == 1 and reduction != "argmax" else self.scratch((count,))
            indices = None
            if reduction == "argmax":
                indices = out if chunks == 1 else self.scratch((count,), "i32")
            self._launch(
                Shader.of(
                    "reduce",
                    _REDUCE_THREADS,
                    REDUCTION=reduction,
                    LANES=lanes,
                    ADJACENT=inner == 1,
                    PAIRED=other is not None,
                ),
                ceil_div(count * lanes, _REDUCE_THREADS),
                {"x": x, "other": other, "out": values, "out_index": indices},
                {
                    "count": count,
                    "length": length,
                    "inner": inner,
                    "span": span,
                    "chunks": chunks,
                    "factor": factor if chunks == 1 else 1.0,
                },
            )
            if chunks == 1:
                return
            x, other, length = values, indices, chunks

    def dispatch_softmax(self, node: TensorNode, out: Buffer, x: Buffer) -> None:
        self._by_rows("softmax", {"x": x, "out": out}, 0.0, LOG=node.op is TensorOp.LOG_SOFT_MAX)

    def dispatch_rms_norm(self, node: TensorNode, out: Buffer, x: Buffer, gamma: Buffer) -> None:
        self._rms_norm(out, x, gamma, node.params.eps)

    def dispatch_layer_norm(
        self, node: TensorNode, out: Buffer, x: Buffer, gamma: Buffer, beta: Buffer
    ) -> None:
        buffers = {"x": x, "gamma": gamma, "beta": beta, "out": out}
        self._by_rows("norm", buffers, node.params.eps, CENTERED=True)

    def _rms_norm(self, out: Buffer, x: Buffer, gamma: Buffer, eps: float) -> None:
        self._by_rows("norm", {"x": x, "gamma": gamma, "out": out}, eps, CENTERED=False)

    def _by_rows(self, name: str, buffers: dict[str, Buffer], eps: float, **defines: bool) -> None:
        columns = buffers["x"].shape[-1]
        threads = row_threads(columns)
        self._launch(
            Shader.of(name, threads, ALIGNED=columns % 4 == 0, **defines),
            buffers["x"].size // max(columns, 1),
            buffers,
            {"columns": columns, "eps": eps},
            iterations=3 * ceil_div(columns, 4 * threads) + 16,
        )
