"""Mixtures of experts. Choices are sorted by expert, so each expert's matrices are read once."""

import math
from collections.abc import Mapping
from functools import cache

from trueno.backends.cpu.kernels.part import Arguments
from trueno.backends.cpu.kernels.products import INT8_TOKENS, Ending, Multiplier, Side, Term
from trueno.backends.cpu.kernels.sums import Tile
from trueno.backends.cpu.kernels.tiles import TILE_WORDS, Epilogue
from trueno.backends.cpu.llvm.code import Code, Routine
from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.llvm.values import Value
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.experts import MOST_EXPERTS, Experts, Glu
from trueno.graph.passes.products import products_of
from trueno.kernels.ir.function import Function
from trueno.kernels.lowering.part import Lower
from trueno.runtime.buffer import Buffer


@cache
def _sort(processor: Processor) -> Routine:
    """One task. It fills `tiles`, the `places` of the choices, and the token at each in `order`."""
    code = Code("sort_choices", processor)
    experts, count, most = code.integer("experts"), code.integer("count"), code.integer("most")
    ids, tiles = code.buffer("ids", "i32"), code.buffer("tiles", "i32")
    nexts = code.local("i64", MOST_EXPERTS)

    def expert_of(choice: Value) -> Value:
        exists = ids[choice].is_below(experts)
        code.report(~exists, code.integer("check"), ids[choice])
        return exists.where(ids[choice], 0)

    for expert in code.range(0, experts):
        nexts[expert] = 0
    for choice in code.range(0, count):
        nexts[expert_of(choice)] += 1
    for word in code.range(0, code.integer("tile_count") * TILE_WORDS):
        tiles[word] = 0
    place, filled = code.variable(0, "i64"), code.variable(0, "i64")
    for expert in code.range(0, experts):
        end = place.value + nexts[expert]
        for first in code.range(place.value, end, most):
            for n, value in enumerate((first, (end - first).min(most), first, expert)):
                tiles[filled.value * TILE_WORDS + n] = value
            filled.value += 1
        nexts[expert], place.value = place.value, end
    for choice in code.range(0, count):
        own = nexts + expert_of(choice)
        code.buffer("places", "i32")[choice] = own[0]
        code.buffer("order", "i32")[own[0]] = choice // code.integer("choices")
        own[0] += 1
    return code.finish()


@cache
def _combine(processor: Processor, epilogue: Epilogue) -> Routine:
    """A task is a token."""
    code, panel = Code("combine", processor), processor.panel
    columns, choices, sums = (
        code.integer("columns"),
        code.integer("choices"),
        code.local("f32", panel),
    )
    for token in code.tasks():
        for column in code.range(0, columns, panel):
            sums[0] = code.number(0, "f32", panel)
            for choice in code.range(token * choices, (token + 1) * choices):
                own = code.buffer("each") + code.buffer("places", "i32")[choice] * columns + column
                sums[0] = sums.load(panel) + own.load(panel) * code.buffer("shares")[choice]
            tile = Tile(token, code.number(1, "i64"), token, column, columns)
            epilogue.store(code, "", tile, token, [sums])
    return code.finish()


class ExpertKernels(Multiplier):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {Experts: self._experts}

    def _experts(
        self, node: TensorNode, out: Buffer, x: Buffer, ids: Buffer, shares: Buffer, *stacks: Buffer
    ) -> None:
        (experts, width, hidden_width), scratch = stacks[2].shape, self.recorder.scratch
        tokens, count = math.prod(ids.shape[:-1]), ids.size
        most = 1 if tokens == 1 else INT8_TOKENS
        tiles = scratch((min(count, experts + count // most), TILE_WORDS), "i32")
        order, hidden = scratch((count,), "i32"), scratch((count, hidden_width))
        each = scratch((count, width))
        given: Arguments = {
            "ids": ids,
            "shares": shares,
            "tiles": tiles,
            "order": order,
            "each": each,
        }
        given |= {"experts": experts, "count": count, "choices": ids.shape[-1], "most": most}
        given |= {
            "places": scratch((count,), "i32"),
            "tile_count": tiles.shape[0],
            "columns": width,
        }
        given["check"] = self.recorder.check("experts: id", experts)
        self.launch(_sort(self.processor), given, tasks=1, task_values=count)

        def side(n: int, result: Buffer | None, function: Function | None = None) -> Side:
            stack, terms = stacks[n], [Term(bias, *bias.shape) for bias in stacks[3 + n : 4 + n]]
            if stack.dtype != "f32" and stack.shape[1] % self.processor.panel:
                stack = self.unpacked(stack)  # Two experts would share a panel.
            ending = Ending(result, terms, bool(terms), function, by_matrix=True)
            return Side(self.source_of(stack), stack, stack.shape[1], ending)

        glu = Function(2, ((Glu(node.operation.activation), (1, 0)),))
        first, last = [side(0, None), side(1, hidden, glu)], [side(2, each)]
        self.multiply(first, True, tiles, most, self.left(x, first, node, order))
        self.multiply(last, False, tiles, most, self.left(hidden, last, None))
        ending = self.ending(node, products_of(node).products[0], out)
        kernel = _combine(self.processor, ending.epilogue)
        self.launch(
            kernel, given | ending.given(""), tasks=tokens, task_values=width * ids.shape[-1]
        )
