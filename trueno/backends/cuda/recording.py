"""A list of launches, bound to their arguments and, for replay, captured as a CUDA graph."""

import gc
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, Protocol

import cupy

from trueno.runtime.buffer import memory_of
from trueno.runtime.driver import Launch

# Waiting for a whole device would invalidate a capture that another thread has open.
_capture_lock = threading.Lock()
# Far below the depth of a stream's queue, past which a launch would block.
_TIMED_TOGETHER = 64
_CAPTURE_ATTEMPTS = 5
_SECONDS_BETWEEN_ATTEMPTS = 0.01
# cudaErrorStreamCaptureUnsupported and cudaErrorStreamCaptureInvalidated.
_CAPTURE_WAS_ENDED = (900, 901)


class Bindable(Protocol):
    def bind(self, launch: Launch) -> Callable[[], None]: ...


class Recording:
    def __init__(self, launches: Sequence[Launch], pipelines: Sequence[Bindable]) -> None:
        self._steps = [p.bind(launch) for launch, p in zip(launches, pipelines, strict=True)]
        #: A graph holds addresses and no references, so these keep its memory from being reused.
        self.blocks = {memory_of(x).handle for launch in launches for x in launch.buffers.values()}
        self._graph: Any = None

    def capture(self, stream: Any) -> None:
        """Another library's thread ends a capture if it waits for the whole device, as PyTorch's
        `synchronize` does. If that happens at every attempt, the launches are made one by one."""
        for attempt in range(_CAPTURE_ATTEMPTS):
            time.sleep(attempt * _SECONDS_BETWEEN_ATTEMPTS)
            try:
                with _capture_lock, _without_garbage_collection():
                    self._graph = self._captured(stream)
            except cupy.cuda.runtime.CUDARuntimeError as error:
                if error.status not in _CAPTURE_WAS_ENDED:
                    raise
            else:
                self._graph.upload(stream)
                return
        warnings.warn(
            f"the capture of a CUDA graph was ended {_CAPTURE_ATTEMPTS} times, as it is when "
            "another thread synchronizes the device. This program will launch its kernels one by "
            "one, which is slower",
            RuntimeWarning,
            stacklevel=1,
        )

    def launch(self, stream: Any) -> None:
        if self._graph is not None:
            self._graph.launch(stream)
            return
        for step in self._steps:
            step()

    def time(self, stream: Any, delay: Callable[[int], None]) -> list[float]:
        """`delay(n)` keeps the stream busy for as long as the host takes to queue n launches."""
        seconds = []
        events = [cupy.cuda.Event() for _ in range(min(len(self._steps), _TIMED_TOGETHER) + 1)]
        for first in range(0, len(self._steps), _TIMED_TOGETHER):
            steps = self._steps[first : first + _TIMED_TOGETHER]
            delay(len(steps) + 1)
            events[0].record(stream)
            for step, event in zip(steps, events[1:], strict=False):
                step()
                event.record(stream)
            stream.synchronize()
            spans = pairwise(events[: len(steps) + 1])
            seconds += [cupy.cuda.get_elapsed_time(*span) / 1e3 for span in spans]
        return seconds

    def _captured(self, stream: Any) -> Any:
        # Thread-local mode leaves the application's other threads free to allocate.
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeThreadLocal)
        try:
            self.launch(stream)
        finally:
            graph = stream.end_capture()
        return graph


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A collection could free some CuPy object, which a capturing thread may not do."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def wait_for_every_stream() -> None:
    with _capture_lock:
        cupy.cuda.runtime.deviceSynchronize()
