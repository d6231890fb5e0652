"""`Trace`: one run of a function on stand-ins, as a plan that later calls replay."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from trueno.core.dtypes import DTYPES, dtype_for, stored_dtype_for
from trueno.core.errors import UnsupportedError
from trueno.graph.graph import Graph
from trueno.graph.handle import NodeId
from trueno.graph.numpy import table
from trueno.graph.op import Array, Op, Tensor
from trueno.graph.ops.custom import Custom
from trueno.quant.tensor import host_tensor
from trueno.runtime.buffer import Buffer
from trueno.runtime.executor import executor_of
from trueno.runtime.memory import pool_of
from trueno.runtime.plan import Plan
from trueno.tracing import dtypes, trees
from trueno.tracing.arguments import Arguments, is_array
from trueno.tracing.contents import Own
from trueno.tracing.numbers import Number, Tape, is_number
from trueno.tracing.scope import Scope
from trueno.tracing.selection import Selection
from trueno.tracing.surroundings import UPDATES, Surroundings
from trueno.tracing.traced import Traced
from trueno.tracing.typed import is_known

#: Planning takes about half a millisecond for each.
MOST_OPS = 200_000


class TraceTooLongError(UnsupportedError):
    """Another trace of the same call would only take as long to fail."""


class _Memoized(Graph):
    """The same op on the same values gives the same handle, so equal masks are seen to be equal."""

    def __init__(self, types: frozenset[str]) -> None:
        super().__init__(NodeId)
        self.types = types
        self._made: dict[Hashable, Any] = {}

    def constant(self, value: object, dtype: str | None = None) -> Any:
        array = None if isinstance(value, Buffer) else host_tensor(value, dtype, copy=False)
        if not isinstance(array, np.ndarray):
            return super().constant(value, dtype)
        key = (array.shape, array.dtype, array.tobytes())
        return self._once(key, super().constant, array, dtype)

    def add(self, operation: Op, inputs: Sequence[object]) -> Any:
        if len(self.nodes) > MOST_OPS:
            raise TraceTooLongError(
                f"the function unrolls to more than {MOST_OPS:,} ops; work on whole arrays, or jit "
                "one step of the loop, with on_device=True, and call that"
            )
        if isinstance(operation, Custom):  # A user's kernel may be random.
            return super().add(operation, inputs)
        key = (operation, repr(operation), *map(self.node, inputs))
        return self._once(key, super().add, operation, inputs)

    def _once(self, key: Hashable, make: Callable[..., Any], *args: object) -> Any:
        if key not in self._made:
            self._made[key] = make(*args)
        return self._made[key]


@dataclass(frozen=True)
class _Output:
    """An array that the device computes."""

    name: str
    dtype: np.dtype[Any]
    is_scalar: bool


@dataclass(frozen=True)
class _Argument:
    """One of the call's own arrays, by its number among them."""

    number: int


@dataclass(frozen=True)
class _Assigned:
    """The new value of an argument that the function assigns to."""

    name: str
    #: If the device has fewer bits than the array: the places that are known to be assigned.
    marks: Array | None

    def write(self, array: Array, new: Array) -> None:
        """A place that was not assigned keeps the bits that the device never saw."""
        if self.marks is None:
            array[...] = new
            return
        with np.errstate(over="ignore"):
            old = array.astype(new.dtype)
        differs = (new != old) & ((new == new) | (old == old))
        np.copyto(array, new, where=self.marks | differs)


