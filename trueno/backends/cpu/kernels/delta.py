"""Gated delta layers: a kernel for the convolution, and one for the rule.

Both go through a sequence's rows in order. A task has one sequence, and some channels or a head.
"""

import math
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from trueno.backends.cpu.kernels.cache import check_starts
from trueno.backends.cpu.kernels.part import Given, NativePart
from trueno.backends.cpu.kernels.rows import reader, row_sum
from trueno.backends.cpu.llvm.code import Code, Routine, total
from trueno.backends.cpu.llvm.instructions import exp
from trueno.backends.cpu.llvm.printer import computed
from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.llvm.values import Pointer, Value
from trueno.core.numbers import ceil_div
from trueno.graph.cache import PADDING
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.activations import sigmoid, silu
from trueno.graph.ops.delta import POSITION_FAULT, SLOT_FAULT, GatedDelta
from trueno.graph.ops.functions import logaddexp
from trueno.graph.ops.sequences import default_starts, start_fault
from trueno.kernels.lowering.part import Lower
from trueno.runtime.buffer import Buffer

_CHANNELS = 256


class _Run(NamedTuple):
    """A sequence's tokens are the rows up to `end`, and its padding those up to `limit`."""

    first: Value
    end: Value
    limit: Value
    slot: Value
    is_new: Value


def _run_of(code: Code, sequence: Value) -> _Run:
    """With no tokens if anything is wrong with it."""
    starts, positions = code.buffer("starts", "i32"), code.buffer("positions", "i32")
    rows = code.integer("rows")
    first, limit = (starts[sequence + n].max(0).min(rows) for n in range(2))
    end, is_right = code.variable(first), code.variable(1, "i1")
    for row in code.range(first, limit):
        end.value += (positions[row] >= 0).to("i64")
    for row in code.range(first, limit):
        is_expected = positions[row].equals(
            (row < end.value).where(positions[first] + row - first, PADDING)
        )
        code.report(is_right.value & ~is_expected, code.integer("position_check"), positions[row])
        is_right.value &= is_expected
    slot = code.buffer("slots", "i32")[sequence].to("i64")
    exists = slot.is_below(code.integer("slot_count"))
    code.report(is_right.value & (end.value > first) & ~exists, code.integer("slot_check"), slot)
    limit = (sequence + 1 < code.integer("sequences")).where(limit, rows)
    return _Run(
        first,
        (is_right.value & exists).where(end.value, first),
        limit,
        slot,
        positions[first].equals(0),
    )


