"""`SplitPlan`: one graph whose weights and state lie on several devices.

Each segment of it is a `Plan` on one device. A value that another device needs comes back with its
segment's submit, and is fed to the next. A value that is needed later on the same device stays.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from trueno.core.numbers import ceil_div
from trueno.graph.builder import ComputeGraph
from trueno.graph.methods.base import graph_of
from trueno.graph.node import TensorNode
from trueno.graph.passes.cut import Segment, cut
from trueno.graph.passes.memory import share_memory
from trueno.quant.formats import element_type
from trueno.quant.tensor import HostTensor
from trueno.runtime.buffer import Buffer, unallocated
from trueno.runtime.carried import Carried
from trueno.runtime.device import Device
from trueno.runtime.executor import executor_of
from trueno.runtime.memory import ScratchPool
from trueno.runtime.plan import GraphExecResult, Plan

#: Waits for a segment's run. It may be called again.
_Outcome = Callable[[], GraphExecResult]


class Visit(NamedTuple):
    """Weights that lie on a slow device, and are written to a fast one for each run."""

    device: Device
    #: Those with the same turn are there together, and the next take their memory.
    turn: int
    #: Writes them to a buffer of `device`, on its worker.
    write: Callable[[Buffer], None]


class _Place(NamedTuple):
    device: Device
    turn: int | None = None


@dataclass
class _Stage:
    """A segment's plan, and what is written to its device before it runs."""

    plan: Plan
    #: The graph's inputs, of which this is the first reader on its device.
    inputs: dict[str, Buffer] = field(default_factory=dict)
    #: Visiting weights, and other buffers of another device, each with the function that fills it.
    fetched: list[tuple[Buffer, Callable[[Buffer], None]]] = field(default_factory=list)
    #: What stages on other devices make, each with that stage's number and its name there.
    received: list[tuple[Buffer, int, str]] = field(default_factory=list)
    #: The outputs of `plan` that other devices receive.
    sent: set[str] = field(default_factory=set)


