"""`jit`, and the traces that it keeps."""

import asyncio
import threading
import traceback
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any, overload
from weakref import WeakKeyDictionary

import numpy as np

from trueno.backends.selection import given_or_default
from trueno.core.dtypes import DTYPES, dtype_for
from trueno.core.errors import InvalidTypeError, TruenoError, UnsupportedError
from trueno.graph.graph import Graph
from trueno.graph.handle import NodeId
from trueno.graph.op import Op
from trueno.graph.value import Value
from trueno.quant.tensor import host_tensor
from trueno.runtime.buffer import Buffer
from trueno.runtime.device import Device
from trueno.runtime.executor import executor_of
from trueno.runtime.memory import ScratchPool
from trueno.runtime.plan import Plan
from trueno.runtime.program import Program
from trueno.tracing import trees
from trueno.tracing.scope import Scope, is_users
from trueno.tracing.selection import Selection
from trueno.tracing.traced import Traced

#: For each function. The one that was used longest ago makes way.
KEPT_TRACES = 32


class _Memoized(Graph):
    """The same op on the same values gives the same handle, so equal masks are seen to be equal."""

    def __init__(self) -> None:
        super().__init__(NodeId)
        self._made: dict[Hashable, Any] = {}

    def constant(self, value: object, dtype: str | None = None) -> Any:
        array = None if isinstance(value, Buffer) else host_tensor(value, dtype, copy=False)
        if not isinstance(array, np.ndarray):
            return super().constant(value, dtype)
        return self._once(
            (array.shape, array.dtype, array.tobytes()), super().constant, array, dtype
        )

    def add(self, operation: Op, inputs: Sequence[object]) -> Any:
        key = (operation, repr(operation), *map(self.node, inputs))
        return self._once(key, super().add, operation, inputs)

    def _once(self, key: Hashable, make: Callable[..., Any], *args: object) -> Any:
        if key not in self._made:
            self._made[key] = make(*args)
        return self._made[key]


@dataclass(frozen=True)
class _Output:
    name: str
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class _Trace:
    program: Program
    #: What the function returned, with an `_Output` for each array that the device computes.
    result: Any
    #: The arguments that it assigned to, by their number among the arrays.
    changed: dict[int, _Output]
    is_current: Callable[[], bool]

    def feeds(self, arrays: Sequence[Any]) -> dict[str, Any]:
        for number in self.changed:
            others = (x for n, x in enumerate(arrays) if n != number and isinstance(x, np.ndarray))
            if any(np.shares_memory(arrays[number], other) for other in others):
                raise UnsupportedError("the function assigns to an argument that overlaps another")
        return {str(number): array for number, array in enumerate(arrays)}

    def finish(self, arrays: Sequence[Any], outputs: dict[str, Any]) -> Any:
        def value(leaf: Any) -> Any:
            if isinstance(leaf, _Output):
                return outputs[leaf.name].astype(leaf.dtype, copy=False)[()]
            return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

        for number, output in self.changed.items():
            arrays[number][...] = value(output)
        return trees.mapped(value, self.result)


