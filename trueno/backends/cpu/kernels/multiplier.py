"""The steps of lowering that plain products and experts share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trueno.backends.cpu.kernels.blocks import GROUP
from trueno.backends.cpu.kernels.epilogues import EpilogueWriter
from trueno.backends.cpu.kernels.int8 import MOST_UNROLLED_TOKENS, RECORD_WORDS
from trueno.backends.cpu.kernels.lookups import get_rows
from trueno.backends.cpu.kernels.part import Arguments, NativePart
from trueno.backends.cpu.kernels.sources import Halves, Int8, Packed, Rows, Source
from trueno.backends.cpu.kernels.tiles import (
    MOST_TILE_TOKENS,
    TILE_WORDS,
    SideForm,
    prepare,
    products,
)
from trueno.core.numbers import ceil_div
from trueno.graph.node import TensorNode
from trueno.graph.passes.rewriter import Norm
from trueno.kernels.lowering.epilogue import Epilogue, epilogues_of
from trueno.kernels.lowering.generated import check_count
from trueno.quant.formats import FORMATS
from trueno.runtime.buffer import Buffer

#: Records for this many tokens stay in the second cache while the panels go by.
INT8_TILE_TOKENS = 64
#: A panel does as much for a value of the left operand as a map does for about this many.
_PANEL_VALUES = 4


@dataclass(frozen=True)
class Side:
    """One of the right operands of a launch."""

    source: Source
    right: Buffer
    epilogue: Epilogue
    terms_by_matrix: bool = False

    @property
    def columns(self) -> int:
        return self.epilogue.stride


@dataclass(frozen=True)
class Left:
    """The left operand, in the forms that its sides take."""

    depth: int
    floats: Buffer
    records: Buffer | None = None

    @property
    def most_tile_tokens(self) -> int:
        return INT8_TILE_TOKENS if self.records else MOST_TILE_TOKENS

    @property
    def arguments(self) -> Arguments:
        arguments: Arguments = {"left": self.floats, "depth": self.depth}
        if self.records:
            arguments |= {"records": self.records, "record_tokens": self.records.shape[1]}
        return arguments


def epilogue_arguments(name: str, epilogue: Epilogue) -> Arguments:
    return {**epilogue.buffers(name), **epilogue.params(name)}


class Multiplier(NativePart):
    def source_of(self, weights: Buffer, tokens: int) -> Source:
        """`tokens` is the most that a tile has. If they are few, every tile must have as many."""
        if weights.dtype == "f32":
            return Rows()
        if not FORMATS[weights.dtype].is_quantized:
            return Halves(weights.dtype)
        if self.recorder.executor.config.activations == "f32":
            return Packed(weights.dtype)
        return Int8(weights.dtype, int(tokens) if tokens <= MOST_UNROLLED_TOKENS else None)

    def epilogues(self, node: TensorNode, out: Buffer, row_axes: int = 1) -> list[Epilogue]:
        epilogues = epilogues_of(self.recorder, node, out, row_axes)
        for epilogue in epilogues:
            if epilogue.out:
                check_count(node, epilogue.out.size)
        return epilogues

    def prepared(
        self,
        x: Buffer,
        sides: Sequence[Side],
        norm: Norm | None = None,
        order: Buffer | None = None,
    ) -> Left:
        """`x` after the `norm`, with the rows that `order` names."""
        depth, scratch = x.shape[-1], self.recorder.scratch
        tokens = order.size if order else math.prod(x.shape[:-1])
        take_records = [isinstance(side.source, Int8) for side in sides]
        as_records = any(take_records)
        as_floats = not all(take_records) and bool(norm or order)
        left = Left(
            depth,
            floats=scratch((tokens, depth)) if as_floats else x,
            records=scratch((depth // GROUP, tokens, RECORD_WORDS), "i32") if as_records else None,
        )
        if as_floats or as_records:
            kernel = prepare(
                self.processor,
                norms=bool(norm),
                gathers=bool(order),
                as_floats=as_floats,
                as_records=as_records,
            )
            arguments: Arguments = {**left.arguments, "x": x, "order": order}
            if norm:
                arguments |= {"gamma": self.recorder.buffer(norm.gamma), "eps": float(norm.eps)}
            self.launch(kernel, arguments, tasks=tokens, task_values=depth)
        return left

    def multiply(
        self,
        left: Left,
        sides: Sequence[Side],
        tiles: Buffer,
        tile_tokens: int,
        source_arguments: Arguments | None = None,
    ) -> None:
        """A tile has at most `tile_tokens`."""
        arguments = {**left.arguments, **(source_arguments or {}), "tiles": tiles}
        forms, panels = [], 0
        for n, side in enumerate(sides):
            name = f"side{n}"
            if side.epilogue.out:
                panels += ceil_div(side.columns, self.processor.panel)
            arguments |= epilogue_arguments(name, side.epilogue)
            arguments[f"{name}_right"] = side.right
            arguments[f"{name}_columns"] = side.columns
            arguments[f"{name}_end"] = panels
            writer = EpilogueWriter(name, side.epilogue.form, side.terms_by_matrix)
            forms.append(SideForm(side.source, writer))
        self.launch(
            products(self.processor, tuple(forms)),
            {**arguments, "panels": panels},
            tasks=tiles.size // TILE_WORDS * panels,
            task_values=_PANEL_VALUES * tile_tokens * left.depth,
        )

    def unpacked(self, weights: Buffer) -> Buffer:
        """As float32."""
        out = self.recorder.scratch(weights.shape)
        if out.size:
            ids = np.arange(math.prod(weights.shape[:-1]), dtype=np.int32)
            self.look_up(out, weights, self.recorder.table(ids))
        return out

    def look_up(self, out: Buffer, weights: Buffer, ids: Buffer) -> None:
        *leading, columns = weights.shape or (1,)
        rows = math.prod(leading)
        arguments: Arguments = {
            "out": out,
            "weights": weights,
            "ids": ids,
            "rows": rows,
            "columns": columns,
            "check": self.recorder.check("get_rows: id", rows),
        }
        kernel = get_rows(self.processor, weights.dtype)
        self.launch(kernel, arguments, tasks=ids.size, task_values=columns)
