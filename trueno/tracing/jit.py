"""`jit`, and the traces that it keeps."""

import asyncio
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial, update_wrapper
from typing import Any, overload

from trueno.core.errors import InvalidTypeError
from trueno.runtime.device import Device
from trueno.runtime.element_types import types_on
from trueno.runtime.worker import finished
from trueno.tracing import trees
from trueno.tracing.arguments import Arguments
from trueno.tracing.code import located
from trueno.tracing.trace import Trace, TraceTooLongError
from trueno.tracing.traced import Traced

#: For each function. The one that was used longest ago makes way.
KEPT_TRACES = 32


class Jitted:
    """A NumPy function that runs on a device. Calling it blocks, and `run` is its coroutine."""

    def __init__(
        self,
        function: Callable[..., Any],
        device: Device | None,
        float32: bool = False,
        on_device: bool = False,
    ) -> None:
        update_wrapper(self, function)
        #: The function as it was written.
        self.traced_function = function
        self._device, self._float32, self._on_device = device, float32, on_device
        #: The one that was used last comes first.
        self._traces: list[Trace] = []
        self._has_warned = False
        self._lock = threading.RLock()

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        return self.run_sync(*args, **options)

    async def run(self, /, *args: Any, **options: Any) -> Any:
        """The call, without blocking the event loop."""
        return await finished(await asyncio.to_thread(self._start, args, options))

    def run_sync(self, /, *args: Any, **options: Any) -> Any:
        if any(isinstance(x, Traced) for x in trees.leaves((args, options))):
            return self.traced_function(*args, **options)
        return self._start(args, options).result()

    def __get__(self, instance: object, owner: object = None) -> Any:
        if instance is None:
            return self
        bound: Any = partial(self, instance)
        bound.run, bound.run_sync = partial(self.run, instance), partial(self.run_sync, instance)
        return bound

    def _start(self, args: Any, options: Any) -> Future[Any]:
        arguments = Arguments(args, options, self._device)
        with self._lock:
            trace, numbers = self._take_trace(arguments) or self._new_trace(arguments)
            self._traces = [trace, *self._traces[: KEPT_TRACES - 1]]
        return trace.start(arguments, numbers)

    def _take_trace(self, arguments: Arguments) -> tuple[Trace, list[Any]] | None:
        """Removes and returns one that holds for this call, with the call's numbers."""
        for trace in self._traces:
            if trace.signature != arguments.signature:
                continue
            if (numbers := trace.numbers_for(arguments)) is not None:
                self._traces.remove(trace)
                return None if trace.is_outdated() else (trace, numbers)
        return None

    def _new_trace(self, arguments: Arguments) -> tuple[Trace, list[Any]]:
        types = types_on(arguments.device)
        if self._float32:
            types -= {"f64"}
        try:
            trace = self._trace(arguments, types)
        except Exception as error:
            raise located(error) from None
        if trace.narrowed and not (self._float32 or self._has_warned):
            self._has_warned = True
            warnings.warn(
                f"{arguments.device.info.name} has no {' or '.join(sorted(trace.narrowed))}, so "
                "jit computes in 32 bits there; pass float32=True to ask for that",
                RuntimeWarning,
                stacklevel=5,
            )
        return trace, trace.first_numbers

    def _trace(self, arguments: Arguments, types: frozenset[str]) -> Trace:
        function, on_device = self.traced_function, self._on_device
        make = partial(Trace, function, arguments, types=types, on_device=on_device)
        try:
            return make(numbers_vary=True)
        except Exception as error:
            if not arguments.numbers or isinstance(error, TraceTooLongError):
                raise
        # Some code takes only a real number, and some branches on an array made from one.
        return make(numbers_vary=False)


@overload
def jit(
    function: Callable[..., Any],
    *,
    device: Device | None = None,
    float32: bool = False,
    on_device: bool = False,
) -> Jitted: ...
@overload
def jit(
    *, device: Device | None = None, float32: bool = False, on_device: bool = False
) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(
    function: Callable[..., Any] | None = None,
    *,
    device: Device | None = None,
    float32: bool = False,
    on_device: bool = False,
) -> Any:
    """Run an ordinary NumPy function on a device, as one submit.

    Arrays, `Buffer`s and numbers, also inside tuples, lists and dicts, are its inputs, and other
    arguments are constants. It is traced once for each set of shapes, dtypes and constants.

    With `float32`, float64 is computed in float32. With `on_device`, results are `Buffer`s.
    """
    if function is None:
        return partial(jit, device=device, float32=float32, on_device=on_device)
    if not callable(function):
        raise InvalidTypeError(f"jit takes a function, not {function!r}")
    return Jitted(function, device, float32, on_device)
