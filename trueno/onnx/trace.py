"""`Trace`: the graph that one walk through a model builds, and cuts into stages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias
from weakref import WeakSet

import numpy as np

from trueno.core.dtypes import dtype_for
from trueno.graph.graph import Graph
from trueno.graph.handle import NodeId
from trueno.graph.node import TensorNode
from trueno.graph.op import Array, Op, Tensor
from trueno.graph.value import Value
from trueno.onnx.budget import CUT_STEPS, Budget
from trueno.onnx.elements import Typed, check_fits
from trueno.onnx.stages import SEED, Run, Source, Stage
from trueno.onnx.weights import Weights
from trueno.quant.host import Shape, as_numbers
from trueno.runtime.buffer import Buffer
from trueno.runtime.memory import pool_of
from trueno.runtime.plan import Plan


@dataclass(frozen=True)
class Extract:
    """The nodes that some results need, as a graph of their own, with its weights on the device."""

    nodes: list[TensorNode]
    #: A result is named after its index in the trace.
    outputs: dict[str, int]
    weights: list[Buffer]

    @property
    def inputs(self) -> dict[str, int]:
        return {node.name: node.index for node in self.nodes if node.name is not None}


class Trace(Graph):
    """It grows past its cuts, where what is still in use becomes leaves."""

    def __init__(self, run: Run, weights: Weights, available: frozenset[str]) -> None:
        super().__init__(NodeId)
        #: All that it may compute in. Each node has as its `types` only those that it declares,
        #: so that NumPy's rules of promotion never take a float32 network to f64.
        self.available = available
        #: What has been computed in float32, though it was float64.
        self.narrowed: list[str] = []
        self.weights, self.run, self.budget = weights, run, Budget()
        #: The values that have been read, by node.
        self.read: dict[int, Array] = {}
        self._in_use: WeakSet[Typed] = WeakSet()
        self._cuts = 0
        self.seed = self.input(SEED, np.int32)

    def add(self, operation: Op, inputs: Sequence[object]) -> Tensor:
        self.budget.spend(1)
        return super().add(operation, inputs)

    def shape_of_input(self, name: str) -> Shape:
        return self.run.feeds[name].shape

    def input(self, name: str, dtype: Any) -> Tensor:
        given, computed = self.run.feeds[name], dtype_for(dtype, self.available)
        stored = given.dtype if isinstance(given, Buffer) else computed
        return self.leaf(self.shape_of_input(name), stored, name).astype(computed)

    def constant(self, value: object, dtype: str | None = None) -> Tensor:
        """An array is not copied, and reaches the device only if a program comes to need it."""
        if isinstance(value, Buffer):
            return super().constant(value)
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
        if not value.is_constant:
            self._in_use.add(value)
        return value

    def known(self, *wanted: Tensor, keeping: tuple[Tensor, ...] = ()) -> list[Array]:
        """The values of arrays and handles. Reading those of a result cuts the graph.

        An op may go on with any handle that it has made. Those that it is not `keeping` are
        computed again.
        """
        handles = (x for x in wanted if isinstance(x, Value))
        if new := {int(x): x for x in handles if int(x) not in self.read}:
            _held = self.watch(Typed(keeping, np.dtype(bool)))
            self.read.update(zip(new, self.cut(list(new.values())), strict=True))
        return [self.read[int(x)] if isinstance(x, Value) else x for x in wanted]

    def cut(self, wanted: Sequence[Tensor], is_last: bool = False) -> list[Array]:
        self.budget.spend(CUT_STEPS)
        if self._cuts == len(self.run.done):
            self.run.add(self._stage(wanted, is_last))
        stage, values = self.run.done[self._cuts]
        self._cuts += 1
        for index, buffer in stage.kept.items():
            leaf = TensorNode(index, shape=buffer.shape, dtype=buffer.dtype, value=buffer)
            self.nodes[index] = leaf
        return values

    def sources(self, wanted: Sequence[Tensor]) -> list[Source]:
        return [(self.nodes[x].name or int(x)) if isinstance(x, Value) else x for x in wanted]

    def extract(self, results: Sequence[int]) -> Extract:
        """So that a long loop's stages do not each go through all the nodes before them."""
        needed, waiting = set[int](), list(results)
        while waiting:
            if (node := self.nodes[waiting.pop()]).index not in needed:
                needed.add(node.index)
                waiting += (*node.inputs, *node.further_results)
        places = {index: place for place, index in enumerate(sorted(needed))}
        nodes, weights = [], []
        for index, place in places.items():
            node = self.nodes[index]
            value = node.value
            if isinstance(value, np.ndarray) and node.size > 1:
                value = self.weights.buffer(value, node.dtype)
                weights.append(value)
            inputs = tuple(places[x] for x in node.inputs)
            further = tuple(places[x] for x in node.further_results)
            nodes.append(
                replace(node, index=place, inputs=inputs, further_results=further, value=value)
            )
        return Extract(nodes, {str(index): places[index] for index in results}, weights)

    def _stage(self, wanted: Sequence[Tensor], is_last: bool) -> Stage:
        sources = self.sources(wanted)
        if not (results := [source for source in sources if isinstance(source, int)]):
            return Stage(sources, is_last)
        handles = (x for value in self._in_use for x in value.parts if isinstance(x, Value))
        kept = sorted({int(x) for x in handles if not (is_last or self.nodes[x].is_leaf)})
        graph, device = self.extract([*results, *kept]), self.weights.device
        plan = Plan(
            device.dispatcher_type(device),
            graph.nodes,
            graph.inputs,
            graph.outputs,
            pool=pool_of(device),
            holds_values=bool(kept),
        )
        buffers = {index: plan.outputs[str(index)] for index in kept}
        return Stage(sources, is_last, plan, buffers, graph.weights)


#: Queues a model's ops, and gives its outputs.
Build: TypeAlias = Callable[[Trace], Sequence[Tensor]]
