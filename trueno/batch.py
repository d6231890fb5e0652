"""`GpuCommandBatch`: ops queued on the host, then run in one submit."""

from collections.abc import Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, cast

from numpy.typing import NDArray

from trueno.backends.selection import given_or_default
from trueno.core.errors import InvalidTypeError, InvalidValueError, StateError
from trueno.graph.drawing import Drawing
from trueno.graph.graph import Graph
from trueno.graph.handle import NodeId
from trueno.graph.methods import OpMethods
from trueno.graph.methods.base import graph_of
from trueno.graph.node import TensorNode, runs
from trueno.graph.op import Op
from trueno.graph.ops.custom import Custom
from trueno.quant.tensor import HostTensor, dtype_of, host_tensor
from trueno.runtime.buffer import Buffer
from trueno.runtime.device import Device
from trueno.runtime.dispatch import check_language
from trueno.runtime.executor import Executor, executor_of
from trueno.runtime.pipelines import PipelineCache
from trueno.runtime.plan import Plan
from trueno.runtime.profile import Profile
from trueno.runtime.program import Program
from trueno.runtime.worker import finished


class BufferId(NodeId):
    """The handle of a tensor in one batch. It acts as an array, and queues ops."""

    noun = "buffer ID"


class GpuCommandBatch(OpMethods[BufferId]):
    """Queue ops, `execute` them together, and `read` the results. It runs on every backend."""

    def __init__(self, device: Device | None = None) -> None:
        self.device = given_or_default(device, prefers_native=False)
        self._executor = executor_of(self.device)
        super().__init__(Graph(BufferId, admit=partial(_admit, self._executor)))
        self._unsent: dict[int, HostTensor | Buffer] = {}
        # The rest belongs to the device's worker.
        self._uploads: dict[int, Buffer] = {}
        self._plan: Plan | None = None
        self._compiled_for: object = None
        self._executed_nodes = 0

    @property
    def num_operations(self) -> int:
        """The ops that are queued."""
        return sum(map(runs, graph_of(self).nodes))

    @property
    def num_buffers(self) -> int:
        """The tensors: uploads, constants and results."""
        return len(graph_of(self).nodes)

    def upload(self, data: object, dtype: str | None = None) -> BufferId:
        """Copy anything array-like now, as f32 unless told. Packed weights stay packed."""
        tensor = host_tensor(data, dtype)
        self._executor.describe(tensor.shape, dtype_of(tensor))  # Refuses what can never fit.
        leaf = graph_of(self).leaf(tensor.shape, dtype_of(tensor), name="upload")
        self._unsent[int(leaf)] = tensor
        return cast(BufferId, leaf)

    def import_buffer(self, buffer: Buffer) -> BufferId:
        """Use a tensor that is on the device already. Nothing is copied."""
        return cast(BufferId, graph_of(self).constant(self._executor.check_owns(buffer)))

    def write(self, target: BufferId, data: object) -> None:
        """Give an uploaded tensor new values, of the same shape, for the next `execute`."""
        node = graph_of(self).node(target)
        if not _is_upload(node):
            kind = "an imported Buffer" if node.is_leaf else f"the result of {node.label}"
            raise InvalidValueError(f"write: takes an id from upload(), not {kind}")
        self._unsent[node.index] = self._executor.fitted("write: the buffer", node, data)

    async def execute(self, outputs: Iterable[BufferId] | None = None) -> None:
        """Run everything in one submit, and return when it is done. A second call replays.

        With `outputs`, no other result stays readable, so ops fuse and share memory.
        """
        await finished(self._execute(self._executor.pipelines, outputs))

    def execute_sync(self, outputs: Iterable[BufferId] | None = None) -> None:
        self._execute(self._executor.pipelines, outputs).result()

    async def execute_with_cache(
        self, cache: PipelineCache, outputs: Iterable[BufferId] | None = None
    ) -> None:
        """`execute`, with pipelines from `cache` instead of the device's own."""
        await finished(self._execute(cache, outputs))

    def execute_with_cache_sync(
        self, cache: PipelineCache, outputs: Iterable[BufferId] | None = None
    ) -> None:
        self._execute(cache, outputs).result()

    async def read(self, source: BufferId) -> NDArray[Any]:
        """A copy of the value that the last `execute` left."""
        return await finished(self._read(source))

    def read_sync(self, source: BufferId) -> NDArray[Any]:
        return self._read(source).result()

    def export(self, source: BufferId) -> Buffer:
        """A copy on the device, which outlives the batch and which a replay leaves alone."""
        node, executor = graph_of(self).node(source), self._executor

        def copy() -> Buffer:
            value = self._value(node)
            kept = executor.empty(value.shape, value.dtype)
            executor.submit(None, executor.copies(value, kept), (), ())()
            return kept

        return executor.worker.call(copy)

    def profile(self, *, repeats: int = 3) -> Profile:
        """Time each kernel of the last `execute`."""
        plan = self._executor.worker.call(lambda: self._plan)
        if plan is None:
            raise StateError("the batch is not executed yet; call execute() first")
        return Program(plan).profile(repeats=repeats)

    def draw(self) -> Drawing:
        """The ops as they were queued."""
        return Drawing.of(graph_of(self).nodes, {})

    def _execute(self, cache: PipelineCache, outputs: Iterable[BufferId] | None) -> Future[None]:
        if not isinstance(cache, PipelineCache):
            raise InvalidTypeError(f"expected a PipelineCache, not {type(cache).__name__}")
        kept = None
        if outputs is not None:
            listed = (
                outputs
                if isinstance(outputs, Iterable) and not isinstance(outputs, NodeId)
                else [outputs]
            )
            kept = frozenset(graph_of(self).node(output).index for output in listed)
        job = (cache, kept, len(graph_of(self).nodes), dict(self._unsent))
        return self._executor.worker.submit(self._run, *job)

    def _run(
        self,
        cache: PipelineCache,
        kept: frozenset[int] | None,
        count: int,
        unsent: dict[int, HostTensor | Buffer],
    ) -> None:
        executor, nodes = self._executor, graph_of(self).nodes
        copies = []
        for index, data in unsent.items():
            if index not in self._uploads:
                self._uploads[index] = executor.empty(nodes[index].shape, nodes[index].dtype)
            copies += executor.fill(self._uploads[index], data)
        if self._plan is None or self._compiled_for != (cache, kept, count):
            results = [n.index for n in nodes[:count] if not n.is_leaf] if kept is None else kept
            self._plan = Plan(
                self.device.dispatcher_type(self.device),
                nodes[:count],
                inputs={},
                outputs={str(index): index for index in results},
                pipelines=cache,
                fused=kept is not None,
                bound=self._uploads,
            )
            self._compiled_for = (cache, kept, count)
        self._executed_nodes = 0
        self._plan.start({}, (), before=copies)()
        self._executed_nodes = count
        # Only now, so that a failed run loses no data.
        for index, data in unsent.items():
            if (newest := self._unsent.pop(index, data)) is not data:
                self._unsent.setdefault(index, newest)

    def _read(self, source: BufferId) -> Future[NDArray[Any]]:
        node = graph_of(self).node(source)
        return self._executor.worker.submit(lambda: self._executor.read(self._value(node)))

    def _value(self, node: TensorNode) -> Buffer:
        if self._plan is None or node.index >= self._executed_nodes:
            raise StateError(f"{node!r} is not executed yet; call execute() first")
        if node.is_leaf:
            return self._uploads[node.index] if _is_upload(node) else cast(Buffer, node.value)
        if str(node.index) not in self._plan.outputs:
            raise StateError(f"{node!r} was not kept; list it in execute(outputs=...)")
        return self._plan.outputs[str(node.index)]

    def __repr__(self) -> str:
        state = "executed" if 0 < self._executed_nodes == self.num_buffers else "not executed"
        return (
            f"GpuCommandBatch({self.num_operations} operations, {self.num_buffers} buffers, "
            f"{state}, on {self.device.info})"
        )

    def _repr_markdown_(self) -> str:
        return self.draw().markdown


def plan_of_batch(batch: GpuCommandBatch) -> Plan | None:
    """What its last `execute` ran."""
    return batch._plan


def forget_plan(batch: GpuCommandBatch) -> None:
    """Have its next `execute` compile anew, such as with other tiles."""
    batch._plan = None


def _admit(executor: Executor, operation: Op) -> None:
    if isinstance(operation, Custom):
        check_language(operation.custom, executor)


def _is_upload(node: TensorNode) -> bool:
    return node.is_leaf and node.value is None
