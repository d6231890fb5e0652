"""`Program`: a graph that has been lowered, planned and recorded, and only needs replaying."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from trueno.core.errors import InvalidTypeError, InvalidValueError
from trueno.graph.dispatch import walk
from trueno.graph.drawing import Drawing
from trueno.graph.fusion import fuse, prune
from trueno.graph.memory import share_memory
from trueno.graph.node import TensorNode
from trueno.graph.semantics import out_of_range
from trueno.quant.tensor import PLAIN_TYPES, HostTensor
from trueno.runtime.buffer import Buffer
from trueno.runtime.driver import Copy
from trueno.runtime.pipelines import PipelineCache
from trueno.runtime.profile import Profile
from trueno.runtime.recorder import RecordingDispatch
from trueno.runtime.worker import finished

if TYPE_CHECKING:
    from trueno.runtime.device import Device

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


class Program:
    """What `Device.compile` returns. Tasks and threads may run it at the same time."""

    def __init__(
        self,
        dispatcher: RecordingDispatch,
        nodes: Sequence[TensorNode],
        inputs: Mapping[str, int],
        outputs: Mapping[str, int],
        *,
        pipelines: PipelineCache,
        fused: bool,
        bound: Mapping[int, Buffer] | None = None,
    ) -> None:
        """Runs on the device's worker. `bound` gives leaves whose buffers the caller owns."""
        device = dispatcher.device
        self.device: Device = device
        steps = prune(nodes, outputs.values())
        dispatcher._reset()
        values = dispatcher._values
        values.update(bound or {})
        values.update({n.index: dispatcher.storage(n) for n in steps if n.index not in values})
        if fused:
            steps = fuse(steps, outputs.values(), dispatcher.supports_fusion)
        for node in steps:
            if node.size:
                dispatcher._label = node.label
                walk([node], dispatcher, values)

        self._drawing = Drawing.of(steps, outputs)
        self._leaves = {name: nodes[index] for name, index in inputs.items()}
        self._inputs = {name: values[index] for name, index in inputs.items() if index in values}
        self._outputs = {name: values[index] for name, index in outputs.items()}
        self._launches, self._checks = dispatcher._launches, dispatcher._checks
        self._fault = dispatcher._fault
        dispatcher._reset()

        compiled = [pipelines._get(device, launch.kernel) for launch in self._launches]
        self._allocate()
        recording = device._driver.record(self._launches, compiled) if compiled else None
        self._recording = device._ledger.hold(recording)

    @property
    def n_launches(self) -> int:
        return len(self._launches)

    async def run(
        self, inputs: Mapping[str, object] | None = None, *, on_device: bool = False
    ) -> GraphExecResult:
        """Run once, on arrays or `Buffer`s. With `on_device`, the outputs are new `Buffer`s."""
        return await finished(self._run(inputs, on_device))

    def run_sync(
        self, inputs: Mapping[str, object] | None = None, *, on_device: bool = False
    ) -> GraphExecResult:
        return self._run(inputs, on_device).result()

    def profile(self, inputs: Mapping[str, object] | None = None, *, repeats: int = 3) -> Profile:
        """Time each kernel on the device: the fastest of `repeats` runs, after one to warm up.

        Without `inputs` it uses those of the last run, or zeros.
        """
        if repeats < 1:
            raise InvalidValueError(f"repeats must be at least 1, not {repeats}")
        feeds = {} if inputs is None else self._checked(inputs)

        def measure() -> Profile:
            self._start(feeds, ())()
            recording, driver = self._recording.value, self.device._driver
            runs = [driver.time(recording) for _ in range(repeats if self._launches else 0)]
            return Profile.of(
                self.device.info, self._launches, list(map(min, zip(*runs, strict=True)))
            )

        return self.device._worker.call(measure)

    def draw(self) -> Drawing:
        """The graph as it runs: after fusion, without the nodes that no output needs."""
        return self._drawing

    def _allocate(self) -> None:
        kept = [*self._inputs.values(), *self._outputs.values()]
        kept += [self._fault] * bool(self._checks)
        groups = share_memory(
            [
                [b._memory for b in launch.buffers.values() if b._memory.allocation is None]
                for launch in self._launches
            ],
            size=lambda memory: memory.nbytes,
            kept=[piece for b in kept for piece in b._pieces if piece.allocation is None],
        )
        inputs = {piece for buffer in self._inputs.values() for piece in buffer._pieces}
        self.device._allocate(groups, zeroed=inputs)

    def _checked(self, inputs: Mapping[str, object] | None) -> dict[str, HostTensor | Buffer]:
        inputs = {} if inputs is None else inputs
        if not isinstance(inputs, Mapping):
            raise InvalidTypeError(f"inputs must be a dict by name, not {type(inputs).__name__}")
        for problem, names in (
            ("unknown", inputs.keys() - self._leaves.keys()),
            ("missing", self._inputs.keys() - inputs.keys()),
        ):
            if names:
                raise InvalidValueError(
                    f"{problem} input {min(names, key=str)!r}; the graph has {list(self._leaves)}"
                )
        return {
            name: self.device._fitted(f"input {name!r}", self._leaves[name], inputs[name])
            for name in self._inputs
        }

    def _run(self, inputs: Mapping[str, object] | None, on_device: bool) -> Future[GraphExecResult]:
        feeds = self._checked(inputs)
        return self.device._worker.submit(lambda: self._start(feeds, self._outputs, on_device)())

    def _start(
        self,
        feeds: Mapping[str, HostTensor | Buffer],
        names: Collection[str],
        on_device: bool = False,
        before: Sequence[Copy] = (),
    ) -> Callable[[], GraphExecResult]:
        """Submit a run that yields the outputs `names`. The result waits. Both need the worker."""
        started, device = time.perf_counter(), self.device
        wanted = {name: self._outputs[name] for name in names}
        exported = {
            name: device._empty(b.shape, b.dtype) for name, b in wanted.items() if on_device
        }
        after = [c for name, b in exported.items() for c in device._copies(wanted[name], b)]
        for name, data in feeds.items():
            before = [*before, *device._fill(self._inputs[name], data)]
        read = {name: b for name, b in wanted.items() if not on_device and b.dtype in PLAIN_TYPES}
        faults = [self._fault] * bool(self._checks)
        if faults:
            device._driver.write(self._fault._memory.handle, _NO_FAULT)
        wait = device._submit(self._recording.value, before, after, [*faults, *read.values()])
        device._counts["submits"] += bool(self._launches) and device._driver.submits_whole
        device._counts["launches"] += len(self._launches)

        def result() -> GraphExecResult:
            arrays = wait()
            check, value = arrays.pop(0).tolist() if faults else (0, 0)
            if check:
                what, limit = self._checks[check - 1]
                raise out_of_range(what, value, limit)
            found = exported | dict(zip(read, arrays, strict=True))
            outputs = {n: found[n] if n in found else device._read(b) for n, b in wanted.items()}
            return GraphExecResult(outputs, self.n_launches, (time.perf_counter() - started) * 1e6)

        return result

    def __repr__(self) -> str:
        return (
            f"Program({self.n_launches} launches, inputs={list(self._leaves)}, "
            f"outputs={list(self._outputs)}, on {self.device.info})"
        )

    def _repr_markdown_(self) -> str:
        return self.draw()._repr_markdown_()


class Plan:
    """What front ends use of a program."""

    def __init__(self, program: Program) -> None:
        self.start, self.outputs = program._start, program._outputs


def plan_of(program: Program) -> Plan:
    return Plan(program)