class SplitPlan:
    """It acts as a `Plan` does. It is used on one device's worker, which drives the others."""

    def __init__(
        self,
        g: ComputeGraph,
        default: Device,
        pools: Mapping[Device, ScratchPool],
        products: int = 0,
        visits: Mapping[Buffer, Visit] | None = None,
    ) -> None:
        """`products` is about how many multiply-adds a run has, for the devices' watchdogs."""
        graph, self._visits = graph_of(g), visits or {}
        self._input_names = {index: name for name, index in graph.inputs.items()}
        self._stages: list[_Stage] = []
        #: Where each value of the graph is to be found, and the stage that makes it.
        self._buffers: dict[tuple[Device, int], Buffer] = {}
        self._makers: dict[int, int] = {}

        segments = cut(g.nodes, graph.outputs, self._place_of, _Place(default))
        nodes = sum(len(segment.nodes) for segment in segments)
        for segment in segments:
            share = products * len(segment.nodes) // nodes
            executor_of(segment.place.device).worker.call(self._add_stage, segment, share)

        self._outputs = {name: (self._makers[i], str(i)) for name, i in graph.outputs.items()}
        self.outputs = {
            name: self._stages[number].plan.outputs[own]
            for name, (number, own) in self._outputs.items()
        }
        self.inputs = {name: x for stage in self._stages for name, x in stage.inputs.items()}
        self.launches = [launch for stage in self._stages for launch in stage.plan.launches]
        for device in dict.fromkeys(segment.place.device for segment in segments):
            executor_of(device).worker.call(self._finish, device, pools[device])

    @property
    def crossings(self) -> int:
        """How often a run copies values from one device to another."""
        return sum(bool(stage.received) for stage in self._stages)

    def start(
        self,
        feeds: Mapping[str, HostTensor | Buffer],
        names: Collection[str],
        *,
        carried: Mapping[str, Carried] | None = None,
    ) -> Callable[[], GraphExecResult]:
        """Run all stages but for waiting on the last ones. The result waits for those.

        So the next run's first device is at work while this run's last one still is.
        """
        started, outcomes = time.perf_counter(), list[_Outcome]()
        arrays = {name: _on_host(data) for name, data in feeds.items()}
        for name, rows in (carried or {}).items():
            if rows.moves:
                unfed = np.zeros(self.inputs[name].shape, element_type(rows.source.dtype).numpy)
                arrays[name] = rows.written_over(arrays.get(name, unfed))
        wanted = defaultdict(set, {n: set(stage.sent) for n, stage in enumerate(self._stages)})
        for number, own in map(self._outputs.__getitem__, names):
            wanted[number].add(own)
        try:
            for number, stage in enumerate(self._stages):
                outcomes.append(self._start_stage(stage, arrays, wanted[number], outcomes))
        except BaseException:
            _wait_for_all(outcomes)
            raise

        def result() -> GraphExecResult:
            _wait_for_all(outcomes)
            results = [outcome() for outcome in outcomes]
            places = {name: self._outputs[name] for name in names}
            outputs = {name: results[n].outputs[own] for name, (n, own) in places.items()}
            elapsed = time.perf_counter() - started
            return GraphExecResult(outputs, len(self.launches), elapsed * 1e6)

        return result

    def _start_stage(
        self,
        stage: _Stage,
        feeds: Mapping[str, HostTensor],
        names: Collection[str],
        earlier: Sequence[_Outcome],
    ) -> _Outcome:
        executor = stage.plan.executor
        # Before any wait, so that packing these goes on while the earlier stages run.
        for buffer, write in stage.fetched:
            executor.worker.call(write, buffer)
        writes = [(x, feeds[name]) for name, x in stage.inputs.items() if name in feeds]
        writes += [(x, earlier[number]().outputs[own]) for x, number, own in stage.received]

        def submit() -> Callable[[], GraphExecResult]:
            for buffer, values in writes:
                executor.fill(buffer, values)
            return stage.plan.start({}, names)

        if not executor.worker.is_current:
            # This thread would only wait for a CPU, unless it has weights to prepare meanwhile.
            is_waited_for = not (executor.driver.queues or self._visits)
            hand_over = executor.worker.submit_here if is_waited_for else executor.worker.submit
            return hand_over(lambda: submit()()).result
        # This thread must go on to the next stage, and so waits only when the outcome is needed.
        waited = cache(partial(executor.worker.submit, submit()))
        return lambda: waited().result()

    def _place_of(self, leaf: TensorNode) -> _Place | None:
        if not isinstance(leaf.value, Buffer):
            return None
        if visit := self._visits.get(leaf.value):
            return _Place(visit.device, visit.turn)
        return _Place(leaf.value.device)

    def _add_stage(self, segment: Segment[_Place], products: int) -> None:
        device = segment.place.device
        executor = executor_of(device)
        inputs, received, bound = {}, [], {}
        fetched: list[tuple[Buffer, Callable[[Buffer], None]]] = []
        for index, own in segment.takes.items():
            leaf = segment.nodes[own]
            if isinstance(leaf.value, Buffer):
                if leaf.value.device is not device:
                    bound[own] = executor.describe(leaf.shape, leaf.dtype)
                    visit = self._visits.get(leaf.value)
                    write = visit.write if visit else partial(_copy, leaf.value)
                    fetched.append((bound[own], write))
            elif (device, index) in self._buffers:
                bound[own] = self._buffers[device, index]
            elif index in self._input_names:
                bound[own] = executor.empty(leaf.shape, leaf.dtype, zeroed=True)
                inputs[self._input_names[index]] = self._buffers[device, index] = bound[own]
            elif index in self._makers:
                bound[own] = executor.describe(leaf.shape, leaf.dtype)
                self._buffers[device, index] = bound[own]
                received.append((bound[own], self._makers[index], str(index)))
                self._stages[self._makers[index]].sent.add(str(index))

        outputs = {str(index): own for index, own in segment.gives.items()}
        submits = max(ceil_div(products, executor.limits.products_per_submit), 1)
        dispatcher = device.dispatcher_type(device)
        plan = Plan(
            dispatcher, segment.nodes, {}, outputs, bound=bound, submits=submits, deferred=True
        )
        for index in segment.gives:
            self._buffers[device, index] = plan.outputs[str(index)]
            self._makers[index] = len(self._stages)
        self._stages.append(_Stage(plan, inputs, fetched, received))

    def _finish(self, device: Device, pool: ScratchPool) -> None:
        """The stages on a device share memory as the launches of one plan do."""
        stages = [stage for stage in self._stages if stage.plan.device is device]
        uses: list[Collection[Buffer]] = []
        kept = [buffer for buffer in self.outputs.values() if buffer.device is device]
        for stage in stages:
            written = [buffer for buffer, _ in stage.fetched]
            uses.append(written + [buffer for buffer, _, _ in stage.received])
            uses += [launch.buffers.values() for launch in stage.plan.launches]
            uses.append(stage.plan.outputs.values())
            kept += stage.plan.faults
        apart = dict.fromkeys(unallocated(kept))
        groups = share_memory([*map(unallocated, uses)], lambda memory: memory.nbytes, apart)
        temporaries = [group for group in groups if group[0] not in apart]
        pool.lend(temporaries)
        executor_of(device).allocate([x for x in groups if x[0].allocation is None], zeroed=())
        pool.take_in(temporaries)
        for stage in stages:
            stage.plan.record()


def _on_host(data: HostTensor | Buffer) -> Any:
    return data.read_sync() if isinstance(data, Buffer) else data


def _copy(source: Buffer, target: Buffer) -> None:
    executor_of(target.device).fill(target, source.read_sync())


def _wait_for_all(outcomes: Sequence[_Outcome]) -> None:
    """Even if one has failed, since a driver holds memory for a run until it is waited for."""
    for outcome in outcomes:
        with suppress(Exception):
            outcome()
