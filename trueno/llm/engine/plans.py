"""What the runners of decoders, draft heads and encoders share."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from trueno.core.numbers import ceil_div
from trueno.graph.builder import ComputeGraph
from trueno.graph.methods.base import graph_of
from trueno.llm.engine.pages import pages_for
from trueno.runtime.buffer import Buffer
from trueno.runtime.carried import Carried
from trueno.runtime.device import Device
from trueno.runtime.executor import executor_of
from trueno.runtime.memory import ScratchPool
from trueno.runtime.plan import GraphExecResult, Plan
from trueno.runtime.split import SplitPlan, Visit

StepPlan: TypeAlias = Plan | SplitPlan


class StepShape(NamedTuple):
    """What tells one plan from another. The counts are powers of two."""

    rows: int
    #: The most draws, and so the most chunks. None if each row is a chunk, and is followed by one.
    draws: int | None = None
    keeps_logits: bool = False
    #: Whether the recurrent state can be cut back afterwards.
    has_rollback: bool = False
    #: Whether it takes a tower's rows, and a place for each token.
    has_pictures: bool = False

    @property
    def chunks(self) -> int:
        return self.draws or self.rows


class PlanSizes(NamedTuple):
    """What all plans of a model have room for. Each doubles when a step needs more."""

    #: The tokens of the longest sequence.
    reach: int
    #: The tokens that have a penalty or a bias, on average over a step's sequences.
    edits_per_row: int

    @property
    def pages(self) -> int:
        return pages_for(self.reach)


class Planner:
    """Makes the plans of one model. They never run at once, so they share their temporaries."""

    def __init__(
        self,
        devices: Sequence[Device],
        visits: Mapping[Buffer, Visit] | None = None,
        visiting_rows: int = 0,
    ) -> None:
        """`visits` apply to steps of `visiting_rows` or more."""
        self._first, self.is_split = devices[0], len(devices) > 1
        self._pools = {device: ScratchPool() for device in devices}
        self._visits, self._visiting_rows = visits, visiting_rows

    def plan(self, g: ComputeGraph, rows: int = 0, products: int = 0) -> StepPlan:
        """A run of many `products` is several submits, so that none trips a watchdog."""
        if not self.is_split:
            return self.plan_on_first(g, products)
        visits = self._visits if rows >= self._visiting_rows else None
        worker = executor_of(self._first).worker
        return worker.call(SplitPlan, g, self._first, self._pools, products, visits)

    def plan_on_first(self, g: ComputeGraph, products: int, fewest_submits: int = 1) -> Plan:
        first, executor = self._first, executor_of(self._first)
        submits = max(ceil_div(products, executor.limits.products_per_submit), fewest_submits, 1)
        make, built = partial(Plan, submits=submits, pool=self._pools[first]), graph_of(g)
        dispatcher = first.dispatcher_type(first)
        return executor.worker.call(make, dispatcher, g.nodes, built.inputs, built.outputs)


def start_plan(
    plan: StepPlan, feeds: Mapping[str, Any], names: Collection[str], carried: Mapping[str, Carried]
) -> Callable[[], GraphExecResult]:
    """`plan.start`, with rows of earlier results for some inputs. It skips feeds of no use."""
    feeds = {name: feed for name, feed in feeds.items() if name in plan.inputs}
    if isinstance(plan, SplitPlan):
        return plan.start(feeds, names, carried=carried)
    copies = [copy for name, rows in carried.items() for copy in rows.copies_to(plan.inputs[name])]
    return plan.start(feeds, names, before=copies)


def padded(values: Sequence[int], length: int, filler: int) -> NDArray[np.int32]:
    return np.array([*values, *[filler] * (length - len(values))], np.int32)
