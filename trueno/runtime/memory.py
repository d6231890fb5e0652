"""Ownership of what a driver creates: it is counted, and is released on the device's worker."""

import itertools
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from trueno.core.errors import StateError
from trueno.core.numbers import round_up
from trueno.runtime.worker import Worker

#: Kernels load 16 bytes at a time, so every allocation is a whole number of those.
ALIGNMENT = 16
#: Shared allocations grow by doubling, but by no more than this at a time.
_LARGEST_STEP = 2**24


class Ledger:
    """Holds the only references to a device's resources."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._resources: dict[int, Any] = {}
        self._keys = itertools.count()
        # A finalizer may interrupt any thread, so it only appends here and takes no lock.
        self._changes: deque[int] = deque()
        self._dropped: deque[int] = deque()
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

    def release_dropped(self) -> None:
        """On the worker. It does this between jobs anyway, but a long job may need the memory."""
        while self._dropped:
            self._resources.pop(self._dropped.popleft(), None)

    def clear(self) -> None:
        self._resources.clear()


class Held:
    """A claim on a resource, which ends when this object is dropped."""

    def __init__(self, ledger: Ledger, key: int, nbytes: int) -> None:
        self._ledger, self._key, self.nbytes = ledger, key, nbytes

    @property
    def value(self) -> Any:
        try:
            return self._ledger._resources[self._key]
        except KeyError:
            raise StateError("the device is closed") from None

    def __del__(self) -> None:
        self._ledger._changes.append(-self.nbytes)
        self._ledger._dropped.append(self._key)
        self._ledger._worker.post(self._ledger.release_dropped)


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


def room_to_grow(group: Sequence[Memory], limit: int) -> Memory:
    """A further member for `group`, so that its allocation also serves somewhat larger shapes."""
    need = max(1, *(memory.nbytes for memory in group))
    rounded = min(1 << (need - 1).bit_length(), round_up(need, _LARGEST_STEP))
    return Memory(max(need, min(rounded, limit)))


class ScratchPool:
    """The temporaries of plans that never run at once, as those of one device do not.

    It keeps nothing alive. Make the largest plan first, and the others need no more.
    """

    def __init__(self) -> None:
        self._allocations: WeakSet[Held] = WeakSet()

    def lend(self, groups: Sequence[Sequence[Memory]]) -> None:
        """Give each group that one fits the tightest allocation, each at most once."""
        free = sorted(self._allocations, key=lambda held: held.nbytes)
        for group in sorted(groups, key=lambda group: -max(x.nbytes for x in group)):
            need = max(memory.nbytes for memory in group)
            if held := next((held for held in free if held.nbytes >= need), None):
                free.remove(held)
                for memory in group:
                    memory.allocation = held

    def take_in(self, groups: Sequence[Sequence[Memory]]) -> None:
        self._allocations.update(held for group in groups if (held := group[0].allocation))


_POOLS: WeakKeyDictionary[object, ScratchPool] = WeakKeyDictionary()


def pool_of(device: object) -> ScratchPool:
    """The one that all of a device's functions and networks share."""
    return _POOLS.setdefault(device, ScratchPool())
