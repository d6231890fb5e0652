"""Branches, loops and sequences. A loop is unrolled, and cut where its condition is a result."""

from collections.abc import Sequence

import numpy as np

from trueno.core.errors import UnsupportedError
from trueno.graph.op import Tensor
from trueno.graph.rules import axis_index, out_of_range, require
from trueno.onnx.budget import TURN_STEPS, Budget
from trueno.onnx.elements import Element, Typed
from trueno.onnx.ops.layout import pieces
from trueno.onnx.ops.table import Call, Int, Subgraph, op

#: Of one loop.
MOST_STEPS = 10_000


def check_steps(steps: int) -> None:
    if steps > MOST_STEPS:
        raise UnsupportedError(f"it takes more than {MOST_STEPS:,} steps, which is the limit")


class _Turns:
    """Charges the turns of one loop, and sees early if those that are to come will not fit."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._spent_before = budget, budget.steps
        self._costs: list[int] = []

    def finish_one(self, to_come: int) -> None:
        self._budget.spend(TURN_STEPS)
        self._costs = [*self._costs[-1:], self._budget.steps - self._spent_before]
        self._spent_before = self._budget.steps
        # The first turn may do more than the others.
        if len(self._costs) == 2:
            self._budget.foresee(to_come * min(self._costs))


def _passed(call: Call, data: Tensor, element: Element) -> Typed:
    """Not as a constant, since every step's results would then be remembered."""
    return call.trace.watch(Typed(data, element))


def _stacked(items: Sequence[Typed], declared: Element | None, axis: int = 0) -> Typed:
    if not items:
        return Typed(np.zeros(0), np.dtype(np.float32) if declared is None else declared)
    return Typed(np.stack([x.data for x in items], axis), items[0].element)


@op("If")
def if_(condition: Int, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Typed]:
    return (then_branch if condition else else_branch).run(())


@op("Loop")
def loop(
    call: Call, most: Int | None = None, condition: Int | None = None, *state: Typed, body: Subgraph
) -> list[Typed]:
    if condition is None:
        check_steps(MOST_STEPS + 1 if most is None else most)
    # The body gives the next condition, the next state, and then what is stacked.
    first = 1 + len(state)
    steps: list[list[Typed]] = []
    turns, goes_on = _Turns(call.trace.budget), condition != 0
    while goes_on and (most is None or len(steps) < most):
        check_steps(len(steps) + 1)
        counter = Typed(np.array(len(steps), np.int64), np.dtype(np.int64))
        truth = Typed(np.array(True), np.dtype(bool))
        results = body.run([counter, truth, *(_passed(call, x.data, x.element) for x in state)])
        state = tuple(results[1:first])
        steps.append(results[first:])
        goes_on = condition is None or bool(call.trace.known(results[0].data)[0].item())
        never_breaks = condition is None or results[0].is_constant or results[0].data is truth.data
        to_come = most - len(steps) if most and goes_on and never_breaks else 0
        turns.finish_one(to_come)
    declared = enumerate(body.elements[first:])
    return [*state, *(_stacked([step[n] for step in steps], element) for n, element in declared)]


@op("Scan")
def scan(
    call: Call,
    *inputs: Typed,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Typed]:
    if call.version < 9:
        raise UnsupportedError("trueno lacks Scan of opset 8")
    first = len(inputs) - num_scan_inputs
    state, scanned = inputs[:first], inputs[first:]
    axes = [
        axis_index(n, x.data.shape)
        for n, x in zip(scan_input_axes or [0] * len(scanned), scanned, strict=True)
    ]
    lengths = {x.data.shape[axis] for x, axis in zip(scanned, axes, strict=True)}
    require(len(lengths) == 1, f"its inputs have different lengths: {sorted(lengths)}")
    check_steps(length := lengths.pop())
    steps: list[list[Typed]] = []
    turns = _Turns(call.trace.budget)
    for step in range(length):
        rows = [
            _passed(call, np.moveaxis(x.data, axis, 0)[~step if backward else step], x.element)
            for x, axis, backward in zip(
                scanned, axes, scan_input_directions or [0] * len(axes), strict=True
            )
        ]
        results = body.run([*(_passed(call, x.data, x.element) for x in state), *rows])
        state = tuple(results[:first])
        steps.append(results[first:])
        turns.finish_one(to_come=length - len(steps))
    outputs = len(body.elements) - first
    settings = zip(
        scan_output_axes or [0] * outputs, scan_output_directions or [0] * outputs, strict=True
    )
    return [
        *state,
        *(
            _stacked(
                [step[n] for step in steps[:: -1 if backward else 1]],
                body.elements[first + n],
                axis,
            )
            for n, (axis, backward) in enumerate(settings)
        ),
    ]


def _place(position: int, count: int, past_end: bool = False) -> int:
    if not -count <= position < count + past_end:
        raise out_of_range("position", position, count + past_end)
    return position + count * (position < 0)


@op("SequenceEmpty")
def sequence_empty(*, dtype: Element | None = None) -> Typed:
    return Typed((), np.dtype(np.float32) if dtype is None else dtype)


@op("SequenceConstruct")
def sequence_construct(*items: Typed) -> Typed:
    return Typed(tuple(x.data for x in items), items[0].element)


@op("SequenceInsert")
def sequence_insert(items: Tensor, item: Tensor, position: Int | None = None) -> Tensor:
    at = len(items) if position is None else _place(position, len(items), past_end=True)
    return (*items[:at], item, *items[at:])


@op("SequenceErase")
def sequence_erase(items: Tensor, position: Int | None = None) -> Tensor:
    at = _place(-1 if position is None else position, len(items))
    return items[:at] + items[at + 1 :]


@op("SequenceAt")
def sequence_at(items: Typed, position: Int) -> Typed:
    return Typed(items.data[_place(position, len(items.data))], items.element)


op("SequenceLength")(lambda items: np.array(len(items)))


@op("SplitToSequence")
def split_to_sequence(
    call: Call, x: Typed, split: Tensor = None, *, axis: int, keepdims: int
) -> Typed:
    (sizes,) = call.trace.known(np.array(1) if split is None else split)
    if not sizes.ndim:
        total = x.data.shape[axis_index(axis, x.data.shape)]
        call.trace.budget.foresee(total // int(sizes))
        sizes = np.diff([*range(0, total, int(sizes)), total])
    call.trace.budget.spend(sizes.size)
    parts = pieces(x.data, sizes.tolist(), axis)
    keep = keepdims or split is not None
    return Typed(tuple(part if keep else np.squeeze(part, axis) for part in parts), x.element)


@op("ConcatFromSequence")
def concat_from_sequence(items: Typed, *, axis: int, new_axis: int) -> Typed:
    return Typed((np.stack if new_axis else np.concatenate)(items.data, axis), items.element)
