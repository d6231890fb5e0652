"""A plan that is lowered once, with symbols for its sizes, and then takes many shapes.

Its kernels get every size as a number of their launch. So for another shape that meets the
conditions of the lowering, those numbers are worked out and put into its recording.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from trueno.core.errors import UnsupportedError
from trueno.core.symbols import Formulas, Size, current, filler, has_sizes
from trueno.graph.node import TensorNode
from trueno.graph.passes.steps import Steps
from trueno.runtime.buffer import pieces_of
from trueno.runtime.dispatch import RecordingDispatch
from trueno.runtime.memory import ScratchPool
from trueno.runtime.plan import Plan


class ResizablePlan(Plan):
    """It holds no values between runs. Call `resize` before each."""

    def __init__(
        self,
        dispatcher: RecordingDispatch,
        formulas: Formulas,
        leaves: Sequence[TensorNode],
        steps: Steps,
        pool: ScratchPool,
    ) -> None:
        """The sizes in the input `leaves` and in the `steps` are those of `formulas`."""
        inputs = {str(leaf.name): place for place, leaf in enumerate(leaves)}
        super().__init__(dispatcher, leaves, inputs, steps, deferred=True, holds_values=False)
        if not all(self.compiled):
            raise UnsupportedError("a launch in NumPy has its shapes built in")
        self.formulas, self._pool, self._pipelines = formulas, pool, self.compiled
        # No name in a file has this character, since it is no text in UTF-8.
        tables = {f"\udffftable {n}": table for n, table in enumerate(self.open_tables)}
        self.inputs |= {name: table.buffer for name, table in tables.items()}
        self._tables = {name: (x.make, filler(x.arguments)) for name, x in tables.items()}

        self._ends = [*self.inputs.values(), *self.outputs.values()]
        bound = [buffer for launch in self.launches for buffer in launch.buffers.values()]
        memories = dict.fromkeys(x for buffer in (*self._ends, *bound) for x in pieces_of(buffer))
        self._temporaries = [memory for memory in memories if memory.allocation is None]
        self._growing = [memory for memory in memories if isinstance(memory.nbytes, Size)]
        # A launch's grid is among its parameters too.
        numbers = [
            (launch.grid, {name: x for name, x in launch.params.items() if has_sizes(x)})
            for launch in self.launches
        ]
        self.launches = [replace(x, nbytes=current(x.nbytes)) for x in self.launches]
        self._fill: Callable[[list[int]], Any] = filler(
            (
                [memory.nbytes for memory in self._growing],
                [buffer.shape for buffer in self._ends],
                {place: own for place, own in enumerate(numbers) if own[1]},
                self.checks,
            )
        )
        self._values: list[int] | None = None

    def tables(self, values: list[int]) -> dict[str, NDArray[Any]]:
        """The inputs that it has beside the graph's, for these `values` of its formulas."""
        return {name: make(*fill(values)) for name, (make, fill) in self._tables.items()}

    def resize(self, values: list[int]) -> None:
        if values is self._values:
            return
        has_memory, self._values = self._values is not None, None
        sizes, shapes, numbers, self.checks = self._fill(values)
        for memory, nbytes in zip(self._growing, sizes, strict=True):
            memory.nbytes = nbytes
        for buffer, shape in zip(self._ends, shapes, strict=True):
            buffer.shape = shape
        for place, (grid, params) in numbers.items():
            launch = self.launches[place]
            self.launches[place] = replace(launch, params={**launch.params, **params}, grid=grid)
        fits = (x.allocation and x.nbytes <= x.allocation.nbytes for x in self._growing)
        if has_memory and all(fits):
            for held in self.recordings:
                self.executor.driver.renumber(held.value, numbers)
        else:
            self.recordings, self.compiled = [], self._pipelines
            for memory in self._temporaries:
                memory.allocation = None
            self.allocate(self._pool, holds_values=False)
            self.record()
        self._values = values
