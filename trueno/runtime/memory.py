"""Ownership of what a driver creates: it is counted, and is released on the device's worker."""

import itertools
import threading
from collections import deque
from functools import partial
from typing import Any

from trueno.core.errors import StateError
from trueno.runtime.worker import Worker

#: Kernels load 16 bytes at a time, so every allocation is a whole number of those.
ALIGNMENT = 16


class Ledger:
    """Holds the only references to a device's resources."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._resources: dict[int, Any] = {}
        self._keys = itertools.count()
        # A finalizer may interrupt any thread, so it only appends here and takes no lock.
        self._changes: deque[int] = deque()
        self._total = 0
        self._lock = threading.Lock()

    @property
    def bytes_in_use(self) -> int:
        with self._lock:
            while self._changes:
                self._total += self._changes.popleft()
            return 0 if self._worker.is_stopped else self._total

    def hold(self, resource: Any, nbytes: int = 0) -> "Held":
        key = next(self._keys)
        self._resources[key] = resource
        self._changes.append(nbytes)
        return Held(self, key, nbytes)

    def clear(self) -> None:
        self._resources.clear()


class Held:
    """A claim on a resource, which ends when this object is dropped."""

    def __init__(self, ledger: Ledger, key: int, nbytes: int) -> None:
        self._ledger, self._key, self._nbytes = ledger, key, nbytes
        self._release = partial(ledger._resources.pop, key, None)

    @property
    def value(self) -> Any:
        try:
            return self._ledger._resources[self._key]
        except KeyError:
            raise StateError("the device is closed") from None

    def __del__(self) -> None:
        self._ledger._changes.append(-self._nbytes)
        self._ledger._worker.post(self._release)


class Memory:
    """The bytes of one tensor. A program's temporaries get their allocation once it is planned."""

    def __init__(self, nbytes: int, allocation: Held | None = None) -> None:
        self.nbytes = nbytes
        self.allocation = allocation

    @property
    def handle(self) -> Any:
        if self.allocation is None:
            raise StateError("this buffer has no contents while its program is being recorded")
        return self.allocation.value


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)
