"""`Plan`: a graph that has been lowered, given memory and recorded, and only needs replaying."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from trueno.core.errors import InvalidTypeError, InvalidValueError
from trueno.graph.dispatch import may_fuse, walk
from trueno.graph.drawing import Drawing
from trueno.graph.node import TensorNode
from trueno.graph.passes import optimize
from trueno.graph.passes.memory import share_memory
from trueno.graph.passes.steps import Steps, results_of
from trueno.graph.rules import out_of_range
from trueno.quant.formats import is_packed
from trueno.quant.tensor import HostTensor
from trueno.runtime.buffer import Buffer, memory_of, unallocated
from trueno.runtime.dispatch import RecordingDispatch, recording
from trueno.runtime.driver import Copy
from trueno.runtime.element_types import check_types
from trueno.runtime.executor import executor_of
from trueno.runtime.memory import ScratchPool, room_to_grow
from trueno.runtime.pipelines import PipelineCache
from trueno.runtime.profile import Profile
from trueno.runtime.stand_ins import StandIns

_NO_FAULT = np.zeros(8, np.uint8)


@dataclass(frozen=True, repr=False)
class GraphExecResult:
    #: NumPy arrays by name, or `Buffer`s from a run with `on_device=True`.
    outputs: dict[str, Any]
    n_launches: int
    #: From the copy of the inputs to the arrival of the outputs, on the host's clock.
    elapsed_us: float

    def __repr__(self) -> str:
        shapes = {name: value.shape for name, value in self.outputs.items()}
        return f"GraphExecResult({shapes}, {self.n_launches} launches, {self.elapsed_us:.0f} us)"


def optimized(
    dispatcher: RecordingDispatch,
    nodes: Sequence[TensorNode],
    outputs: Mapping[str, int],
    fused: bool = True,
) -> Steps:
    """The steps that `dispatcher` is to lower."""
    fuses = fused and executor_of(dispatcher.device).config.fuse
    with recording(dispatcher):
        fusable = partial(may_fuse, dispatcher) if fuses else None
        steps = optimize(nodes, outputs, dispatcher.supports, fusable)
    check_types(dispatcher.device, steps.nodes)
    return steps


class Plan:
    """What every front end runs. It is made and used on the device's worker."""

    def __init__(
        self,
        dispatcher: RecordingDispatch,
        nodes: Sequence[TensorNode],
        inputs: Mapping[str, int],
        outputs: Mapping[str, int] | Steps,
        *,
        pipelines: PipelineCache | None = None,
        fused: bool = True,
        bound: Mapping[int, Buffer] | None = None,
        submits: int = 1,
        pool: ScratchPool | None = None,
        deferred: bool = False,
        holds_values: bool = True,
    ) -> None:
        """`bound` gives leaves whose buffers the caller owns. `submits` cuts a run into that many,
        to stay clear of a watchdog. Plans that have one `pool` share their temporaries.

        Unless it `holds_values` between runs, its inputs and outputs are temporaries too. Then
        each run must feed every input, and take its outputs away before another plan runs.

        In place of `outputs` it takes steps that are `optimized` already. Of `nodes`, it then
        needs only the inputs.

        The caller of a `deferred` plan gives its buffers their memory, and then calls `record`.
        """
        self.device = dispatcher.device
        executor = self.executor = executor_of(self.device)
        steps = (
            outputs if isinstance(outputs, Steps) else optimized(dispatcher, nodes, outputs, fused)
        )
        with recording(dispatcher) as recorder:
            values = recorder.values
            values.update(bound or {})
            for node in (*steps.nodes, *steps.absorbed):
                if node.index not in values:
                    values[node.index] = dispatcher.storage(node)
            for node in steps.nodes:
                if any(values[index].size for index in results_of(node)):
                    recorder.label = node.label
                    walk([node], dispatcher, values)

        self.drawing = Drawing.of(steps.nodes, steps.outputs)
        self.leaves = {name: nodes[index] for name, index in inputs.items()}
        self.inputs = {
            name: values[x.index] for name, x in self.leaves.items() if x.index in values
        }
        self.outputs = {name: values[index] for name, index in steps.outputs.items()}
        self.launches, self.checks = recorder.launches, recorder.checks
        self.open_tables = recorder.open_tables
        self.faults = [recorder.fault] * bool(self.checks)

        kernels = executor.pipelines if pipelines is None else pipelines
        self.compiled = [executor.pipeline(launch.kernel, kernels) for launch in self.launches]
        self._submits = submits
        ends = (
            [] if holds_values or submits > 1 else [*self.inputs.values(), *self.outputs.values()]
        )
        self._stand_ins = StandIns(executor.driver, ends)
        if not deferred:
            self.allocate(pool, holds_values)
            self.record()

    def record(self) -> None:
        """The last step of making a plan, for which all its buffers must have their memory."""
        executor, compiled, submits = self.executor, self.compiled, self._submits
        cuts = sorted({len(compiled) * n // submits for n in range(submits + 1)})
        self.recordings = [
            executor.ledger.hold(executor.driver.record(self.launches[a:b], compiled[a:b]))
            for a, b in pairwise(cuts)
        ]
        self.compiled = []  # The recordings hold them now, and are released on the worker.

    def checked(self, inputs: Mapping[str, object] | None) -> dict[str, HostTensor | Buffer]:
        """A user's inputs as feeds. This needs no worker."""
        inputs = {} if inputs is None else inputs
        if not isinstance(inputs, Mapping):
            raise InvalidTypeError(f"inputs must be a dict by name, not {type(inputs).__name__}")
        for problem, names in (
            ("unknown", inputs.keys() - self.leaves.keys()),
            ("missing", self.inputs.keys() - inputs.keys()),
        ):
            if names:
                raise InvalidValueError(
                    f"{problem} input {min(names, key=str)!r}; the graph has {list(self.leaves)}"
                )
        return {
            name: self.executor.fitted(f"input {name!r}", self.leaves[name], inputs[name])
            for name in self.inputs
        }

    def start(
        self,
        feeds: Mapping[str, HostTensor | Buffer],
        names: Collection[str],
        on_device: bool = False,
        before: Sequence[Copy] = (),
        into: Mapping[str, Buffer] | None = None,
        part: int | None = None,
    ) -> Callable[[], GraphExecResult]:
        """Submit a run that yields the outputs `names`. The result waits for it.

        Inputs that are not fed keep their values. The copies `before` follow the feeds.
        An output that `into` names is copied to that buffer, and is not read back.
        `part` submits only that one of the `recordings`. Feed the first, and read from the last.
        """
        started, executor = time.perf_counter(), self.executor
        wanted = {name: self.outputs[name] for name in names}
        exported = {n: executor.empty(b.shape, b.dtype) for n, b in wanted.items() if on_device}
        after = [c for name, b in exported.items() for c in executor.copies(wanted[name], b)]
        into = into or {}
        handed_over = [c for name, b in into.items() for c in executor.copies(wanted[name], b)]
        if not self.faults:  # Otherwise they wait, so that a run that fails changes nothing.
            after, handed_over = after + handed_over, []
        exported.update(into)
        fills, stand_ins = [], []
        for name, data in feeds.items():
            buffer = self.inputs[name]
            if (array := self._stand_ins.for_input(buffer, data)) is None:
                fills += executor.fill(buffer, data)
            else:
                stand_ins.append((memory_of(buffer).handle, array))
        before = [*fills, *before]
        read = {
            name: b for name, b in wanted.items() if not (name in exported or is_packed(b.dtype))
        }
        for fault in self.faults:
            executor.driver.write(memory_of(fault).handle, _NO_FAULT)
        recordings = self.recordings if part is None else [self.recordings[part]]
        *earlier, last = [held.value for held in recordings] or [None]
        for buffer in read.values():
            if (array := self._stand_ins.for_output(buffer)) is not None:
                stand_ins.append((memory_of(buffer).handle, array))
        executor.driver.use_stand_ins(stand_ins)
        waits = [executor.submit(x, () if n else before, (), ()) for n, x in enumerate(earlier)]
        reads = [*self.faults, *read.values()]
        waits.append(executor.submit(last, () if earlier else before, after, reads))
        executor.counts["submits"] += len(recordings) * executor.driver.submits_whole
        executor.counts["launches"] += 0 if part else len(self.launches)

        def result() -> GraphExecResult:
            *_, arrays = (wait() for wait in waits)
            check, value = arrays.pop(0).tolist() if self.faults else (0, 0)
            if check:
                what, limit = self.checks[check - 1]
                raise out_of_range(what, value, limit)
            if handed_over:
                executor.submit(None, (), handed_over, ())()
            found = exported | dict(zip(read, arrays, strict=True))
            outputs = {n: found[n] if n in found else executor.read(b) for n, b in wanted.items()}
            elapsed = time.perf_counter() - started
            return GraphExecResult(outputs, len(self.launches), elapsed * 1e6)

        return result

    def profile(self, feeds: Mapping[str, HostTensor | Buffer], repeats: int) -> Profile:
        self.start(feeds, ())()
        driver = self.executor.driver
        runs = [
            [seconds for held in self.recordings for seconds in driver.time(held.value)]
            for _ in range(repeats)
        ]
        return Profile.of(driver.info, self.launches, list(map(min, zip(*runs, strict=True))))

    def allocate(self, pool: ScratchPool | None, holds_values: bool) -> None:
        kept = dict.fromkeys(
            unallocated([*self.inputs.values(), *self.outputs.values(), *self.faults])
        )
        groups = share_memory(
            [unallocated(launch.buffers.values()) for launch in self.launches],
            size=lambda memory: memory.nbytes,
            kept=kept,
        )
        temporaries = [group for group in groups if not (holds_values and group[0] in kept)]
        if pool is not None:
            pool.lend(temporaries)
        lacking = [group for group in groups if group[0].allocation is None]
        if not holds_values:
            limit = self.executor.limits.binding_bytes
            lacking = [[*group, room_to_grow(group, limit)] for group in lacking]
        self.executor.allocate(lacking, zeroed=set(unallocated(self.inputs.values())))
        if pool is not None:
            pool.take_in(temporaries)
