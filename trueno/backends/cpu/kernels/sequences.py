"""Which rows of a step belong to which sequence, for the kernels that keep a state for each.

Sequence n has the rows from `starts[n]` up to `starts[n + 1]`.
"""

from trueno.backends.cpu.llvm.code import Code
from trueno.backends.cpu.llvm.values import Value


def check_starts(code: Code, task: Value) -> None:
    """The first task does it. It goes backwards, so that the first wrong one is reported."""
    starts, sequences = code.buffer("starts", "i32"), code.integer("sequences")
    with code.when(task.equals(0)):
        for from_end in code.range(0, sequences + 1):
            n = sequences - from_end
            least = starts[(n - 1).max(0)].max(0)
            most = n.equals(0).where(0, code.integer("rows"))
            is_wrong = (starts[n] < least) | (starts[n] > most)
            code.report(is_wrong, code.integer("start_check"), starts[n])


def sequence_of(code: Code, row: Value) -> Value:
    """The last one that starts at `row` or before, by bisection."""
    starts = code.buffer("starts", "i32")
    low, high = code.variable(0, "i64"), code.variable(code.integer("sequences"))
    with code.repeat(lambda: low.value + 1 < high.value):
        middle = (low.value + high.value) >> 1
        has_begun = starts[middle] <= row
        low.value = has_begun.where(middle, low.value)
        high.value = has_begun.where(high.value, middle)
    return low.value
