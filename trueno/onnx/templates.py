"""A network that has been walked and fused once, with the sizes that vary as symbols.

For a new shape that meets the conditions of that walk, the sizes are worked out and put into its
steps, and only those are lowered. `core/symbols.py` says why that gives what a new walk would.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from trueno.core.errors import UnsupportedError
from trueno.core.symbols import Formulas, filler, has_sizes
from trueno.graph.op import Array, Tensor
from trueno.onnx.stages import Feeds, Run, Source, Stage
from trueno.onnx.trace import Build, Trace
from trueno.onnx.weights import Weights
from trueno.quant.host import Shape
from trueno.runtime.memory import pool_of
from trueno.runtime.plan import Plan, optimized

#: An input's name, and one of its axes.
Axis = tuple[str, int]


class _SymbolicTrace(Trace):
    """It may read the inputs, but no result: a stage would need real sizes."""

    def __init__(
        self, run: Run, weights: Weights, available: frozenset[str], free: Sequence[Axis]
    ) -> None:
        self.formulas = Formulas(_sizes_at(free, run.feeds))
        self._symbols: dict[Axis, Any] = dict(zip(free, self.formulas.free, strict=True))
        #: The arrays of sizes that the device computes with, each of which is one more input.
        self.sizes: dict[str, Array] = {}
        #: For each cut, the inputs that it has read, and their bytes.
        self.inputs_read: list[dict[str, bytes]] = []
        super().__init__(run, weights, available)

    def shape_of_input(self, name: str) -> Shape:
        sizes = enumerate(super().shape_of_input(name))
        return tuple(self._symbols.get((name, axis), size) for axis, size in sizes)

    def constant(self, value: Any, dtype: str | None = None) -> Tensor:
        if not has_sizes(value):
            return super().constant(value, dtype)
        # No name in a file has this character, since it is no text in UTF-8.
        name, array = f"\udfffsizes {len(self.sizes)}", np.asarray(value, object)
        leaf = self.leaf(array.shape, dtype or ("i64" if "i64" in self.types else "i32"), name)
        self.sizes[name] = self.read[int(leaf)] = array
        return leaf

    def cut(self, wanted: Sequence[Tensor], is_last: bool = False) -> list[Array]:
        names = [x for x in self.sources(wanted) if isinstance(x, str)]
        if len(names) < len(wanted):
            raise UnsupportedError("a shape or a branch depends on a result")
        self.inputs_read.append(_bytes_of(names, self.run.feeds))
        return super().cut(wanted)


class Template:
    def __init__(
        self,
        run: Run,
        weights: Weights,
        available: frozenset[str],
        build: Build,
        free: Sequence[Axis],
    ) -> None:
        self._device, self._free = weights.device, free
        self._signature = self._signature_of(run.feeds)
        trace = _SymbolicTrace(run, weights, available, free)
        sources = trace.sources(build(trace))
        graph = trace.extract([source for source in sources if isinstance(source, int)])
        steps = optimized(self._device.dispatcher_type(self._device), graph.nodes, graph.outputs)
        leaves = [graph.nodes[index] for index in graph.inputs.values()]
        self._fill = filler((sources, leaves, steps, trace.sizes))
        self._formulas, self._inputs_read = trace.formulas, trace.inputs_read
        self._weights = graph.weights
        self.narrowed = trace.narrowed

    def finish(self, run: Run) -> bool:
        """Makes and runs the stages that `run` lacks, if this template holds for its inputs."""
        feeds = run.feeds
        if self._signature_of(feeds) != self._signature or any(x.plan for x, _ in run.done):
            return False
        if any(_bytes_of(read, feeds) != read for read in self._inputs_read):
            return False
        if (values := self._formulas.evaluate(_sizes_at(self._free, feeds))) is None:
            return False
        for read in self._inputs_read[len(run.done) :]:
            run.add(Stage(list(read), is_last=False))
        run.add(self._last_stage(values))
        return True

    def _last_stage(self, values: list[int]) -> Stage:
        sources: list[Source]
        sources, leaves, steps, sizes = self._fill(values)
        plan = Plan(
            self._device.dispatcher_type(self._device),
            leaves,
            {str(leaf.name): place for place, leaf in enumerate(leaves)},
            steps,
            pool=pool_of(self._device),
            holds_values=False,
        )
        return Stage(sources, is_last=True, plan=plan, weights=self._weights, sizes=sizes)

    def _signature_of(self, feeds: Feeds) -> list[object]:
        """All of the inputs' types and shapes but the free sizes."""
        free = set(self._free)
        return [
            (
                name,
                str(x.dtype),
                [None if (name, axis) in free else n for axis, n in enumerate(x.shape)],
            )
            for name, x in feeds.items()
        ]


def _sizes_at(axes: Sequence[Axis], feeds: Feeds) -> list[int]:
    return [feeds[name].shape[axis] for name, axis in axes]


def _bytes_of(names: Collection[str], feeds: Feeds) -> dict[str, bytes]:
    return {name: np.asarray(feeds[name]).tobytes() for name in names}
