"""From products, convolutions and lookups to their launches."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from trueno.backends.cpu.kernels.part import Arguments, NativePart
from trueno.backends.cpu.kernels.rows import reader, row_store
from trueno.backends.cpu.kernels.sums import (
    CONV_AXES,
    RECORD_WORDS,
    Columns,
    Halves,
    Int8,
    Packed,
    Rows,
    Source,
    Windows,
)
from trueno.backends.cpu.kernels.tiles import MOST_TOKENS, Epilogue, prepare, products
from trueno.backends.cpu.kernels.weights import GROUP, unpack
from trueno.backends.cpu.llvm.code import Code, Routine
from trueno.backends.cpu.llvm.processor import Processor
from trueno.core.numbers import ceil_div, round_up
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.convolution import Conv
from trueno.graph.ops.products import GetRows, Matmul, MulMat
from trueno.graph.passes.products import Product, products_of, row_axes, term_layout
from trueno.graph.rules import broadcast
from trueno.kernels.ir.function import Function
from trueno.kernels.lowering.generated import check_count
from trueno.kernels.lowering.part import Lower
from trueno.quant.formats import FORMATS
from trueno.runtime.buffer import Buffer

#: Records for this many tokens stay in the second cache while the panels go by.
INT8_TOKENS = 64
_FEWEST_TOKENS, _TASKS_FOR_A_THREAD = 32, 4


@dataclass(frozen=True)
class Term:
    """It repeats after `period` tokens, and has `width` values for each."""

    values: Buffer
    period: int
    width: int


@dataclass(frozen=True)
class Ending:
    """An `Epilogue` with its buffers."""

    out: Buffer | None
    terms: Sequence[Term] = ()
    adds: bool = False
    function: Function | None = None
    by_matrix: bool = False

    @property
    def epilogue(self) -> Epilogue:
        wide = tuple(term.width > 1 for term in self.terms)
        return Epilogue(wide, self.adds, self.function, self.by_matrix)

    def given(self, name: str) -> Arguments:
        given: Arguments = {f"{name}out": self.out}
        for n, term in enumerate(self.terms):
            given |= {f"{name}term{n}": term.values, f"{name}period{n}": term.period}
        return given


@dataclass(frozen=True)
class Side:
    source: Source
    right: Buffer
    columns: int
    ending: Ending


class Multiplier(NativePart):
    """The steps that plain products and experts share."""

    def source_of(self, weights: Buffer) -> Source:
        if weights.dtype == "f32":
            return Rows()
        if not FORMATS[weights.dtype].is_quantized:
            return Halves(weights.dtype)
        is_exact = self.recorder.executor.config.activations == "f32"
        return Packed(weights.dtype) if is_exact else Int8(weights.dtype)

    def ending(self, node: TensorNode, product: Product, out: Buffer, axes: int = 1) -> Ending:
        """`out` is the node's own result. Those of its siblings have other buffers."""
        fused, buffer = products_of(node), self.recorder.buffer
        is_gate = fused.gated and product is fused.products[0]
        out = out if is_gate or product.result == node.index else buffer(product.result)
        check_count(node, out.size)
        terms = []
        for index in [*[product.addend] * (product.addend is not None), *product.terms]:
            assert index is not None
            layout = term_layout(buffer(index).shape, out.shape, axes)
            assert layout
            terms.append(Term(buffer(index), *layout))
        function = Function.of(product.steps, product.arguments) if product.steps else None
        return Ending(None if is_gate else out, terms, product.addend is not None, function)

    def left(
        self, x: Buffer, sides: Sequence[Side], node: TensorNode | None, order: Buffer | None = None
    ) -> Arguments:
        """`x` as the sides take it: with the norm that is fused into `node`, and in `order`."""
        depth, norm = x.shape[-1], products_of(node).norm if node else None
        tokens = order.size if order else math.prod(x.shape[:-1])
        kinds = {isinstance(side.source, Int8) for side in sides}
        as_floats, as_records = False in kinds and bool(norm or order), True in kinds
        given: Arguments = {"left": x, "depth": depth, "record_tokens": tokens}
        if as_floats:
            given["left"] = self.recorder.scratch((tokens, depth))
        if as_records:
            given["records"] = self.recorder.scratch((depth // GROUP, tokens, RECORD_WORDS), "i32")
        if as_floats or as_records:
            kernel = prepare(self.processor, bool(norm), bool(order), as_floats, as_records)
            gains: Arguments = (
                {"gamma": self.recorder.buffer(norm.gamma), "eps": float(norm.eps)} if norm else {}
            )
            self.launch(
                kernel, {**given, **gains, "x": x, "order": order}, tasks=tokens, task_values=depth
            )
        return given

    def multiply(
        self, sides: Sequence[Side], is_gated: bool, tiles: Buffer, tokens: int, given: Arguments
    ) -> None:
        """A tile has at most `tokens`."""
        given, panels = {**given, "tiles": tiles}, 0
        for n, side in enumerate(sides):
            panels += ceil_div(side.columns, self.processor.panel) * (n >= is_gated)
            given |= {f"{n}.right": side.right, f"{n}.columns": side.columns, f"{n}.end": panels}
            given |= side.ending.given(f"{n}.")
        kernel = products(
            self.processor, tuple((x.source, x.ending.epilogue) for x in sides), is_gated
        )
        depth = given["depth"]
        assert isinstance(depth, int)
        self.launch(kernel, given, tasks=tiles.shape[0] * panels, task_values=4 * tokens * depth)

    def unpacked(self, weights: Buffer) -> Buffer:
        """As float32."""
        out = self.recorder.scratch(weights.shape)
        if out.size:
            ids = np.arange(math.prod(weights.shape[:-1]), dtype=np.int32)
            self.look_up(out, weights, self.recorder.table(ids))
        return out

    def look_up(self, out: Buffer, weights: Buffer, ids: Buffer) -> None:
        *rows, columns = weights.shape or (1,)
        given: Arguments = {"out": out, "weights": weights, "ids": ids, "columns": columns}
        given["rows"] = count = math.prod(rows)
        given["check"] = self.recorder.check("get_rows: id", count)
        self.launch(
            _get_rows(self.processor, weights.dtype), given, tasks=ids.size, task_values=columns
        )


class ProductKernels(Multiplier):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {
            MulMat: self._mul_mat,
            Matmul: self._matmul,
            Conv: self._conv,
            GetRows: self._get_rows,
        }

    def _mul_mat(self, node: TensorNode, out: Buffer, x: Buffer, weight: Buffer) -> None:
        fused, tokens, sides = products_of(node), math.prod(x.shape[:-1]), []
        for product in fused.products:
            right = weight if product.result == node.index else self.recorder.buffer(product.weight)
            ending = self.ending(node, product, out)
            sides.append(Side(self.source_of(right), right, right.shape[0], ending))
        self._tiled(sides, fused.gated, tokens, self.left(x, sides, node))

    def _matmul(self, node: TensorNode, out: Buffer, a: Buffer, b: Buffer) -> None:
        (tokens, depth), columns = (1, *a.shape)[-2:], b.shape[-1] if len(b.shape) > 1 else 1
        ending = self.ending(node, products_of(node).products[0], out, row_axes(node, b.shape))
        side, batch = Side(Columns(), b, columns, ending), broadcast(a.shape[:-2], b.shape[:-2])
        if math.prod(b.shape[:-2]) > 1:
            lefts, rights = (
                np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), batch).ravel()
                for shape in (a.shape[:-2], b.shape[:-2])
            )
            self._tiled([side], False, tokens, {"left": a, "depth": depth}, lefts, rights)
            return
        tokens *= math.prod(batch)
        if columns == 1 and all(term.period in (1, tokens) for term in ending.terms):
            # A single column would fill one lane, so the operands change places.
            terms = [Term(term.values, 1, term.period) for term in ending.terms]
            side = Side(Rows(), a, tokens, Ending(out, terms, ending.adds, ending.function))
            a, tokens = b, 1
        self._tiled([side], False, tokens, {"left": a, "depth": depth})

    def _conv(self, node: TensorNode, out: Buffer, x: Buffer, w: Buffer) -> None:
        op: Conv = node.operation
        check_count(node, x.size)
        given: Arguments = {"left": w, "depth": math.prod(w.shape[1:])}
        given |= {"taps": math.prod(w.shape[2:]), "pixels": math.prod(x.shape[2:])}
        for name, values, unused in (
            *(("size", x.shape[2:], 1), ("result", out.shape[2:], 1), ("window", w.shape[2:], 1)),
            *(("stride", op.stride, 1), ("dilation", op.dilation, 1)),
            ("padding", [before for before, _ in op.padding], 0),
        ):
            padded = [*[unused] * CONV_AXES, *values][-CONV_AXES:]
            given |= {f"{name}{axis}": value for axis, value in enumerate(padded)}
        ending = self.ending(node, products_of(node).products[0], out, row_axes(node, w.shape))
        side = Side(Windows(op.transposed), x, math.prod(out.shape[2:]), ending)
        images = np.arange(x.shape[0] * op.groups)
        self._tiled([side], False, w.shape[0] // op.groups, given, images % op.groups, images)

    def _tiled(
        self,
        sides: Sequence[Side],
        is_gated: bool,
        tokens: int,
        given: Arguments,
        lefts: NDArray[np.int_] | Sequence[int] = (0,),
        rights: NDArray[np.int_] | Sequence[int] = (0,),
    ) -> None:
        """For each product of a batch, `lefts` and `rights` have the numbers of its matrices."""
        panels = len(lefts) * sum(ceil_div(side.columns, self.processor.panel) for side in sides)
        wanted = ceil_div(_TASKS_FOR_A_THREAD * self.threads, max(panels, 1))
        most = INT8_TOKENS if "records" in given else MOST_TOKENS
        cuts = max(ceil_div(tokens, most), min(wanted, tokens // _FEWEST_TOKENS), 1)
        size = round_up(max(ceil_div(tokens, cuts), 1), 8)
        first, batch = np.arange(0, tokens, size), np.arange(len(lefts))[:, None]
        left, right = np.asarray(lefts)[:, None], np.asarray(rights)[:, None]
        words = (
            batch * tokens + first,
            np.minimum(size, tokens - first),
            left * tokens + first,
            right,
        )
        tiles = np.stack(np.broadcast_arrays(*words), -1).reshape(-1, len(words)).astype(np.int32)
        self.multiply(sides, is_gated, self.recorder.table(tiles), min(size, tokens), given)

    def _get_rows(self, node: TensorNode, out: Buffer, weights: Buffer, ids: Buffer) -> None:
        self.look_up(out, weights, ids)


@cache
def _get_rows(processor: Processor, dtype: str) -> Routine:
    """A task is an id. It decodes the row's whole panel, and keeps one lane."""
    code, form, panel, span = Code("get_rows", processor), FORMATS[dtype], processor.panel, 256
    columns, block = code.integer("columns"), code.local("f32", span * panel)
    for task in code.tasks():
        row, out = code.buffer("ids", "i32")[task].to("i64"), code.buffer("out") + task * columns
        exists = row.is_below(code.integer("rows"))
        code.report(~exists, code.integer("check"), row)
        with code.when(exists):
            if dtype == "f32":
                row_store(code, out, columns, reader(code, code.buffer("weights") + row * columns))
                continue
            offset = row // panel * panel * (columns // form.block_size * form.block_bytes)
            for first in code.range(0, columns, span):
                count, weights = (columns - first).min(span), code.buffer("weights", "i8") + offset
                code.call(unpack(processor, dtype), weights, first, count, block)
                for column in code.range(0, count):
                    out[first + column] = block[column * panel + row % panel]
    return code.finish()
