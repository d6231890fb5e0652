"""Runs a network as a chain of programs, which is cut wherever the host has to see a value.

Most networks need none of that, and are one stage. Otherwise the values that a stage reads back
choose the next. A run replays the stages that it finds, and traces only when it meets new values.
"""

import random
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias
from weakref import WeakSet, WeakValueDictionary

import numpy as np

from trueno.core.dtypes import dtype_for
from trueno.graph.graph import Graph
from trueno.graph.handle import NodeId
from trueno.graph.node import TensorNode
from trueno.graph.op import Array, Op, Tensor
from trueno.graph.value import Value
from trueno.onnx.budget import CUT_STEPS, Budget
from trueno.onnx.elements import Typed, check_fits
from trueno.onnx.weights import Weights
from trueno.quant.host import as_numbers
from trueno.runtime.buffer import Buffer
from trueno.runtime.element_types import types_on
from trueno.runtime.memory import ScratchPool
from trueno.runtime.plan import Plan

Feeds: TypeAlias = Mapping[str, Array | Buffer]
Following: TypeAlias = WeakValueDictionary[Hashable, "Stage"]

#: How many different runs keep their programs.
KEPT_RUNS = 16
# The input that differs in each run. No input of a model has this name.
_SEED = ""


@dataclass(eq=False)
class Stage:
    #: What it yields: the input of that name, the result of that node, or that constant.
    sources: list[str | int | Array]
    is_last: bool
    plan: Plan | None = None
    #: Results that stay on the device for later stages, by node.
    kept: dict[int, Buffer] = field(default_factory=dict)
    weights: Sequence[Buffer] = ()
    following: Following = field(default_factory=WeakValueDictionary)

    def run(self, feeds: Feeds) -> list[Array]:
        results: dict[str, Array] = {}
        if plan := self.plan:
            used = {name: _narrowed(plan.leaves[name], feeds[name]) for name in plan.inputs}
            read = {str(source) for source in self.sources if isinstance(source, int)}
            results = plan.start(plan.checked(used), read)().outputs

        def value(source: str | int | Array) -> Array:
            if isinstance(source, int):
                return results[str(source)]
            return np.array(feeds[source] if isinstance(source, str) else source)

        return list(map(value, self.sources))


def _narrowed(leaf: TensorNode, data: Array | Buffer) -> Array | Buffer:
    return (
        data if isinstance(data, Buffer) else check_fits(f"input {leaf.name!r}", data, leaf.dtype)
    )


class Run:
    """One run's way through the stages."""

    def __init__(self, firsts: Following, feeds: Feeds) -> None:
        self.feeds = {**feeds, _SEED: np.array(random.SystemRandom().getrandbits(31), np.int32)}
        self.done: list[tuple[Stage, list[Array]]] = []
        self._choices = firsts
        self._key: Hashable = tuple((name, x.shape, str(x.dtype)) for name, x in feeds.items())

    def replay(self) -> bool:
        """Runs the stages that exist. Whether the last was among them."""
        while stage := self._choices.get(self._key):
            self.add(stage)
            if stage.is_last:
                return True
        return False

    def add(self, stage: Stage) -> None:
        self._choices[self._key] = stage
        values = stage.run(self.feeds)
        self.done.append((stage, values))
        self._choices = stage.following
        self._key = None if stage.is_last else tuple(x.tobytes() for x in values)


