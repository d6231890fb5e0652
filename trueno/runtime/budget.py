"""`MemoryBudget`: how much more a device may take. Running out is an error, and never a crash."""

import os
from dataclasses import replace
from weakref import WeakValueDictionary

from trueno.core.errors import OutOfMemoryError
from trueno.core.host import host_free_bytes, host_memory_bytes
from trueno.runtime.driver import Driver
from trueno.runtime.memory import Ledger

#: Asking the system what is free takes a while, so smaller requests only count against the limit.
_ASKED_FROM_BYTES = 16 << 20

#: Those of the devices that live in the host's memory, which they have only once between them.
_host_ledgers: WeakValueDictionary[int, Ledger] = WeakValueDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_host_ledgers.clear)


class MemoryBudget:
    """It is used on the device's worker."""

    def __init__(self, driver: Driver, ledger: Ledger, memory_limit: int | None) -> None:
        self._driver, self._ledger, self._memory_limit = driver, ledger, memory_limit
        self._host_bytes = None
        if driver.limits.shares_host_memory:
            self._host_bytes = host_memory_bytes()
            _host_ledgers[id(ledger)] = ledger
        whole = _least(driver.limits.memory_bytes, self._host_bytes)
        most = _least(whole, memory_limit)
        driver.limits = replace(driver.limits, memory_bytes=most, device_bytes=whole)

    def usable_bytes(self) -> int | None:
        return _least(
            self._left_of_limit(), self._left_of_host(ask=True), self._driver.free_bytes()
        )

    def check(self, nbytes: int) -> None:
        """Refuse what would pass the limit. A driver with less to give says so by itself."""
        refusal = f"{nbytes:,} more bytes do not fit on {self._driver.info.name}"
        limit, left = self._driver.limits.memory_bytes, self._left_of_limit()
        if left is not None and nbytes > left:
            has = "its memory_limit is" if limit == self._memory_limit else "it has"
            raise OutOfMemoryError(
                f"{refusal}: {has} {limit:,}, of which trueno uses {self._ledger.bytes_in_use:,}"
            )
        left = self._left_of_host(ask=nbytes >= _ASKED_FROM_BYTES)
        if left is not None and nbytes > left:
            raise OutOfMemoryError(f"{refusal}: the host's memory has {left:,} left")

    def _left_of_limit(self) -> int | None:
        limit = self._driver.limits.memory_bytes
        return None if limit is None else max(limit - self._ledger.bytes_in_use, 0)

    def _left_of_host(self, ask: bool) -> int | None:
        return None if self._host_bytes is None else _left_of(self._host_bytes, ask)


def host_bytes_left() -> int | None:
    """What all devices that live in the host's memory could still take together."""
    total = host_memory_bytes()
    return None if total is None else _left_of(total, ask=True)


def _left_of(host_bytes: int, ask: bool) -> int | None:
    """The system counts a page only once it is written, so what trueno holds counts too."""
    # A copy of the references, since another thread may open a device meanwhile.
    ledgers = [reference() for reference in _host_ledgers.valuerefs()]
    held = sum(ledger.bytes_in_use for ledger in ledgers if ledger)
    return _least(max(host_bytes - held, 0), host_free_bytes() if ask else None)


def _least(*sizes: int | None) -> int | None:
    return min((size for size in sizes if size is not None), default=None)
