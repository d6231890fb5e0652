"""A list of launches, bound to their arguments and, for replay, captured as a CUDA graph."""

import gc
import threading
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Protocol

import cupy

from trueno.runtime.buffer import memory_of
from trueno.runtime.driver import Launch

# Waiting for a whole device would invalidate a capture that another thread has open.
_capture_lock = threading.Lock()
# Far below the depth of a stream's queue, past which a launch would block.
_TIMED_TOGETHER = 64


class Bindable(Protocol):
    def bind(self, launch: Launch) -> Callable[[], None]: ...


class Recording:
    def __init__(self, launches: Sequence[Launch], pipelines: Sequence[Bindable]) -> None:
        self._steps = [p.bind(launch) for launch, p in zip(launches, pipelines, strict=True)]
        #: A graph holds addresses and no references, so these keep its memory from being reused.
        self.blocks = {memory_of(x).handle for launch in launches for x in launch.buffers.values()}
        self._graph: Any = None

    def capture(self, stream: Any) -> None:
        with _capture_lock:
            # A collection could free some CuPy object, which this thread may not do meanwhile.
            was_collecting = gc.isenabled()
            gc.disable()
            try:
                self._graph = self._captured(stream)
            finally:
                if was_collecting:
                    gc.enable()
        self._graph.upload(stream)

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


def wait_for_every_stream() -> None:
    with _capture_lock:
        cupy.cuda.runtime.deviceSynchronize()