@cache
def _convolve(processor: Processor, past: int) -> Routine:
    code, lanes = Code("delta_convolve", processor), processor.lanes
    channels, pieces = code.integer("channels"), code.integer("pieces")
    for task in code.tasks():
        check_starts(code, task)
        run, start = _run_of(code, task // pieces), task % pieces * _CHANNELS
        stop = (run.end > run.first).where((start + _CHANNELS).min(channels), 0)
        for at in code.range(start, stop, lanes):
            weights = code.buffer("weight") + (at + code.ramp(lanes)).min(channels - 1) * (past + 1)
            taps = [(weights + n).load(lanes) for n in range(past + 1)]
            kept = [
                code.buffer("history") + (run.slot * past + n) * channels + at for n in range(past)
            ]
            earlier = [code.variable(run.is_new.where(0, place.load(lanes))) for place in kept]
            for row in code.range(run.first, run.end):
                inputs = [
                    *(x.value for x in earlier),
                    (code.buffer("x") + row * channels + at).load(lanes),
                ]
                mixed = total([tap * x for tap, x in zip(taps, inputs, strict=True)])
                out = code.buffer("mixed") + row * channels + at
                code.store(out, computed(code, silu.formula, mixed), channels - at)
                for variable, value in zip(earlier, inputs[1:], strict=True):
                    variable.value = value
            for place, variable in zip(kept, earlier, strict=True):
                code.store(place, variable.value, channels - at)
    return code.finish()


@cache
def _rule(processor: Processor, width: int) -> Routine:
    """Takes `width` of a head's values at a time, whose state stays cached for both passes."""
    code = Code("delta_rule", processor)
    heads, key_heads, key_dim, value_dim = map(
        code.integer, ("heads", "key_heads", "key_dim", "value_dim")
    )

    def inverse_length(x: Pointer) -> Value:
        squares = row_sum(code, key_dim, lambda at: reader(code, x)(at) * reader(code, x)(at))
        return 1 / (squares + 1e-6).apply("sqrt")

    for task in code.tasks():
        run, head = _run_of(code, task // heads), task % heads
        state = code.buffer("memory") + (run.slot * heads + head) * key_dim * value_dim
        for at in code.range(
            0, (run.is_new & (run.end > run.first)).where(key_dim * value_dim, 0), width
        ):
            state[at] = code.number(0, "f32", width)
        for row in code.range(run.first, run.end):
            mixed, own = code.buffer("mixed") + row * code.integer("channels"), row * heads + head
            q = mixed + head % key_heads * key_dim
            k, v = q + key_heads * key_dim, mixed + 2 * key_heads * key_dim + head * value_dim
            q_scale, k_scale = (
                inverse_length(q) / key_dim.to("f32").apply("sqrt"),
                inverse_length(k),
            )
            rate = code.buffer("a")[own] + code.buffer("a_bias")[head]
            softplus = computed(code, logaddexp.formula, rate, code.number(0, "f32"))
            decay = exp(code.buffer("a_scale")[head] * softplus)
            gate = computed(code, sigmoid.formula, code.buffer("b")[own])
            for at in code.range(0, value_dim, width):
                recalled, result = (code.variable(0, "f32", width) for _ in range(2))
                for dim in code.range(0, key_dim):
                    recalled.value += (state + dim * value_dim + at).load(width) * k[dim]
                change = ((v + at).load(width) - recalled.value * (decay * k_scale)) * (
                    gate * k_scale
                )
                for dim in code.range(0, key_dim):
                    place = state + dim * value_dim + at
                    place[0] = values = place.load(width) * decay + change * k[dim]
                    result.value += values * q[dim]
                code.buffer("out")[own * value_dim + at] = result.value * q_scale
        for row in code.range(run.end, run.limit):
            for at in code.range(0, value_dim, width):
                code.buffer("out")[(row * heads + head) * value_dim + at] = code.number(
                    0, "f32", width
                )
    return code.finish()


class DeltaKernels(NativePart):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {GatedDelta: self._lower}

    def _lower(self, node: TensorNode, out: Buffer, *inputs: Buffer) -> None:
        named, check = node.operation.named(inputs), self.recorder.check
        (rows, channels), sequences = named["x"].shape, named["slots"].size
        slot_count, heads, key_dim, value_dim = named["memory"].shape
        pieces = ceil_div(channels, _CHANNELS)
        given: Given = {
            "starts": self.recorder.table(default_starts(rows, sequences)),
            **named,
            "out": out,
            "mixed": self.recorder.scratch((rows, channels)),
            "pieces": pieces,
            "rows": rows,
            "channels": channels,
            "sequences": sequences,
            "slot_count": slot_count,
            "heads": heads,
            "key_dim": key_dim,
            "value_dim": value_dim,
            "key_heads": node.operation.key_heads,
            "start_check": check(start_fault("gated_delta"), None),
            "position_check": check(POSITION_FAULT, None),
            "slot_check": check(SLOT_FAULT, slot_count),
        }
        kernel = _convolve(self.processor, named["history"].shape[1])
        self.launch(kernel, sequences * pieces, 4 * _CHANNELS, given)
        kernel = _rule(self.processor, math.gcd(value_dim, 4 * self.processor.lanes))
        self.launch(kernel, sequences * heads, key_dim * value_dim, given)
