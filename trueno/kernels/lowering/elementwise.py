"""Ops in which a thread makes a value from the same place in its inputs: maps and moves."""

from collections.abc import Sequence

import numpy as np

from trueno.graph.fusion import steps_of
from trueno.graph.node import TensorNode, TensorOp
from trueno.graph.shapes import axis_index, permutation, slice_range
from trueno.graph.table import OPS
from trueno.kernels.lowering.strides import Strided, broadcast_strides, contiguous
from trueno.runtime.buffer import Buffer
from trueno.runtime.memory import ceil_div
from trueno.runtime.recorder import RecordingDispatch
from trueno.runtime.shaders import Shader

_THREADS = 256


class ElementwiseLowering(RecordingDispatch):
    def _elementwise(self, node: TensorNode, out: Buffer, *inputs: Buffer) -> None:
        """One kernel for a chain of ops. A lone op is a chain of one."""
        operands: dict[str, Buffer] = {}
        names: dict[int, str] = {}
        scalars: dict[str, float] = {}
        calls = []
        for number, step in enumerate(steps_of(node)):
            arguments = []
            for position, index in enumerate(step.inputs):
                if not node.fused or index not in names:
                    names[index] = f"in{len(operands)}"
                    operands[names[index]] = self.buffer(index) if node.fused else inputs[position]
                arguments.append(names[index])
            for field in OPS[step.op].scalars:
                arguments.append(f"{field}{number}")
                with np.errstate(over="ignore"):
                    scalars[arguments[-1]] = float(np.float32(getattr(step.params, field)))
            names[step.index] = f"value{number}"
            calls.append((step.op.value, tuple(arguments)))

        walk = Strided(
            out.shape, {n: broadcast_strides(x.shape, out.shape) for n, x in operands.items()}
        )
        width = 4 if walk.sizes[-1] % 4 == 0 else 1
        kernel = Shader.of(
            "elementwise",
            _THREADS,
            STEPS=tuple(calls),
            SCALARS=tuple(scalars),
            # An operand that is constant along the last axis is loaded as one value.
            OPERANDS=tuple((name, width if walk.strides[name][-1] else 1) for name in operands),
            WIDTH=width,
            RANK=walk.rank,
        )
        params = {"size": out.size, **walk.params, **scalars}
        self._launch(kernel, ceil_div(out.size, _THREADS * width), {**operands, "out": out}, params)

    dispatch_add = dispatch_mul = dispatch_silu = dispatch_unary = dispatch_binary = _elementwise

    def dispatch_copy(self, node: TensorNode, out: Buffer, x: Buffer) -> None:
        self._move(out, x, x.shape, contiguous(x.shape))

    def dispatch_layout(self, node: TensorNode, out: Buffer, *inputs: Buffer) -> None:
        x, strides = inputs[0], contiguous(inputs[0].shape)
        if node.op is TensorOp.TRANSPOSE:
            self._move(out, x, out.shape, [strides[a] for a in permutation(node.params, x.shape)])
        elif node.op is TensorOp.SLICE:
            axis, kept = slice_range(node.params, x.shape)
            first = kept.start * strides[axis]
            strides[axis] *= kept.step
            self._move(out, x, out.shape, strides, x_first=first)
        else:
            axis, first = axis_index(node.params.axis or 0, out.shape), 0
            for part in inputs:
                self._move(out, part, part.shape, contiguous(part.shape), out_first=first)
                first += part.shape[axis] * contiguous(out.shape)[axis]

    def _move(
        self,
        out: Buffer,
        x: Buffer,
        shape: tuple[int, ...],
        strides: Sequence[int],
        x_first: int = 0,
        out_first: int = 0,
    ) -> None:
        size = min(x.size, out.size)
        walk = Strided(shape, {"x": strides, "out": contiguous(out.shape)})
        self._launch(
            Shader.of("copy", _THREADS, RANK=walk.rank),
            ceil_div(size, _THREADS),
            {"x": x, "out": out},
            {"size": size, "x_first": x_first, "out_first": out_first, **walk.params},
            nbytes=8 * size,
        )