class _Builder:
    """The graph of a trace while it is written."""

    def __init__(self, arguments: Arguments, types: frozenset[str], on_device: bool) -> None:
        self.graph, self._on_device = _Memoized(types), on_device
        self._given = arguments.arrays
        self.arrays = [self._array(n, x) for n, x in enumerate(arguments.arrays)]
        self._first_values = [x.value for x in self.arrays]

    def number_input(self, name: str, dtype: np.dtype[Any]) -> Tensor:
        return self._input(name, (), dtype_for(dtype, self.graph.types))

    def result(self, x: Any) -> Any:
        """What stands for a leaf of the function's result."""
        if isinstance(x, Selection):
            return x.shape  # It refuses, since it has none.
        if not isinstance(x, Traced):
            parts = () if isinstance(x, Number) else getattr(x, "__dict__", {}).values()
            if any(isinstance(part, Traced) for part in parts):
                raise UnsupportedError(f"return arrays in tuples, lists and dicts, not in {x!r}")
            if not (self._on_device and isinstance(x, np.ndarray)):
                return x
            x = Traced(Own(x), x.dtype)
        for number, (array, given) in enumerate(zip(self.arrays, self._given, strict=True)):
            if x is array and isinstance(given, Buffer) == self._on_device:
                return _Argument(number)
        if is_known(x) and not self._on_device:
            return x.value.copy()
        return _Output(self._output(x), x.dtype, x.is_scalar)

    def assigned(self) -> dict[int, _Assigned]:
        """By their numbers among the arrays."""
        found = {}
        for number, (array, first) in enumerate(zip(self.arrays, self._first_values, strict=True)):
            if array.value is not first:
                is_narrowed = array.dtype.kind == "f" and dtypes.is_narrowed(
                    array.dtype, first.dtype
                )
                marks = array.contents.layout > 0 if is_narrowed else None
                leaf = self.graph.nodes[self.graph.inputs[str(number)]]
                found[number] = _Assigned(self._output(array, leaf.dtype), marks)
        return found

    def _array(self, number: int, x: Array | Buffer) -> Traced:
        if not isinstance(x, Buffer):
            leaf = self._input(str(number), x.shape, stored_dtype_for(x.dtype, self.graph.types))
            return Traced(Own(table.computable(leaf), like=x), x.dtype.newbyteorder("="))
        if x.dtype not in DTYPES:
            raise UnsupportedError(f"jit takes no packed weights, such as {x!r}")
        leaf = self._input(str(number), x.shape, x.dtype)
        return Traced(Own(table.computable(leaf)), DTYPES[x.dtype].numpy)

    def _input(self, name: str, shape: tuple[int, ...], dtype: str) -> Tensor:
        leaf = self.graph.leaf(shape, dtype, f"argument {name}")
        self.graph.inputs[name] = int(leaf)
        return leaf

    def _output(self, x: Traced, dtype: str | None = None) -> str:
        value = x.value
        if is_known(x):
            value = self.graph.constant(value, dtype_for(x.dtype, self.graph.types))
        dtype = dtype or stored_dtype_for(x.dtype, table.types_of(value))
        name = str(len(self.graph.outputs))
        self.graph.outputs[name] = self.graph.node(table.tensor(value, value, dtype)).index
        return name


