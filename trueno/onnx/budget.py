"""The limit on the work of one walk through a model.

Loops are unrolled, functions are spelled out and constants are computed, so a file of a few hundred
bytes can ask for years of work. All of it draws on one budget.
"""

from collections.abc import Sequence

import numpy as np

from trueno.core.errors import OutOfMemoryError, UnsupportedError
from trueno.graph.op import Array

#: A step is a node that is read or run, an op that is queued, or a tensor of a sequence.
MOST_STEPS = 1_000_000
#: As steps: a turn of a loop besides its nodes, and a program that is made for a cut.
TURN_STEPS, CUT_STEPS = 10, 50
#: Of one result on the host. A device counts no further either.
MOST_VALUES = 2**31
#: All results on the host may have this many values, and some more for each that the model stores.
_HOST_VALUES, _FOR_A_STORED_VALUE = 2**33, 64


class Budget:
    def __init__(self, stored_values: int = 0) -> None:
        self.steps = 0
        self._host_values = 0
        self._most_host_values = _HOST_VALUES + _FOR_A_STORED_VALUE * stored_values

    def foresee(self, steps: int) -> None:
        """Refuses now what would run out later."""
        if self.steps + steps > MOST_STEPS:
            raise UnsupportedError(
                f"with its loops and functions spelled out, the model takes more than "
                f"{MOST_STEPS:,} steps, which is the limit"
            )

    def spend(self, steps: int) -> None:
        self.foresee(steps)
        self.steps += steps

    def spend_on_result(self, result: Array, inputs: Sequence[Array]) -> None:
        """A view costs only what it adds by broadcasting, since its readers will meet that."""
        if result.size > MOST_VALUES:
            raise OutOfMemoryError(
                f"its result has {result.size:,} values; the limit is {MOST_VALUES:,}"
            )
        viewed = max((x.size for x in inputs if np.may_share_memory(result, x)), default=0)
        self._host_values += max(result.size - viewed, 0)
        if self._host_values > self._most_host_values:
            raise UnsupportedError(
                f"the model computes more than {self._most_host_values:,} values from its "
                "constants, which is the limit"
            )
