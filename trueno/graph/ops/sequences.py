"""Several sequences in the rows of one step, for the ops that keep a state for each."""

from itertools import pairwise

import numpy as np

from trueno.graph.op import Array
from trueno.graph.rules import integers, out_of_range, require
from trueno.graph.value import Spec
from trueno.quant.host import Shape


def start_fault(op: str) -> str:
    return f"{op}: starts must rise from 0 to at most the number of rows, but one is"


def check_sequences(
    x: Spec, positions: Spec, listed: Shape, starts: Spec | None, by: str, place_size: int = 1
) -> None:
    """`listed` is (n,) if the tensor that `by` describes lists n sequences, and () for one."""
    integers("positions", positions)
    require(
        len(x.shape) == 2 and positions.shape == (x.shape[0] * place_size,),
        f"the input {x.shape} and positions {positions.shape} need one row for each token",
    )
    if starts is None:
        require(
            listed in ((), x.shape[:1]),
            f"{by} must be for one sequence, or for each of the {x.shape[0]} rows, or come with "
            "starts",
        )
    else:
        integers("starts", starts)
        require(
            len(listed) == 1 and listed[0] and starts.shape == (listed[0] + 1,),
            f"starts of shape {starts.shape} does not match {by}, whose first axis must list the "
            "sequences; starts needs the first row of each, and then the end of the last",
        )


def default_starts(rows: int, sequences: int) -> Array:
    """One sequence has all the rows. Several have one each."""
    return np.linspace(0, rows, sequences + 1).round().astype(np.int32)


def runs_of(op: str, rows: int, sequences: int, starts: Array | None) -> list[Array]:
    """The rows of each sequence."""
    starts = default_starts(rows, sequences) if starts is None else starts
    is_wrong = (np.diff(starts, prepend=0) < 0) | (starts > rows)
    is_wrong[0] = starts[0] != 0
    if is_wrong.any():
        raise out_of_range(start_fault(op), int(starts[is_wrong][0]), None)
    return [np.arange(first, end) for first, end in pairwise(starts)]
