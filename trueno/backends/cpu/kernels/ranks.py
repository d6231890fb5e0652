"""Scores with their ids as 64-bit integers, so that a maximum or a threshold does a sort's work."""

from trueno.backends.cpu.llvm.code import Code
from trueno.backends.cpu.llvm.printer import computed
from trueno.backends.cpu.llvm.values import Value
from trueno.graph.ops.reductions import order_key

LAST, FIRST = -(2**63), 2**63 - 1


def ranks(code: Code, scores: Value, first: Value) -> Value:
    """Larger for a larger score, and then for a lower id. The first lane has the id `first`."""
    ids = first.to("i32") + code.ramp(scores.lanes)
    return computed(code, order_key, scores).to("i64") << 32 | (~ids).to("i64", signed=False)


def id_of(rank: Value) -> Value:
    return ~rank.to("i32")
