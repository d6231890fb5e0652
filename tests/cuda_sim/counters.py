"""What tests can count: calls, launches, global traffic and bank conflicts."""

from collections import Counter
from dataclasses import dataclass, field

from .memory import Allocation

SECTOR_BYTES = 32


@dataclass(frozen=True)
class SharedAccess:
    """One shared-memory instruction, over one launch."""

    instruction: str
    executions: int  # by whole warps
    conflicts: int  # passes over the banks beyond the fewest possible


@dataclass
class LaunchRecord:
    """A kernel that ran, directly or in a graph. The last three fields need `memory=True`."""

    name: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    dynamic_shared_bytes: int
    is_dependent: bool
    sectors_read: Counter[Allocation] = field(default_factory=Counter)
    sectors_written: Counter[Allocation] = field(default_factory=Counter)
    shared: list[SharedAccess] = field(default_factory=list)

    def bytes_read(self, address: int | None = None) -> int:
        """Bytes requested from the allocation that holds `address`, or from all of them."""
        return _bytes(self.sectors_read, address)

    def bytes_written(self, address: int | None = None) -> int:
        return _bytes(self.sectors_written, address)


@dataclass(eq=False)
class Counters:
    counts_memory: bool
    calls: Counter[str] = field(default_factory=Counter)
    launches: list[LaunchRecord] = field(default_factory=list)

    def bytes_read(self, address: int | None = None) -> int:
        return sum(launch.bytes_read(address) for launch in self._measured())

    def bytes_written(self, address: int | None = None) -> int:
        return sum(launch.bytes_written(address) for launch in self._measured())

    @property
    def shared(self) -> list[SharedAccess]:
        return [access for launch in self._measured() for access in launch.shared]

    def _measured(self) -> list[LaunchRecord]:
        if not self.counts_memory:
            raise ValueError("memory was not counted: use count(memory=True)")
        return self.launches


def _bytes(sectors: Counter[Allocation], address: int | None) -> int:
    return SECTOR_BYTES * sum(
        count for allocation, count in sectors.items() if address is None or address in allocation
    )
