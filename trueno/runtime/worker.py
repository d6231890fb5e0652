"""The one thread that makes a device's driver calls, so that callers' event loops stay free."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from trueno.core.errors import StateError
from trueno.core.host import InterruptibleFuture

T = TypeVar("T")


class Worker:
    """Runs jobs in order. A job always runs to its end: cancelling only stops the waiting."""

    def __init__(self) -> None:
        # SimpleQueue.put is reentrant, so finalizers may post.
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._stopped = False
        self._thread = threading.Thread(target=self._serve, name="trueno-device", daemon=True)
        self._thread.start()

    @property
    def is_stopped(self) -> bool:
        return self._stopped

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    @property
    def is_wanted(self) -> bool:
        """Whether jobs are waiting, for which a long one should make way."""
        return not self._jobs.empty()

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        future: Future[T] = InterruptibleFuture()
        future.set_running_or_notify_cancel()
        if self.is_current:
            _settle(future, function, args)
            return future
        if os.getpid() != self._process:
            raise StateError("a device does not survive fork(); open it in the child, or use spawn")
        with self._lock:
            if self._stopped:
                raise StateError("the device is closed")
            self._jobs.put(lambda: _settle(future, function, args))
        return future

    def call(self, function: Callable[..., T], *args: Any) -> T:
        return self.submit(function, *args).result()

    def post(self, job: Callable[[], object]) -> None:
        """Queue a job that cannot fail, and that nobody waits for."""
        self._jobs.put(job)

    def stop(self, last: Callable[[], object]) -> None:
        """Finish the jobs that are queued, then `last`."""
        with self._lock:
            if self._stopped:
                return
            self._stopped = True
            self._jobs.put(last)
            self._jobs.put(None)
        if not self.is_current and os.getpid() == self._process:
            self._thread.join()

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # It may hold the last reference to a buffer.


def _settle(future: Future[T], function: Callable[..., T], args: tuple[Any, ...]) -> None:
    try:
        future.set_result(function(*args))
    except BaseException as error:
        future.set_exception(error)


async def finished(future: Future[T]) -> T:
    return await asyncio.wrap_future(future)
