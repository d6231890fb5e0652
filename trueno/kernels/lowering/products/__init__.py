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
from trueno.graph.passes.products import Product, products_of, row_axes, term_layout
from trueno.graph.rules import broadcast
from trueno.kernels.ir.function import Function
from trueno.kernels.lowering.part import Lower, Part
from trueno.kernels.lowering.products.kernels import ProductKernels, Work, dense_tiles
from trueno.kernels.lowering.products.operands import Activations, Epilogue, Matrix, Routing, Term
from trueno.kernels.lowering.products.shapes import Shapes
from trueno.kernels.lowering.strides import Strided, broadcast_strides
from trueno.kernels.templates import Shader
from trueno.runtime.buffer import Buffer
from trueno.runtime.recorder import Recorder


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
        fused, matrices = products_of(node), []
        for number, product in enumerate(fused.products):
            is_own = product.result == node.index
            own_weight = weight if is_own else self.recorder.buffer(product.weight)
            if fused.gated and not number:
                epilogue = replace(self._epilogue(product, out, 1), out=None)
            else:
                result = out if is_own else self.recorder.buffer(product.result)
                epilogue = replace(self._epilogue(product, result, 1), gated=fused.gated)
            matrices.append(Matrix(own_weight, epilogue))
        self._kernels.multiply(self._source(node, x), matrices)

    def _matmul(self, node: TensorNode, out: Buffer, a: Buffer, b: Buffer) -> None:
        tokens, depth = (1, *a.shape)[-2:]
        rows = b.shape[-1] if len(b.shape) > 1 else 1
        batch = broadcast(a.shape[:-2], b.shape[:-2])
        if math.prod(b.shape[:-2]) == 1:
            tokens, batch = tokens * math.prod(batch), ()
        strides = {
            name: [step * size for step in broadcast_strides(x.shape[:-2], batch)][: len(batch)]
            for name, x, size in (("x", a, tokens * depth), ("w", b, depth * rows))
        }
        epilogue = self._epilogue(products_of(node).products[0], out, row_axes(node, b.shape))
        self._float_tiles(a, b, Strided(batch, strides), (tokens, rows, depth), epilogue)

    def _conv(self, node: TensorNode, out: Buffer, image: Buffer, filters: Buffer) -> None:
        """Each group's filters, as tokens, times a matrix with a row for each pixel's window."""
        conv: Conv = node.operation
        window, pixels = filters.shape[2:], math.prod(image.shape[2:])
        tokens, depth = filters.shape[0] // conv.groups, math.prod(filters.shape[1:])
        strides = {
            "x": (0, tokens * depth),
            "w": (image.shape[1] * pixels, filters.shape[1] * pixels),
        }
        axes = {
            "input": image.shape[2:],
            "output": out.shape[2:],
            "stride": conv.stride,
            "dilation": conv.dilation,
            "padding": [before % 2**32 for before, _ in conv.padding],
        }
        is_plain = {*window, *conv.stride} == {1} and set(conv.padding) == {(0, 0)}
        self._float_tiles(
            filters,
            image,
            Strided((image.shape[0], conv.groups), strides),
            (tokens, math.prod(out.shape[2:]), depth),
            self._epilogue(products_of(node).products[0], out, len(window)),
            {f"{name}{axis}": x for name, each in axes.items() for axis, x in enumerate(each)},
            **({} if is_plain else {"WINDOW": window, "TRANSPOSED": conv.transposed}),
        )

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
        gate, up, down, *biases = stacks
        (experts, width, hidden_width), choices = down.shape, ids.shape[-1]
        addends: Sequence[Term | None] = [Term(b, experts, b.shape[1]) for b in biases]
        addends = addends or [None] * 3
        hidden = self.recorder.scratch((ids.size, hidden_width))
        each = self.recorder.scratch((ids.size // choices, choices, width))
        glu = Function(2, ((Glu(node.operation.activation), (1, 0)),))
        gated = Epilogue(hidden, hidden_width, addends[1], glu, gated=True)
        routing = Routing(ids, experts, choices)
        first = Matrix(gate, Epilogue(None, hidden_width, addends[0]), routing)
        self._kernels.multiply(self._source(node, x), [first, Matrix(up, gated, routing)])
        last = Matrix(down, Epilogue(each, width, addends[2]), Routing(ids, experts, 1))
        self._kernels.multiply(Activations(hidden), [last])
        epilogue = self._epilogue(products_of(node).products[0], out, 1)
        self._kernels.finish(each, epilogue, (ids, shares, experts))

    def _get_rows(self, node: TensorNode, out: Buffer, weight: Buffer, ids: Buffer) -> None:
        rows, columns = weight.shape
        for piece in Matrix(weight, Epilogue(out, columns)).pieces():
            self.recorder.launch(
                Shader.of("get_rows", 256, FORMAT=weight.dtype, ALIGNED=piece.has_whole_units),
                ceil_div(ids.size * ceil_div(columns, 4), 256),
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
        return (
            Activations(x, self.recorder.buffer(norm.gamma), norm.eps) if norm else Activations(x)
        )

    def _epilogue(self, product: Product, out: Buffer, axes: int) -> Epilogue:
        """The last `axes` of `out` are the product's rows."""
        stride = math.prod(out.shape[len(out.shape) - axes :])

        def term(index: int) -> Term:
            values = self.recorder.buffer(index)
            layout = term_layout(values.shape, out.shape, axes)
            assert layout
            return Term(values, *layout, by_column=layout[1] == stride)

        return Epilogue(
            out,
            stride,
            None if product.addend is None else term(product.addend),
            Function.of(product.steps, product.arguments) if product.steps else None,
            tuple(map(term, product.terms)),
        )

    def _float_tiles(
        self,
        left: Buffer,
        right: Buffer,
        batch: Strided,
        sizes: tuple[int, int, int],
        epilogue: Epilogue,
        params: Mapping[str, int] | None = None,
        **image: object,
    ) -> None:
        (tokens, rows, depth), batches = sizes, math.prod(batch.sizes)
        tile = self._kernels.shapes.matmul(batches, tokens, rows, packed=False)
        work = Work(
            "matmul",
            tile,
            "image" if image else "plain",
            rows,
            depth,
            dense_tiles(tokens, tile.tokens),
            {"x": left, "w": right},
            {"w_rows": rows, "w_plane": 0, **batch.params, **(params or {})},
            {"RANK": batch.rank, "ALIGNED": depth % 4 == 0, **image},
            batches,
        )
        self._kernels.tiled(work, epilogue)
