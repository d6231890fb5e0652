"""Recurrent layers: a kernel for the convolution, and one for the rule.

Both go through a sequence's rows in order. A task has one sequence, and some channels or a head.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from trueno.backends.cpu.kernels.part import Arguments, NativePart
from trueno.backends.cpu.kernels.rows import reader, sum_of_squares
from trueno.backends.cpu.kernels.sequences import check_starts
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
from trueno.graph.ops.delta import CausalConv, DeltaRule, Recurrence, Stateful, slot_step
from trueno.graph.ops.functions import logaddexp
from trueno.graph.ops.sequences import default_starts, start_fault
from trueno.kernels.lowering.part import Lower
from trueno.runtime.buffer import Buffer

#: Of a task of the convolution.
_CHANNELS = 256
#: The vectors of a head's values that the rule works on at once.
_VALUE_REGISTERS = 4


class _Sequence(NamedTuple):
    """Its tokens are the rows from `first` up to `end`, and its padding goes on to `limit`."""

    first: Value
    end: Value
    limit: Value
    #: The slots that its state is read from, and written to.
    source: Value
    slot: Value
    #: Whether it starts at position 0, and so from an empty state.
    is_new: Value

    @property
    def has_tokens(self) -> Value:
        return self.end > self.first


def _checked_sequence(code: Code, number: Value) -> _Sequence:
    """It has no tokens if anything is wrong with it."""
    starts, positions = code.buffer("starts", "i32"), code.buffer("positions", "i32")
    rows = code.integer("rows")
    first = starts[number].max(0).min(rows)
    limit = starts[number + 1].max(0).min(rows)
    end = code.variable(first)
    for row in code.range(first, limit):
        end.value += (positions[row] >= 0).to("i64")

    in_order = code.variable(True, "i1")
    for row in code.range(first, limit):
        expected = (row < end.value).where(positions[first] + row - first, PADDING)
        is_expected = positions[row].equals(expected)
        code.report(in_order.value & ~is_expected, code.integer("position_check"), positions[row])
        in_order.value &= is_expected

    slots, step = code.buffer("slots", "i32"), code.integer("slot_step")
    source, slot = slots[number * step].to("i64"), slots[(number + 1) * step - 1].to("i64")
    # If one of them is out of range, this is it.
    doubtful = source.is_below(code.integer("slot_count")).where(slot, source)
    exists = doubtful.is_below(code.integer("slot_count"))
    is_wrong = in_order.value & (end.value > first) & ~exists
    code.report(is_wrong, code.integer("slot_check"), doubtful)
    is_new = positions[first].equals(0)
    # The rows after the last sequence are its padding too.
    is_last = (number + 1).equals(code.integer("sequences"))
    return _Sequence(
        first,
        end=(in_order.value & exists).where(end.value, first),
        limit=is_last.where(rows, limit),
        source=is_new.where(slot, source),
        slot=slot,
        is_new=is_new,
    )


@cache
def _convolve(processor: Processor, past: int, has_silu: bool) -> Routine:
    """`history` is (slots, past, channels): the last rows before these."""
    code, lanes = Code("causal_conv", processor), processor.lanes
    channels, pieces = code.integer("channels"), code.integer("pieces")

    def convolve_vector(sequence: _Sequence, at: Value) -> None:
        channel = (at + code.ramp(lanes)).min(channels - 1)
        weights = code.buffer("weight") + channel * (past + 1)
        taps = [(weights + n).load(lanes) for n in range(past + 1)]
        source = code.buffer("history") + (sequence.source * past * channels + at)
        history = code.buffer("history") + (sequence.slot * past * channels + at)
        earlier = [
            code.variable(sequence.is_new.where(0, (source + n * channels).load(lanes)))
            for n in range(past)
        ]
        for row in code.range(sequence.first, sequence.end):
            newest = (code.buffer("x") + row * channels + at).load(lanes)
            window = [*(x.value for x in earlier), newest]
            mixed = total([tap * x for tap, x in zip(taps, window, strict=True)])
            if has_silu:
                mixed = computed(code, silu.formula, mixed)
            code.store(code.buffer("out") + row * channels + at, mixed, channels - at)
            for variable, value in zip(earlier, window[1:], strict=True):
                variable.value = value
        for n, variable in enumerate(earlier):
            code.store(history + n * channels, variable.value, channels - at)

    for task in code.tasks():
        check_starts(code, task)
        sequence, start = _checked_sequence(code, task // pieces), task % pieces * _CHANNELS
        for at in code.range(start, (start + _CHANNELS).min(channels), lanes):
            with code.when(sequence.has_tokens):
                convolve_vector(sequence, at)
            for row in code.range(sequence.end, sequence.limit):
                out = code.buffer("out") + row * channels + at
                code.store(out, code.zeros(lanes), channels - at)
    return code.finish()


class _Token(NamedTuple):
    """What the rule takes from one row, for one head."""

    q: Pointer
    k: Pointer
    v: Pointer
    #: These give q and k their lengths.
    q_scale: Value
    k_scale: Value
    decay: Value
    gate: Value


def _token(code: Code, row: Value, head: Value, is_delta: bool) -> _Token:
    key_dim = code.integer("key_dim")
    mixed = code.buffer("mixed") + row * code.integer("channels")
    key_head = head // code.integer("key_stride") % code.integer("key_heads")
    q = mixed + code.integer("q_offset") + key_head * key_dim
    k = mixed + code.integer("k_offset") + key_head * key_dim
    v = mixed + code.integer("v_offset") + head * code.integer("value_dim")

    def inverse_length(x: Pointer) -> Value:
        return 1 / (sum_of_squares(code, key_dim, reader(code, x)) + 1e-6).sqrt()

    index = row * code.integer("heads") + head
    rate = code.buffer("a")[index] + code.buffer("a_bias")[head]
    softplus = computed(code, logaddexp.formula, rate, code.number(0, "f32"))
    decay = exp(code.buffer("a_scale")[head] * softplus)
    if not is_delta:
        one = code.number(1, "f32")
        return _Token(q, k, v, q_scale=one, k_scale=one, decay=decay, gate=softplus)
    return _Token(
        q,
        k,
        v,
        q_scale=inverse_length(q) / key_dim.to("f32").sqrt(),
        k_scale=inverse_length(k),
        decay=decay,
        gate=computed(code, sigmoid.formula, code.buffer("b")[index]),
    )


@cache
def _rule(processor: Processor, width: int, is_delta: bool) -> Routine:
    """`memory` is (slots, heads, key_dim, value_dim). For each token, a head's state S becomes
    decay * S + k (v - decay * k S) * gate, and the result is q S. Mamba-2's rule lacks the k S.

    It takes `width` of the head's values at a time, whose state stays cached for both passes.
    """
    code = Code("delta_rule", processor)
    heads, key_dim, value_dim = map(code.integer, ("heads", "key_dim", "value_dim"))

    def step(token: _Token, before: Pointer, after: Pointer, at: Value) -> Value:
        surprise = (token.v + at).load(width)
        if is_delta:
            recalled = code.variable(code.zeros(width))
            for dim in code.range(0, key_dim):
                recalled.value += (before + dim * value_dim + at).load(width) * token.k[dim]
            surprise = surprise - recalled.value * (token.decay * token.k_scale)
        change = surprise * (token.gate * token.k_scale)
        result = code.variable(code.zeros(width))
        for dim in code.range(0, key_dim):
            place = dim * value_dim + at
            updated = (before + place).load(width) * token.decay + change * token.k[dim]
            after[place] = updated
            result.value += updated * token.q[dim]
        return result.value * token.q_scale

    for task in code.tasks():
        sequence, head = _checked_sequence(code, task // heads), task % heads

        def state_in(slot: Value) -> Pointer:
            return code.buffer("memory") + (slot * heads + head) * key_dim * value_dim

        def out(row: Value) -> Pointer:
            return code.buffer("out") + (row * heads + head) * value_dim

        state = state_in(sequence.slot)
        with code.when(sequence.is_new & sequence.has_tokens):
            for at in code.range(0, key_dim * value_dim, width):
                state[at] = code.zeros(width)
        for row in code.range(sequence.first, sequence.end):
            token = _token(code, row, head, is_delta)
            before = state_in(row.equals(sequence.first).where(sequence.source, sequence.slot))
            for at in code.range(0, value_dim, width):
                out(row)[at] = step(token, before, state, at)
        for row in code.range(sequence.end, sequence.limit):
            for at in code.range(0, value_dim, width):
                out(row)[at] = code.zeros(width)
    return code.finish()


class DeltaKernels(NativePart):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {CausalConv: self._convolve, Recurrence: self._recur}

    def _arguments(
        self, op: Stateful, out: Buffer, inputs: Sequence[Buffer]
    ) -> tuple[int, Arguments]:
        """The number of sequences, and what both kernels take."""
        named, check = op.named(inputs), self.recorder.check
        rows, channels = inputs[0].shape
        step, slot_count = slot_step(named["slots"].shape), named[op.tensors[-1]].shape[0]
        sequences = named["slots"].size // step
        return sequences, {
            "starts": self.recorder.table(default_starts(rows, sequences)),
            **named,
            "out": out,
            "rows": rows,
            "channels": channels,
            "sequences": sequences,
            "slot_count": slot_count,
            "slot_step": step,
            "start_check": check(start_fault(op.label), None),
            "position_check": check(op.position_fault, None),
            "slot_check": check(op.slot_fault, slot_count),
        }

    def _convolve(self, node: TensorNode, out: Buffer, *inputs: Buffer) -> None:
        op = node.operation
        sequences, arguments = self._arguments(op, out, inputs)
        channels, taps = op.named(inputs)["weight"].shape
        arguments["pieces"] = pieces = ceil_div(channels, _CHANNELS)
        kernel = _convolve(self.processor, taps - 1, op.silu)
        self.launch(kernel, arguments, tasks=sequences * pieces, task_values=taps * _CHANNELS)

    def _recur(self, node: TensorNode, out: Buffer, *inputs: Buffer) -> None:
        op = node.operation
        sequences, arguments = self._arguments(op, out, inputs)
        memory = op.named(inputs)["memory"]
        (_, heads, key_dim, value_dim), offsets = memory.shape, op.offsets(memory)
        arguments |= {f"{part}_offset": offsets[part] for part in "qkv"}
        arguments |= {"heads": heads, "key_dim": key_dim, "value_dim": value_dim}
        arguments |= {"key_heads": op.key_heads, "key_stride": op.key_stride(heads)}
        width = math.gcd(value_dim, _VALUE_REGISTERS * self.processor.lanes)
        kernel = _rule(self.processor, width, isinstance(op, DeltaRule))
        self.launch(kernel, arguments, tasks=sequences * heads, task_values=key_dim * value_dim)
