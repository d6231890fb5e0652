"""A model on a device: a plan for each shape of step, and the inputs that make it that step."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueno.core.progress import progress
from trueno.graph.builder import ComputeGraph
from trueno.graph.cache import PADDING
from trueno.graph.methods.base import graph_of
from trueno.llm.engine.draws import Draws, add_draws, sampling_feeds, wanted_outputs
from trueno.llm.engine.scheduler import Bounds, Step, bucket
from trueno.llm.engine.sizes import submits_for
from trueno.llm.engine.states import States
from trueno.llm.models.network import Network
from trueno.runtime.buffer import Buffer, memory_of
from trueno.runtime.driver import Copy
from trueno.runtime.executor import executor_of
from trueno.runtime.memory import ScratchPool
from trueno.runtime.plan import Plan

#: Draws cost a pass of the output matrix each, so few are not padded to many.
_WIDTHS = (1, 8, 64)
_TOKEN_BYTES = 4


class Shape(NamedTuple):
    """All that a plan fixes. The counts are powers of two."""

    rows: int
    #: Of a ragged step: the most runs, and rows that end in a draw. None if every run is one row.
    width: int | None = None
    keeps_logits: bool = False


class Steps:
    def __init__(
        self, network: Network, weights: dict[str, Buffer], states: States, bounds: Bounds
    ) -> None:
        self.device, self.room, self.network = states.device, states.room, network
        self.weights, self._states, self._bounds = weights, states, bounds
        self._executor, self._scratch = executor_of(self.device), ScratchPool()
        self._plans: dict[Shape, Plan] = {}
        #: Those of the step that was started last.
        self._picks: Buffer | None = None

    def start(self, step: Step, if_slow: Callable[[], None] = lambda: None) -> Callable[[], Draws]:
        """Queue a step. The result waits for it; call that once.

        If this must compile the step or run it, `if_slow` comes first. That may end its requests.
        """
        shape = self.shape_of(step)
        feeds = self._feeds(shape, step)
        if shape not in self._plans or not self._executor.driver.queues:
            if_slow()
        return self._start(shape, step, feeds)

    def shape_of(self, step: Step) -> Shape:
        rows = bucket(step.rows)
        width = None if step.rows == len(step.runs) else self._width(rows, step.pick_rows)
        return Shape(rows, width, any(run.request.sampler is None for run in step.runs))

    def warm(self, shown: bool) -> None:
        """Build every plan that generating can need, and have each kernel run once."""
        shapes, seen = sorted(self._shapes(), key=lambda shape: shape.rows), set[object]()
        with progress("Compiling", 2 * len(shapes), "steps", shown) as advance:
            # The others then fit in the temporaries of the largest.
            for shape in reversed(shapes):
                self.plan(shape)
                advance(1)
            # Some drivers compile a kernel when it first runs. A step of padding changes nothing.
            for shape in shapes:
                kernels = {launch.kernel for launch in self.plan(shape).launches}
                if kernels - seen:
                    self._start(shape, Step(), self._feeds(shape, Step()))()
                seen |= kernels
                advance(1)

    def close(self) -> None:
        self._states.close()
        self.weights, self._plans, self._picks = {}, {}, None

    def plan(self, shape: Shape) -> Plan:
        if shape not in self._plans:
            g, limit = self._graph(shape), self._executor.limits.products_per_submit
            built, submits = graph_of(g), submits_for(shape.rows, self.network, limit)
            parts = self.device.dispatcher_type(self.device), g.nodes, built.inputs, built.outputs
            make = partial(Plan, *parts, submits=submits, pool=self._scratch)
            self._plans[shape] = self._executor.worker.call(make)
        return self._plans[shape]

    def _width(self, rows: int, pick_rows: int) -> int:
        widths = (width for width in _WIDTHS if width >= pick_rows)
        return min(next(widths, rows), rows, self._bounds.picks)

    def _shapes(self) -> Iterator[Shape]:
        for rows in (1 << power for power in range(self._bounds.rows.bit_length())):
            if rows <= bucket(self._bounds.sequences):
                yield Shape(rows)
            if rows > 1:
                counts = (*_WIDTHS, self._bounds.picks)
                yield from {Shape(rows, self._width(rows, count)) for count in counts}

    def _graph(self, shape: Shape) -> ComputeGraph:
        g, width = ComputeGraph(), shape.width or shape.rows
        tokens, positions = (g.input(name, shape.rows, "i32") for name in ("tokens", "positions"))
        starts = last = None
        if shape.width:
            starts, last = g.input("starts", width + 1, "i32"), g.input("last", width, "i32")
        views = self._states.views(g, positions, width, starts)
        wanted = None if shape.keeps_logits else last
        logits = self.network.forward(g, self.weights, tokens, positions, views, wanted)
        if shape.keeps_logits:
            g.output("logits", logits)
            logits = logits if last is None else g.get_rows(logits, last)
        add_draws(g, logits, tokens, self.room.context)
        return g

    def _feeds(self, shape: Shape, step: Step) -> dict[str, Any]:
        runs = step.runs
        positions = [position for run in runs for position in range(run.position, run.end)]
        feeds: dict[str, Any] = {
            "tokens": _padded([token for run in runs for token in run.tokens], shape.rows, 0),
            "positions": _padded(positions, shape.rows, PADDING),
            **sampling_feeds(step, shape.width or shape.rows, self.network.vocab_size),
            **self._states.feeds(step),
        }
        if shape.width:
            last = [r.row + len(r.tokens) + i for r in runs for i in range(-max(r.picks, 1), 0)]
            feeds["starts"] = _padded([run.row for run in runs], shape.width + 1, step.rows)
            feeds["last"] = _padded(last, shape.width, 0)
        return feeds

    def _start(self, shape: Shape, step: Step, feeds: dict[str, Any]) -> Callable[[], Draws]:
        worker, plan = self._executor.worker, self.plan(shape)
        copies = self._unread_tokens(step, plan.inputs["tokens"])
        wait = worker.call(plan.start, feeds, wanted_outputs(step), False, copies)
        self._picks = plan.outputs["picks"]
        return lambda: Draws(worker.call(wait).outputs)

    def _unread_tokens(self, step: Step, tokens: Buffer) -> list[Copy]:
        """They go from the last step's picks to this step's rows without leaving the device."""
        copies: list[Copy] = []
        ends = None
        for run in step.runs:
            if run.follows is None or self._picks is None:
                continue
            if ends == (run.follows, run.row):
                copies[-1] = replace(copies[-1], nbytes=copies[-1].nbytes + _TOKEN_BYTES)
            else:
                source, target = memory_of(self._picks).handle, memory_of(tokens).handle
                offsets = run.follows * _TOKEN_BYTES, run.row * _TOKEN_BYTES
                copies.append(Copy(source, target, _TOKEN_BYTES, *offsets))
            ends = run.follows + 1, run.row + 1
        return copies


def _padded(values: list[int], length: int, filler: int) -> NDArray[np.int32]:
    return np.array(values + [filler] * (length - len(values)), np.int32)
