"""A network that has been walked and fused once, with the sizes that vary as symbols.

For a new shape that meets the conditions of that walk, the sizes are worked out and put into its
steps, and only those are lowered. Where the device allows, they are lowered with symbols too.
`core/symbols.py` says why that gives what a new walk would.
"""

import logging
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from trueno.core.errors import UnsupportedError
from trueno.core.symbols import Formulas, filler, has_sizes
from trueno.graph.op import Array, Tensor
from trueno.onnx.stages import Feeds, Run, Stage
from trueno.onnx.trace import Build, Trace
from trueno.onnx.weights import Weights
from trueno.quant.host import Shape
from trueno.runtime.executor import executor_of
from trueno.runtime.memory import pool_of
from trueno.runtime.plan import Plan, optimized
from trueno.runtime.resizable import ResizablePlan

#: An input's name, and one of its axes.
Axis = tuple[str, int]
#: Kernels are chosen by size, so a template needs a few. Beyond these, each shape is lowered anew.
_MOST_RESIZABLE_PLANS = 16

_log = logging.getLogger(__name__)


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
        self._fill_ends = filler((sources, trace.sizes))
        self._fill_steps = filler((leaves, steps))
        #: The one that was used last is first.
        self._plans: list[ResizablePlan] = []
        self._tries_left = _MOST_RESIZABLE_PLANS if executor_of(self._device).driver.resizes else 0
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
        free = _sizes_at(self._free, feeds)
        if (values := self._formulas.evaluate(free)) is None:
            return False
        for read in self._inputs_read[len(run.done) :]:
            run.add(Stage(list(read), is_last=False))
        run.add(self._last_stage(free, values))
        return True

    def _last_stage(self, free: list[int], values: list[int]) -> Stage:
        sources, sizes = self._fill_ends(values)
        stage = Stage(sources, is_last=True, weights=self._weights, sizes=sizes)
        if resizable := self._resizable_plan(free):
            stage.plan, stage.values = plan, own_values = resizable
            stage.sizes = sizes | plan.tables(own_values)
            return stage
        leaves, steps = self._fill_steps(values)
        stage.plan = Plan(
            self._device.dispatcher_type(self._device),
            leaves,
            {str(leaf.name): place for place, leaf in enumerate(leaves)},
            steps,
            pool=pool_of(self._device),
            holds_values=False,
        )
        return stage

    def _resizable_plan(self, free: list[int]) -> tuple[ResizablePlan, list[int]] | None:
        """One that takes these sizes, and the values of its formulas for them."""
        for plan in self._plans:
            if values := plan.formulas.evaluate(free):
                self._plans.remove(plan)
                self._plans.insert(0, plan)
                return plan, values
        if not self._tries_left:
            return None
        self._tries_left -= 1
        formulas, dispatcher = Formulas(free, is_printed=True), self._device.dispatcher_type
        try:
            leaves, steps = self._fill_steps(self._formulas.evaluate(formulas.merged_free()) or [])
            plan = ResizablePlan(
                dispatcher(self._device), formulas, leaves, steps, pool_of(self._device)
            )
        except Exception:
            # Not all code takes symbols. If the fault is the model's, a plain plan meets it too.
            _log.debug("the network cannot be lowered with symbols for its sizes", exc_info=True)
            self._tries_left = 0
            return None
        finally:
            formulas.is_closed = True
        self._plans.insert(0, plan)
        return self._resizable_plan(free)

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
