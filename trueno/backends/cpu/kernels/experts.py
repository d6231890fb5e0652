"""Mixtures of experts.

The choices of all tokens are sorted by expert, so each expert's matrices are read once. A choice's
*place* is its row in that order. Two launches of products then give a result for each place, and
`_combine` adds up each token's.
"""

import math
from collections.abc import Mapping
from functools import cache, lru_cache

from trueno.backends.cpu.kernels.epilogues import EpilogueWriter
from trueno.backends.cpu.kernels.multiplier import (
    INT8_TILE_TOKENS,
    Multiplier,
    Side,
    epilogue_arguments,
)
from trueno.backends.cpu.kernels.part import Arguments
from trueno.backends.cpu.kernels.sources import ProductTask
from trueno.backends.cpu.kernels.tiles import TILE_WORDS, TileRow
from trueno.backends.cpu.llvm.code import KEPT_VARIANTS, Code, Routine
from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.llvm.values import Value
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.experts import MOST_EXPERTS, Experts, Glu
from trueno.graph.passes.products import products_of
from trueno.kernels.ir.function import Function
from trueno.kernels.lowering.epilogue import Epilogue, Term
from trueno.kernels.lowering.part import Lower
from trueno.runtime.buffer import Buffer


@cache
def _sort(processor: Processor) -> Routine:
    """One task. It fills `tiles`, the `places` of the choices, and the token at each in `order`."""
    code = Code("sort_choices", processor)
    experts, count, tile_tokens = map(code.integer, ("experts", "count", "tile_tokens"))
    ids, tiles = code.buffer("ids", "i32"), code.buffer("tiles", "i32")
    counts, next_places = code.local("i64", MOST_EXPERTS), code.local("i64", MOST_EXPERTS)

    def expert_of(choice: Value) -> Value:
        exists = ids[choice].is_below(experts)
        code.report(~exists, code.integer("check"), ids[choice])
        return exists.where(ids[choice], 0)

    for expert in code.range(0, experts):
        counts[expert] = 0
    for choice in code.range(0, count):
        counts[expert_of(choice)] += 1

    # The table has room for the worst case. The tiles that are not needed get no tokens.
    for word in code.range(0, code.integer("tile_count") * TILE_WORDS):
        tiles[word] = 0
    start, next_word = code.variable(0, "i64"), code.variable(0, "i64")
    for expert in code.range(0, experts):
        next_places[expert] = start.value
        end = start.value + counts[expert]
        for first in code.range(start.value, end, tile_tokens):
            tokens = (end - first).min(tile_tokens)
            for n, value in enumerate(TileRow(first, first, tokens, expert)):
                tiles[next_word.value + n] = value
            next_word.value += TILE_WORDS
        start.value = end

    for choice in code.range(0, count):
        next_place = next_places + expert_of(choice)
        place = next_place[0]
        code.buffer("places", "i32")[choice] = place
        code.buffer("order", "i32")[place] = choice // code.integer("choices")
        next_place[0] = place + 1
    return code.finish()


@lru_cache(KEPT_VARIANTS)
def _combine(processor: Processor, epilogue: EpilogueWriter) -> Routine:
    """A task is a token."""
    code, panel = Code("combine", processor), processor.panel
    columns, choices = code.integer("columns"), code.integer("choices")
    sums, one = code.local("f32", panel), code.number(1, "i64")
    for token in code.tasks():
        for column in code.range(0, columns, panel):
            total = code.variable(code.zeros(panel))
            for choice in code.range(token * choices, (token + 1) * choices):
                place = code.buffer("places", "i32")[choice]
                result = (code.buffer("results") + place * columns + column).load(panel)
                total.value += result * code.buffer("shares")[choice]
            sums[0] = total.value
            epilogue.finish(code, ProductTask(token, token, one, token, column, columns), sums)
    return code.finish()


class ExpertKernels(Multiplier):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {Experts: self._lower}

    def _lower(
        self, node: TensorNode, out: Buffer, x: Buffer, ids: Buffer, shares: Buffer, *stacks: Buffer
    ) -> None:
        gate, up, down, *biases = stacks
        gate_bias, up_bias, down_bias = biases or (None, None, None)
        experts, width, hidden_width = down.shape
        tokens, choices, scratch = math.prod(ids.shape[:-1]), ids.shape[-1], self.recorder.scratch

        tile_tokens = 1 if tokens == 1 else INT8_TILE_TOKENS
        tile_count = min(ids.size, experts + ids.size // tile_tokens)
        tiles = scratch((tile_count, TILE_WORDS), "i32")
        order, places = scratch((ids.size,), "i32"), scratch((ids.size,), "i32")
        sorting: Arguments = {
            "ids": ids,
            "tiles": tiles,
            "order": order,
            "places": places,
            "experts": experts,
            "count": ids.size,
            "choices": choices,
            "tile_tokens": tile_tokens,
            "tile_count": tile_count,
            "check": self.recorder.check("experts: id", experts),
        }
        self.launch(_sort(self.processor), sorting, tasks=1, task_values=ids.size)

        hidden, results = scratch((ids.size, hidden_width)), scratch((ids.size, width))
        # The function's arguments are the value and the gate, and `Glu` takes the gate first.
        glu = Function(2, ((Glu(node.operation.activation), (1, 0)),))
        gated = Epilogue(hidden, hidden_width, _term(up_bias), glu, gated=True)
        sides = [
            self._side(gate, Epilogue(None, hidden_width, _term(gate_bias)), tile_tokens),
            self._side(up, gated, tile_tokens),
        ]
        left = self.prepared(x, sides, products_of(node).norm, order)
        self.multiply(left, sides, tiles, tile_tokens)
        sides = [self._side(down, Epilogue(results, width, _term(down_bias)), tile_tokens)]
        self.multiply(self.prepared(hidden, sides), sides, tiles, tile_tokens)

        (epilogue,) = self.epilogues(node, out)
        combining: Arguments = {
            **epilogue_arguments("combined", epilogue),
            "results": results,
            "places": places,
            "shares": shares,
            "columns": width,
            "choices": choices,
        }
        kernel = _combine(self.processor, EpilogueWriter("combined", epilogue.form))
        self.launch(kernel, combining, tasks=tokens, task_values=width * choices)

    def _side(self, stack: Buffer, epilogue: Epilogue, tile_tokens: int) -> Side:
        if stack.dtype != "f32" and stack.shape[1] % self.processor.panel:
            stack = self.unpacked(stack)  # Two experts would share a panel.
        return Side(self.source_of(stack, tile_tokens), stack, epilogue, terms_by_matrix=True)


def _term(bias: Buffer | None) -> Term | None:
    if bias is None:
        return None
    experts, rows = bias.shape
    return Term(bias, period=experts, width=rows)