class Trace(Graph):
    """The graph of one run. It grows past its cuts, where what is still in use becomes leaves."""

    def __init__(
        self, run: Run, weights: Weights, pool: ScratchPool, available: frozenset[str]
    ) -> None:
        super().__init__(NodeId)
        #: All that it may compute in. Each node has as its `types` only those that it declares,
        #: so that NumPy's rules of promotion never take a float32 network to f64.
        self.available = available
        #: What has been computed in float32, though it was float64.
        self.narrowed: list[str] = []
        self.weights, self._run, self._pool = weights, run, pool
        self._in_use: WeakSet[Typed] = WeakSet()
        self._known: dict[int, Array] = {}
        self._cuts = 0
        self.budget = Budget()
        self.seed = self.input(_SEED, np.int32)

    def add(self, operation: Op, inputs: Sequence[object]) -> Tensor:
        self.budget.spend(1)
        return super().add(operation, inputs)

    def input(self, name: str, dtype: Any) -> Tensor:
        self.inputs[name] = len(self.nodes)
        given, computed = self._run.feeds[name], dtype_for(dtype, self.available)
        leaf = self.leaf(given.shape, given.dtype if isinstance(given, Buffer) else computed, name)
        return leaf.astype(computed)

    def constant(self, value: object, dtype: str | None = None) -> Tensor:
        """An array is not copied, and reaches the device only if a program comes to need it."""
        array = as_numbers(value)
        dtype = dtype or dtype_for(array.dtype, self.types)
        # What is broadcast is stored once.
        stored = array[(..., *(slice(None if step else 1) for step in array.strides))]
        if stored.size > 1:
            leaf = self.leaf(stored.shape, dtype, value=stored)
        else:
            leaf = super().constant(check_fits("a constant", stored, dtype), dtype)
        return np.broadcast_to(leaf, array.shape)

    def watch(self, value: Typed) -> Typed:
        """While `value` exists, a cut keeps it on the device."""
        self._in_use.add(value)
        return value

    def known(self, *wanted: Tensor, keeping: tuple[Tensor, ...] = ()) -> list[Array]:
        """The values of arrays and handles. Reading those of a result cuts the graph.

        An op may go on with any handle that it has made. Those that it is not `keeping` are
        computed again.
        """
        _held = self.watch(Typed(keeping, np.dtype(bool)))
        handles = (x for x in wanted if isinstance(x, Value))
        if new := {int(x): x for x in handles if int(x) not in self._known}:
            self._known.update(zip(new, self.cut(list(new.values())), strict=True))
        return [self._known[int(x)] if isinstance(x, Value) else x for x in wanted]

    def cut(self, wanted: Sequence[Tensor], is_last: bool = False) -> list[Array]:
        self.budget.spend(CUT_STEPS)
        if self._cuts == len(self._run.done):
            self._run.add(self._stage(wanted, is_last))
        stage, values = self._run.done[self._cuts]
        self._cuts += 1
        for index, buffer in stage.kept.items():
            leaf = TensorNode(index, shape=buffer.shape, dtype=buffer.dtype, value=buffer)
            self.nodes[index] = leaf
        return values

    def _stage(self, wanted: Sequence[Tensor], is_last: bool) -> Stage:
        sources = [(self.nodes[x].name or int(x)) if isinstance(x, Value) else x for x in wanted]
        if not (read := [source for source in sources if isinstance(source, int)]):
            return Stage(sources, is_last)
        handles = (x for value in self._in_use for x in value.parts if isinstance(x, Value))
        kept = sorted({int(x) for x in handles if not (is_last or self.nodes[x].is_leaf)})
        nodes, places = self._needed_for([*read, *kept])
        outputs = {str(index): places[index] for index in (*read, *kept)}
        inputs = {node.name: node.index for node in nodes if node.name is not None}
        weights = []
        for node in nodes:
            if isinstance(node.value, np.ndarray) and node.size > 1:
                weights.append(self.weights.buffer(node.value, node.dtype))
                nodes[node.index] = replace(node, value=weights[-1])
        device = self.weights.device
        plan = Plan(device.dispatcher_type(device), nodes, inputs, outputs, pool=self._pool)
        return Stage(sources, is_last, plan, {i: plan.outputs[str(i)] for i in kept}, weights)

    def _needed_for(self, results: Sequence[int]) -> tuple[list[TensorNode], dict[int, int]]:
        """A graph of its own, so that a long loop's stages do not each walk all before them."""
        needed, waiting = set[int](), list(results)
        while waiting:
            if (node := self.nodes[waiting.pop()]).index not in needed:
                needed.add(node.index)
                waiting += (*node.inputs, *node.further_results)
        places = {index: place for place, index in enumerate(sorted(needed))}

        def moved(node: TensorNode) -> TensorNode:
            inputs, further = (
                tuple(map(places.__getitem__, x)) for x in (node.inputs, node.further_results)
            )
            return replace(node, index=places[node.index], inputs=inputs, further_results=further)

        return [moved(self.nodes[index]) for index in places], places


#: Queues a model's ops, and gives its outputs.
Build: TypeAlias = Callable[[Trace], Sequence[Tensor]]


class Stages:
    """A network's programs for one device. Only its worker uses them, so runs never overlap."""

    def __init__(self, weights: Weights, build: Build, float32: bool) -> None:
        """With `float32`, float64 is computed in float32. Otherwise the first time is a warning."""
        self._types, self._warns = types_on(weights.device), not float32
        if float32:
            self._types -= {"f64"}
        self._weights, self._build, self._pool = weights, build, ScratchPool()
        self._firsts: Following = WeakValueDictionary()
        #: The only strong references to stages: those of the latest runs, by the last of each.
        self._recent: OrderedDict[Stage, list[Stage]] = OrderedDict()

    def run(self, feeds: Feeds) -> list[Array]:
        run = Run(self._firsts, feeds)
        if not run.replay():
            trace = Trace(run, self._weights, self._pool, self._types)
            trace.cut(self._build(trace), is_last=True)
            if trace.narrowed and self._warns:
                self._warns = False
                warnings.warn(
                    f"{self._weights.device.info.name} has no float64 for {trace.narrowed[0]}, so "
                    "it is computed in float32; load it with float32=True to ask for that",
                    RuntimeWarning,
                    stacklevel=1,
                )
        last, outputs = run.done[-1]
        self._recent[last] = [stage for stage, _ in run.done]
        self._recent.move_to_end(last)
        if len(self._recent) > KEPT_RUNS:
            self._recent.popitem(last=False)
        return outputs

    @property
    def latest(self) -> list[Plan]:
        """The programs of the last run."""
        return [stage.plan for stage in next(reversed(self._recent.values()), []) if stage.plan]
