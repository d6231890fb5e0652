"""The one thread that makes a device's driver calls, so that callers' event loops stay free."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from trueno.core.errors import StateError
from trueno.core.host import InterruptibleFuture

T = TypeVar("T")


#: On a worker's thread, `errands` is that worker's queue of them.
_this_thread = threading.local()


class Worker:
    """Runs jobs in order. A job always runs to its end: cancelling only stops the waiting."""

    def __init__(self) -> None:
        # SimpleQueue.put is reentrant, so finalizers may post.
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        #: Jobs from other workers, which this one also runs while it waits for one of them.
        self._errands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._lock = threading.RLock()
        #: Held while a job runs, by the worker's thread or by one that has borrowed its turn.
        self._turn = threading.Lock()
        self._borrower: threading.Thread | None = None
        self._process = os.getpid()
        self._stopped = False
        self._thread = threading.Thread(target=self._serve, name="trueno-device", daemon=True)
        self._thread.start()

    @property
    def is_stopped(self) -> bool:
        return self._stopped

    @property
    def is_current(self) -> bool:
        return threading.current_thread() in (self._thread, self._borrower)

    @property
    def is_wanted(self) -> bool:
        """Whether jobs are waiting, for which a long one should make way."""
        return not self._jobs.empty()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child of the one that has the thread."""
        return os.getpid() != self._process

    def check_process(self) -> None:
        if self.is_inherited:
            raise StateError("a device does not survive fork(); open it in the child, or use spawn")

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        is_errand = hasattr(_this_thread, "errands") and not self.is_current
        future: Future[T] = _ErrandFuture() if is_errand else InterruptibleFuture()
        future.set_running_or_notify_cancel()
        if self.is_current:
            _settle(future, function, args)
            return future
        self.check_process()
        with self._lock:
            if self._stopped:
                raise StateError("the device is closed")
            job = partial(_settle, future, function, args)
            if is_errand:
                self._errands.put(job)
            self._jobs.put(self._run_errands if is_errand else job)
        return future

    def submit_here(self, function: Callable[..., T], *args: Any) -> Future[T]:
        """`submit`, but on the calling thread if the worker is idle, which saves waking it.

        It is for a driver that any thread may call.
        """
        if not self._turn.acquire(blocking=False):
            return self.submit(function, *args)
        try:
            if self._jobs.empty() and self._errands.empty() and not self._stopped:
                self._borrower = threading.current_thread()
            return self.submit(function, *args)
        finally:
            self._borrower = None
            self._turn.release()

    def call(self, function: Callable[..., T], *args: Any) -> T:
        return self.submit(function, *args).result()

    def post(self, job: Callable[[], object]) -> None:
        """Queue a job that cannot fail, and that nobody waits for."""
        self._jobs.put(job)

    def stop(self, last: Callable[[], object]) -> None:
        """Finish the jobs that are queued, then `last`."""
        if self.is_inherited:
            return
        with self._lock:
            if self._stopped:
                return
            self._stopped = True
            self._jobs.put(last)
            self._jobs.put(None)
        if not self.is_current:
            self._thread.join()

    def _run_errands(self) -> None:
        while not self._errands.empty():
            self._errands.get()()

    def _serve(self) -> None:
        _this_thread.errands = self._errands
        while job := self._jobs.get():
            with self._turn:
                job()
            del job  # It may hold the last reference to a buffer.


class _ErrandFuture(Future[T]):
    """What one worker waits for of another. Two that wait for each other would wait for ever, so
    it runs its own errands meanwhile."""

    def result(self, timeout: float | None = None) -> T:
        errands = _this_thread.errands
        self.add_done_callback(lambda _: errands.put(lambda: None))
        while not self.done():
            errands.get()()
        return super().result()


def _settle(future: Future[T], function: Callable[..., T], args: tuple[Any, ...]) -> None:
    try:
        future.set_result(function(*args))
    except BaseException as error:
        future.set_exception(error)


async def finished(future: Future[T]) -> T:
    return await asyncio.wrap_future(future)
