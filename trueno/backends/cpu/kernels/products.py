"""From products, convolutions and lookups to their launches."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueno.backends.cpu.kernels.epilogues import EpilogueWriter
from trueno.backends.cpu.kernels.multiplier import Left, Multiplier, Side, epilogue_arguments
from trueno.backends.cpu.kernels.part import Arguments
from trueno.backends.cpu.kernels.sources import CONV_AXES, Columns, Rows, Windows
from trueno.backends.cpu.kernels.tiles import (
    MOST_VECTOR_COLUMNS,
    TILE_WORDS,
    TileRow,
    vector_products,
)
from trueno.core.numbers import ceil_div, round_up
from trueno.core.symbols import larger, smaller
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.convolution import Conv
from trueno.graph.ops.products import GetRows, Matmul, MulMat
from trueno.graph.passes.products import products_of, row_axes
from trueno.graph.rules import broadcast
from trueno.kernels.lowering.epilogue import Epilogue, Term
from trueno.kernels.lowering.generated import check_count
from trueno.kernels.lowering.part import Lower
from trueno.quant.host import Shape
from trueno.runtime.buffer import Buffer

#: Tokens are cut into more tiles until each thread has this many tasks, but tiles stay this large.
_TASKS_FOR_A_THREAD, _FEWEST_TILE_TOKENS = 4, 32
_TILE_MULTIPLE = 8


class _Batch(NamedTuple):
    """The batch axes of the two operands, which broadcast."""

    left: Shape = ()
    right: Shape = ()

    @property
    def size(self) -> int:
        return math.prod(broadcast(self.left, self.right))


_ONE_PRODUCT = _Batch()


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
        for product, epilogue in zip(fused.products, self.epilogues(node, out), strict=True):
            right = weight if product.result == node.index else self.recorder.buffer(product.weight)
            sides.append(Side(self.source_of(right, tokens), right, epilogue))
        self._multiply_tiles(self.prepared(x, sides, fused.norm), sides, tokens)

    def _matmul(self, node: TensorNode, out: Buffer, a: Buffer, b: Buffer) -> None:
        (epilogue,) = self.epilogues(node, out, row_axes(node, b.shape))
        depth = a.shape[-1]
        if math.prod(b.shape[:-2]) > 1:
            tokens = a.shape[-2] if len(a.shape) > 1 else 1
            batch = _Batch(a.shape[:-2], b.shape[:-2])
        else:
            tokens, batch = math.prod(a.shape[:-1]), _ONE_PRODUCT
            periods = {term.period for term in epilogue.named_terms.values()}
            if epilogue.stride == 1 and periods <= {1, tokens}:
                # A single column would fill one lane, so the operands change places.
                side = Side(Rows(), a, _as_one_token(epilogue, tokens))
                self._multiply_tiles(Left(depth, b), [side], tokens=1)
                return
        if tokens == 1:
            self._multiply_vectors(Left(depth, a), b, epilogue, batch)
        else:
            self._multiply_tiles(Left(depth, a), [Side(Columns(), b, epilogue)], tokens, batch)

    def _conv(self, node: TensorNode, out: Buffer, x: Buffer, w: Buffer) -> None:
        """The filters are the tokens, and each group of channels of each image is a matrix."""
        op: Conv = node.operation
        check_count(node, x.size)
        geometry: Arguments = {
            "taps": math.prod(w.shape[2:]),
            "pixels": math.prod(x.shape[2:]),
            **_by_axis("size", x.shape[2:]),
            **_by_axis("result", out.shape[2:]),
            **_by_axis("window", w.shape[2:]),
            **_by_axis("stride", op.stride),
            **_by_axis("dilation", op.dilation),
            **_by_axis("padding", [before for before, _ in op.padding], neutral=0),
        }
        (epilogue,) = self.epilogues(node, out, row_axes(node, w.shape))
        self._multiply_tiles(
            Left(math.prod(w.shape[1:]), w),
            [Side(Windows(op.transposed), x, epilogue)],
            tokens=w.shape[0] // op.groups,
            batch=_Batch((op.groups,), (x.shape[0], op.groups)),
            source_arguments=geometry,
        )

    def _get_rows(self, node: TensorNode, out: Buffer, weights: Buffer, ids: Buffer) -> None:
        self.look_up(out, weights, ids)

    def _multiply_tiles(
        self,
        left: Left,
        sides: Sequence[Side],
        tokens: int,
        batch: _Batch = _ONE_PRODUCT,
        source_arguments: Arguments | None = None,
    ) -> None:
        """`tokens` are those of one product of the batch."""
        panels = sum(ceil_div(side.columns, self.processor.panel) for side in sides)
        for_threads = ceil_div(_TASKS_FOR_A_THREAD * self.threads, larger(batch.size * panels, 1))
        for_caches = ceil_div(tokens, left.most_tile_tokens)
        cuts = larger(larger(for_caches, 1), smaller(for_threads, tokens // _FEWEST_TILE_TOKENS))
        tile_tokens = round_up(larger(ceil_div(tokens, cuts), 1), _TILE_MULTIPLE)
        tiles = self._tile_table(batch, tokens, tile_tokens)
        self.multiply(left, sides, tiles, smaller(tile_tokens, tokens), source_arguments)

    def _multiply_vectors(
        self, left: Left, right: Buffer, epilogue: Epilogue, batch: _Batch
    ) -> None:
        columns, count = epilogue.stride, batch.size
        pieces = larger(ceil_div(columns, MOST_VECTOR_COLUMNS), ceil_div(self.threads, count))
        piece = round_up(ceil_div(columns, pieces), self.processor.panel)
        pieces = ceil_div(columns, piece)
        arguments: Arguments = {
            **left.arguments,
            **epilogue_arguments("product", epilogue),
            "right": right,
            "tiles": self._tile_table(batch, tokens=1, tile_tokens=1),
            "columns": columns,
            "piece": piece,
            "pieces": pieces,
        }
        kernel = vector_products(self.processor, EpilogueWriter("product", epilogue.form))
        self.launch(kernel, arguments, tasks=count * pieces, task_values=left.depth * piece)

    def _tile_table(self, batch: _Batch, tokens: int, tile_tokens: int) -> Buffer:
        words = batch.size * ceil_div(tokens, tile_tokens) * TILE_WORDS
        return self.recorder.table_of(words, _tiles, batch, tokens, tile_tokens)


def _tiles(batch: _Batch, tokens: int, tile_tokens: int) -> NDArray[np.int32]:
    matrices = np.broadcast_arrays(*(np.arange(math.prod(axes)).reshape(axes) for axes in batch))
    # The products go down, and the tiles of one product across.
    lefts, rights = (numbers.reshape(-1, 1) for numbers in matrices)
    first = np.arange(0, tokens, tile_tokens)
    row = TileRow(
        out_row=np.arange(len(lefts))[:, None] * tokens + first,
        left_row=lefts * tokens + first,
        tokens=np.minimum(tile_tokens, tokens - first),
        matrix=rights,
    )
    return np.stack(np.broadcast_arrays(*row), -1).ravel().astype(np.int32)


def _as_one_token(epilogue: Epilogue, tokens: int) -> Epilogue:
    """That of a single column, for the same values as a single row."""

    def turned(term: Term) -> Term:
        return Term(term.values, period=1, width=term.period, by_column=term.period > 1)

    return replace(
        epilogue,
        stride=tokens,
        addend=turned(epilogue.addend) if epilogue.addend else None,
        terms=tuple(map(turned, epilogue.terms)),
    )


def _by_axis(name: str, values: Sequence[int], neutral: int = 1) -> Arguments:
    padded = [neutral] * (CONV_AXES - len(values)) + list(values)
    return {f"{name}{axis}": value for axis, value in enumerate(padded)}
