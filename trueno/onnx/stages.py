"""A network runs as a chain of programs, which is cut wherever the host has to see a value.

Most networks need none of that, and are one stage. Otherwise the values that a stage reads back
choose the next. A run replays the stages that it finds, and traces only when it meets new values.
"""

import random
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from trueno.core.dtypes import dtype_for
from trueno.graph.op import Array
from trueno.onnx.elements import check_fits
from trueno.quant.tensor import HostTensor, host_tensor
from trueno.runtime.buffer import Buffer
from trueno.runtime.device import Device
from trueno.runtime.element_types import types_on
from trueno.runtime.executor import executor_of
from trueno.runtime.plan import Plan
from trueno.runtime.resizable import ResizablePlan

Feeds: TypeAlias = Mapping[str, Array | Buffer]
Following: TypeAlias = WeakValueDictionary[Hashable, "Stage"]
#: What a stage yields: the input of that name, the result of that node, or that constant.
Source: TypeAlias = str | int | Array

#: The input that differs in each run. No input of a model has this name.
SEED = ""


@dataclass(eq=False)
class Stage:
    sources: Sequence[Source]
    is_last: bool
    plan: Plan | None = None
    #: Results that stay on the device for later stages, by node.
    kept: dict[int, Buffer] = field(default_factory=dict)
    weights: Sequence[Buffer] = ()
    #: Inputs of the plan that follow from the shapes.
    sizes: Mapping[str, Array] = field(default_factory=dict)
    #: For a plan that serves many shapes, the values of its formulas for this one.
    values: list[int] = field(default_factory=list)
    following: Following = field(default_factory=WeakValueDictionary)

    def run(self, device: Device, feeds: Feeds, on_device: Collection[int]) -> list[Array | Buffer]:
        """The values at the positions `on_device` are buffers, and the others arrays."""
        feeds = {**feeds, **self.sizes}
        if isinstance(self.plan, ResizablePlan):
            self.plan.resize(self.values)
        results = self._run_plan(self.plan, feeds, on_device) if self.plan else {}
        values: list[Array | Buffer] = []
        for position, source in enumerate(self.sources):
            value: Array | Buffer
            if isinstance(source, int):
                value = results[str(source)]
            else:
                value = feeds[source] if isinstance(source, str) else source
            if position in on_device:
                values.append(value if isinstance(value, Buffer) else _uploaded(device, value))
            elif isinstance(value, Buffer):
                values.append(executor_of(device).read(value))
            else:
                values.append(value if isinstance(source, int) else np.array(value))
        return values

    def _run_plan(
        self, plan: Plan, feeds: Feeds, on_device: Collection[int]
    ) -> dict[str, Array | Buffer]:
        names = {n: str(source) for n, source in enumerate(self.sources) if isinstance(source, int)}
        staying = {name: plan.outputs[name] for n, name in names.items() if n in on_device}
        into = {name: plan.executor.empty(x.shape, x.dtype) for name, x in staying.items()}
        used = {name: _fitted(plan, name, feeds[name]) for name in plan.inputs}
        return plan.start(used, set(names.values()), into=into)().outputs


def _fitted(plan: Plan, name: str, data: Array | Buffer) -> HostTensor | Buffer:
    if isinstance(data, Buffer):
        return plan.executor.check_owns(data)
    dtype = plan.inputs[name].dtype
    return host_tensor(check_fits(f"input {name!r}", data, dtype), dtype, copy=False)


def _uploaded(device: Device, array: Array) -> Buffer:
    return device.upload(array, dtype_for(array.dtype, types_on(device)))


class Run:
    """One run's way through the stages."""

    def __init__(
        self, device: Device, firsts: Following, feeds: Feeds, on_device: Collection[int]
    ) -> None:
        self.feeds = {**feeds, SEED: np.array(random.SystemRandom().getrandbits(31), np.int32)}
        #: Each stage so far, with what it has yielded.
        self.done: list[tuple[Stage, list[Any]]] = []
        self._device, self._on_device, self._choices = device, on_device, firsts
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
        values = stage.run(self._device, self.feeds, self._on_device if stage.is_last else ())
        self.done.append((stage, values))
        self._choices = stage.following
        self._key = None if stage.is_last else tuple(np.asarray(x).tobytes() for x in values)
