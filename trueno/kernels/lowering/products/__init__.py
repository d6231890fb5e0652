"""Matrix products, convolution, experts and lookups: from nodes to their kernels' operands."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from trueno.core.numbers import ceil_div
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.convolution import Conv
from trueno.graph.ops.experts import Experts, Glu, Route
from trueno.graph.ops.products import GetRows, Matmul, MulMat
from trueno.graph.passes.products import products_of, row_axes
from trueno.graph.rules import broadcast
from trueno.kernels.ir.function import Function
from trueno.kernels.lowering.epilogue import Epilogue, Term, epilogues_of
from trueno.kernels.lowering.part import Lower, Part
from trueno.kernels.lowering.products.inputs import dense_tiles
from trueno.kernels.lowering.products.kernels import ProductKernels
from trueno.kernels.lowering.products.operands import Activations, Matrix, Routing
from trueno.kernels.lowering.products.shapes import Shapes
from trueno.kernels.lowering.products.tiled import ExpertShares, TiledProduct, finish, launch_tiled
from trueno.kernels.lowering.strides import Strided, broadcast_strides
from trueno.kernels.templates import Shader
from trueno.quant.host import Shape
from trueno.runtime.buffer import Buffer
from trueno.runtime.recorder import Recorder

_LOOKUP_THREADS = 256


class ProductLowering(Part):
    def __init__(self, recorder: Recorder, kernels: ProductKernels | None = None) -> None:
        super().__init__(recorder)
        self._kernels = kernels or ProductKernels(recorder, Shapes(recorder))

    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {
            MulMat: self._mul_mat,
            Matmul: self._matmul,
            Conv: self._conv,
            Route: self._route,
            Experts: self._experts,
            GetRows: self._get_rows,
        }

    def _mul_mat(self, node: TensorNode, out: Buffer, x: Buffer, weight: Buffer) -> None:
        matrices = []
        epilogues = epilogues_of(self.recorder, node, out)
        for product, epilogue in zip(products_of(node).products, epilogues, strict=True):
            is_own = product.result == node.index
            its_weight = weight if is_own else self.recorder.buffer(product.weight)
            matrices.append(Matrix(its_weight, epilogue))
        self._kernels.multiply(self._source(node, x), matrices)

    def _matmul(self, node: TensorNode, out: Buffer, a: Buffer, b: Buffer) -> None:
        tokens = a.shape[-2] if len(a.shape) > 1 else 1
        rows = b.shape[-1] if len(b.shape) > 1 else 1
        columns = a.shape[-1]
        batch = broadcast(a.shape[:-2], b.shape[:-2])
        if math.prod(b.shape[:-2]) == 1:
            # One matrix serves the whole batch, whose items are then just more tokens.
            tokens, batch = tokens * math.prod(batch), ()
        strides = {
            "x": _batch_strides(a, batch, tokens * columns),
            "w": _batch_strides(b, batch, columns * rows),
        }
        product = self._float_product(a, b, Strided(batch, strides), tokens, rows, columns)
        (epilogue,) = epilogues_of(self.recorder, node, out, row_axes(node, b.shape))
        launch_tiled(self._kernels.shapes, product, epilogue)

    def _conv(self, node: TensorNode, out: Buffer, image: Buffer, filters: Buffer) -> None:
        """Each group's filters, as tokens, times a matrix with a row for each pixel's window."""
        conv: Conv = node.operation
        window, pixels = filters.shape[2:], math.prod(image.shape[2:])
        tokens, columns = filters.shape[0] // conv.groups, math.prod(filters.shape[1:])
        # The batch axes are the image and the group.
        strides = {
            "x": (0, tokens * columns),
            "w": (image.shape[1] * pixels, filters.shape[1] * pixels),
        }
        batch = Strided((image.shape[0], conv.groups), strides)
        rows = math.prod(out.shape[2:])
        product = self._float_product(filters, image, batch, tokens, rows, columns)
        # Under a window of one pixel that stops everywhere, an image is a plain matrix.
        is_plain = {*window, *conv.stride} == {1} and set(conv.padding) == {(0, 0)}
        if not is_plain:
            product = replace(
                product,
                format="image",
                params={**product.params, **_image_params(conv, image, out)},
                defines={**product.defines, "WINDOW": window, "TRANSPOSED": conv.transposed},
            )
        (epilogue,) = epilogues_of(self.recorder, node, out, len(window))
        launch_tiled(self._kernels.shapes, product, epilogue)

    def _route(self, node: TensorNode, out: tuple[Buffer, Buffer], logits: Buffer) -> None:
        route, experts = node.operation, logits.shape[-1]
        threads = 64 if experts <= 64 else 256
        self.recorder.launch(
            Shader.of("route", threads, OWNED=ceil_div(experts, threads)),
            logits.size // experts,
            {"logits": logits, "ids": out[0], "shares": out[1]},
            {"experts": experts, "choices": route.k, "normalize": int(route.normalize)},
        )

    def _experts(
        self, node: TensorNode, out: Buffer, x: Buffer, ids: Buffer, shares: Buffer, *stacks: Buffer
    ) -> None:
        """Each choice of an expert is a row of its own, until `finish` adds up a token's."""
        gate, up, down, *biases = stacks
        experts, width, hidden_width = down.shape
        choices = ids.shape[-1]
        addends: Sequence[Term | None] = [None, None, None]
        if biases:
            addends = [Term(bias, period=experts, width=bias.shape[1]) for bias in biases]
        gate_bias, up_bias, down_bias = addends

        hidden = self.recorder.scratch((ids.size, hidden_width))
        by_choice = self.recorder.scratch((ids.size // choices, choices, width))
        # An epilogue's arguments are the value and then the gate, and a GLU's the other way round.
        glu = Function(arguments=2, steps=((Glu(node.operation.activation), (1, 0)),))
        routing = Routing(ids, experts, choices)
        gate_and_up = [
            Matrix(gate, Epilogue(None, hidden_width, gate_bias), routing),
            Matrix(up, Epilogue(hidden, hidden_width, up_bias, glu, gated=True), routing),
        ]
        self._kernels.multiply(self._source(node, x), gate_and_up)

        last = Matrix(down, Epilogue(by_choice, width, down_bias), Routing(ids, experts, choices=1))
        self._kernels.multiply(Activations(hidden), [last])
        (epilogue,) = epilogues_of(self.recorder, node, out)
        finish(self.recorder, by_choice, epilogue, ExpertShares(ids, shares, experts))

    def _get_rows(self, node: TensorNode, out: Buffer, weight: Buffer, ids: Buffer) -> None:
        rows, columns = weight.shape
        for piece in Matrix(weight, Epilogue(out, columns)).pieces():
            self.recorder.launch(
                Shader.of(
                    "get_rows", _LOOKUP_THREADS, FORMAT=weight.dtype, ALIGNED=piece.has_whole_units
                ),
                ceil_div(ids.size * ceil_div(columns, 4), _LOOKUP_THREADS),
                {"w": piece.weight, "ids": ids, "out": out, "fault": self.recorder.fault},
                {
                    **piece.params("w"),
                    "w_first": piece.epilogue.first,
                    "count": ids.size,
                    "columns": columns,
                    "all_rows": rows,
                    "check": self.recorder.check("get_rows: id", rows),
                },
                nbytes=out.nbytes + piece.weight.nbytes * ids.size // rows,
            )

    def _source(self, node: TensorNode, x: Buffer) -> Activations:
        norm = products_of(node).norm
        if not norm:
            return Activations(x)
        return Activations(x, self.recorder.buffer(norm.gamma), float(norm.eps))

    def _float_product(
        self, left: Buffer, right: Buffer, batch: Strided, tokens: int, rows: int, columns: int
    ) -> TiledProduct:
        """Of (tokens, columns) by (columns, rows), for each item of the batch."""
        batches = math.prod(batch.sizes)
        tile = self._kernels.shapes.matmul(batches, tokens, rows, packed=False)
        return TiledProduct(
            tile=tile,
            format="plain",
            rows=rows,
            columns=columns,
            tokens=dense_tiles(tokens, tile.tokens),
            buffers={"x": left, "w": right},
            params={"w_rows": rows, **batch.params},
            defines={"RANK": batch.rank, "ALIGNED": columns % 4 == 0},
            batches=batches,
        )


def _batch_strides(operand: Buffer, batch: Shape, matrix_size: int) -> list[int]:
    if not batch:
        return []
    return [matrices * matrix_size for matrices in broadcast_strides(operand.shape[:-2], batch)]


def _image_params(conv: Conv, image: Buffer, out: Buffer) -> dict[str, int]:
    """What include/image needs to know of each spatial axis."""
    by_axis = {
        "input": image.shape[2:],
        "output": out.shape[2:],
        "stride": conv.stride,
        "dilation": conv.dilation,
        # Negative padding wraps around, as the kernel's unsigned places do.
        "padding": [before % 2**32 for before, _ in conv.padding],
    }
    return {
        f"{name}{axis}": value
        for name, values in by_axis.items()
        for axis, value in enumerate(values)
    }
