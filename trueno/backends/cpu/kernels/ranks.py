"""A score and its id as one 64-bit integer, so that a maximum or a threshold does a sort's work.

The upper half orders as the score does. The lower half is the id with its bits inverted, so that of
equal scores the lower id has the larger rank.
"""

from trueno.backends.cpu.kernels.rows import Terms, row_max
from trueno.backends.cpu.llvm.code import Code
from trueno.backends.cpu.llvm.printer import computed
from trueno.backends.cpu.llvm.values import Value
from trueno.graph.ops.reductions import order_key

#: Below and above the rank of any score.
LOWEST_RANK, HIGHEST_RANK = -(1 << 63), (1 << 63) - 1


def ranks(code: Code, scores: Value, first_id: Value) -> Value:
    """Of a vector of scores whose ids follow one another."""
    ids = first_id.to("i32") + code.ramp(scores.lanes)
    return (computed(code, order_key, scores).to("i64") << 32) | (~ids).to("i64", signed=False)


def id_of(rank: Value) -> Value:
    return ~rank.to("i32")


def next_rank(code: Code, columns: Value, scores: Terms, above: Value) -> Value:
    """The largest rank in a row that is below `above`."""

    def remaining(at: Value) -> Value:
        own = ranks(code, scores(at), at)
        return (own < above).where(own, LOWEST_RANK)

    return row_max(code, columns, remaining, "i64")