class Jitted:
    """A NumPy function that runs on a device. Calling it blocks, and `run` is its coroutine."""

    def __init__(self, function: Callable[..., Any], device: Device | None) -> None:
        update_wrapper(self, function)
        #: The function as it was written.
        self.traced_function = function
        self._device = device
        self._traces: OrderedDict[Hashable, _Trace] = OrderedDict()
        self._pools: WeakKeyDictionary[Device, ScratchPool] = WeakKeyDictionary()
        self._lock = threading.RLock()

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        if any(isinstance(x, Traced) for x in trees.leaves((args, options))):
            return self.traced_function(*args, **options)
        trace, arrays = self._prepare(args, options)
        return trace.finish(arrays, trace.program.run_sync(trace.feeds(arrays)).outputs)

    async def run(self, /, *args: Any, **options: Any) -> Any:
        """The call, without blocking the event loop."""
        trace, arrays = await asyncio.to_thread(self._prepare, args, options)
        return trace.finish(arrays, (await trace.program.run(trace.feeds(arrays))).outputs)

    def __get__(self, instance: object, owner: object = None) -> Any:
        if instance is None:
            return self
        bound: Any = partial(self, instance)
        bound.run = partial(self.run, instance)
        return bound

    def _prepare(self, args: Any, options: Any) -> tuple[_Trace, list[Any]]:
        arrays = list(filter(_is_input, trees.leaves((args, options))))
        homes = (x.device for x in arrays if isinstance(x, Buffer))
        device = given_or_default(self._device or next(homes, None))
        key = (device, trees.frozen(_signature, (args, options)))
        with self._lock:
            trace = self._traces.pop(key, None)
            if trace is None or not trace.is_current():
                trace = self._trace(device, args, options)
            self._traces[key] = trace
            if len(self._traces) > KEPT_TRACES:
                self._traces.popitem(last=False)
        return trace, arrays

    def _trace(self, device: Device, args: Any, options: Any) -> _Trace:
        graph, scope = _Memoized(), Scope()
        inputs: list[tuple[Traced, Value]] = []

        def stand_in(x: Any) -> Any:
            if not _is_input(x):
                return x
            is_buffer, name = isinstance(x, Buffer), str(len(inputs))
            leaf = graph.leaf(x.shape, dtype_for(x.dtype), f"argument {name}")
            graph.inputs[name] = int(leaf)
            dtype = DTYPES[x.dtype].numpy if is_buffer else x.dtype.newbyteorder("=")
            inputs.append((Traced(leaf, dtype, owner="a Buffer" if is_buffer else None), leaf))
            return inputs[-1][0]

        def output(x: Any) -> Any:
            if isinstance(x, Selection):
                return x.shape
            if not isinstance(x, Traced):
                if any(isinstance(part, Traced) for part in getattr(x, "__dict__", {}).values()):
                    raise UnsupportedError(
                        f"return arrays in tuples, lists and dicts, not in {x!r}"
                    )
                return x
            if not isinstance(x.value, Value):
                return x.value.copy()
            graph.outputs[name := str(len(graph.outputs))] = graph.node(x.value).index
            return _Output(name, x.dtype)

        try:
            args, options = trees.mapped(stand_in, (args, options))
            returned = scope.copy_of(self.traced_function)(*args, **options)
            result = trees.mapped(output, returned)
        except Exception as error:
            raise _located(error) from None
        changed = {n: output(x) for n, (x, leaf) in enumerate(inputs) if x.value is not leaf}
        pool = self._pools.setdefault(device, ScratchPool())
        make = partial(Plan, device.dispatcher_type(device), graph.nodes, pool=pool)
        plan = executor_of(device).worker.call(make, graph.inputs, graph.outputs)
        return _Trace(Program(plan), result, changed, scope.close())


def _is_input(x: object) -> bool:
    return isinstance(x, np.ndarray | Buffer)


def _signature(x: Any) -> object:
    if isinstance(x, np.ma.MaskedArray | np.matrix):
        raise InvalidTypeError(f"jit takes plain arrays, not a {type(x).__name__}")
    if _is_input(x):
        return type(x), x.shape, x.dtype
    if hasattr(x, "__dlpack__") or not isinstance(x, Hashable | slice):
        raise InvalidTypeError(
            f"jit: an argument is a NumPy array, a Buffer, or a constant that hashes, "
            f"not a {type(x).__name__}"
        )
    # 1 == 1.0 == True and 0.0 == -0.0, but they compute differently.
    return type(x), repr(x) if isinstance(x, float | np.floating | slice) else x


def _located(error: Exception) -> Exception:
    """trueno's own errors get the line of the user's code that led to them."""
    # NumPy answers an array that refuses to be a number with an error of its own.
    cause = error.__cause__ if isinstance(error.__cause__, TruenoError) else error
    frames = traceback.walk_tb(error.__traceback__)
    users = [(f.f_code, line) for f, line in frames if is_users(f.f_code, f.f_globals)]
    if not isinstance(cause, TruenoError) or not users:
        return error
    code, line = users[-1]
    located = type(cause)(f"{code.co_filename}:{line}, in {code.co_name}: {cause}")
    return located.with_traceback(error.__traceback__)


@overload
def jit(function: Callable[..., Any], *, device: Device | None = None) -> Jitted: ...
@overload
def jit(*, device: Device | None = None) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(function: Callable[..., Any] | None = None, *, device: Device | None = None) -> Any:
    """Run an ordinary NumPy function on a device, as one submit.

    Arrays and `Buffer`s, also inside tuples, lists and dicts, are its inputs, and other arguments
    are constants. It is traced once for each set of shapes, dtypes and constants.
    """
    if function is None:
        return partial(jit, device=device)
    if not callable(function):
        raise InvalidTypeError(f"jit takes a function, not {function!r}")
    return Jitted(function, device)