class Trace:
    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        *,
        types: frozenset[str],
        on_device: bool,
        numbers_vary: bool,
    ) -> None:
        """It computes in `types`. Unless `numbers_vary`, it holds only for the call's numbers."""
        self.signature, self._on_device = arguments.signature, on_device
        self._surroundings = Surroundings(function, arguments.constants)
        builder, scope = _Builder(arguments, types, on_device), Scope()
        self._tape = Tape(arguments.numbers, builder.number_input)
        # `type(x)` is the one question that a stand-in cannot answer as the number would.
        numbers_vary = numbers_vary and "type" not in self._surroundings.names
        numbers = self._tape.arguments if numbers_vary else self._tape.constant_arguments()
        try:
            args, options = _filled(arguments.tree, builder.arrays, numbers)
            returned = scope.copy_of(function)(*args, **options)
            #: What the function returned, with a stand-in for all that differs between calls.
            self._result = trees.mapped(builder.result, returned)
            self._assigned = builder.assigned()
            scope.close()
            self._surroundings.settle()
        finally:
            self._tape.close()
        self.first_numbers = self._tape.examples
        outputs = [x for x in trees.leaves(self._result) if isinstance(x, _Output)]
        #: The dtypes of its arrays that the device has no room for. Indices always fit.
        self.narrowed = {
            dtype.name
            for dtype in [x.dtype for x in builder.arrays]
            + [x.dtype for x in outputs if x.dtype.kind == "f"]
            if dtype.itemsize == 8 and DTYPES[dtype_for(dtype, types)].size < 8
        }
        device, graph = arguments.device, builder.graph
        executor = executor_of(device)
        make = partial(
            Plan,
            device.dispatcher_type(device),
            graph.nodes,
            pool=pool_of(device),
            holds_values=False,
        )
        self._plan = executor.worker.call(make, graph.inputs, graph.outputs)

    def is_outdated(self) -> bool:
        return not self._surroundings.are_unchanged()

    def numbers_for(self, arguments: Arguments) -> list[Any] | None:
        """All that the function works out from the call's numbers. None if it goes another way."""
        return self._tape.replay(arguments.numbers)

    def start(self, arguments: Arguments, numbers: Sequence[Any]) -> Future[Any]:
        """Runs the plan on the device's worker, and gives what the function would return."""
        plan, arrays = self._plan, arguments.arrays
        self._check_for_overlaps(arrays)
        given = {str(number): array for number, array in enumerate(arrays)}
        given |= {name: numbers[place] for name, place in self._tape.inputs.items()}
        feeds = {name: self._feed(name, given[name]) for name in plan.inputs}

        def run() -> Any:
            targets = self._targets(arrays)
            outputs = plan.start(feeds, plan.outputs, into=targets)().outputs
            for number, assigned in self._assigned.items():
                if isinstance(target := arrays[number], Buffer):
                    UPDATES[target] = UPDATES.get(target, 0) + 1
                else:
                    assigned.write(target, outputs[assigned.name])
            return trees.mapped(partial(_returned, arrays, numbers, outputs), self._result)

        return plan.executor.worker.submit(run)

    def _feed(self, name: str, data: Any) -> Any:
        if isinstance(data, Buffer):
            return self._plan.executor.check_owns(data)
        return host_tensor(data, self._plan.leaves[name].dtype, copy=False)

    def _targets(self, arrays: Sequence[Any]) -> dict[str, Buffer]:
        """The buffer for each output that stays on the device."""
        executor, targets = self._plan.executor, {}
        for number, assigned in self._assigned.items():
            if isinstance(arrays[number], Buffer):
                targets[assigned.name] = executor.check_owns(arrays[number])
        for leaf in trees.leaves(self._result) if self._on_device else ():
            if isinstance(leaf, _Output):
                value = self._plan.outputs[leaf.name]
                targets[leaf.name] = executor.empty(value.shape, value.dtype)
        return targets

    def _check_for_overlaps(self, arrays: Sequence[Any]) -> None:
        for number in self._assigned:
            others = [*arrays[:number], *arrays[number + 1 :], *self._surroundings.arrays]
            if any(_overlap(arrays[number], other) for other in others):
                raise UnsupportedError(
                    "the function assigns to an argument that overlaps another array that it reads"
                )


def _filled(tree: Any, arrays: Sequence[Any], numbers: Sequence[Any]) -> Any:
    """`tree` with these in the place of its own arrays and numbers."""
    next_array, next_number = iter(arrays), iter(numbers)

    def stand_in(x: Any) -> Any:
        if is_array(x):
            return next(next_array)
        return next(next_number) if is_number(x) else x

    return trees.mapped(stand_in, tree)


def _returned(
    arrays: Sequence[Any], numbers: Sequence[Any], outputs: dict[str, Any], leaf: Any
) -> Any:
    match leaf:
        case _Argument(number):
            return arrays[number]
        case Number():
            return numbers[leaf.place]
        case _Output(name) if isinstance(outputs[name], Buffer):
            return outputs[name]
        case _Output(name, dtype, is_scalar):
            array = outputs[name].astype(dtype, copy=False)
            return array[()] if is_scalar else array
        case np.ndarray():
            return leaf.copy()
    return leaf


def _overlap(a: Array | Buffer, b: Array | Buffer) -> bool:
    if isinstance(a, Buffer) or isinstance(b, Buffer):
        return a is b
    return bool(np.shares_memory(a, b))
