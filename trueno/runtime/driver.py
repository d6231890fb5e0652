"""What a backend provides besides its dispatcher: memory, compilation and submission."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueno.core.errors import UnsupportedError
from trueno.graph.custom import Kernel
from trueno.quant import layout
from trueno.quant.array import QuantizedArray
from trueno.quant.host import Shape
from trueno.runtime.buffer import Buffer

Bytes = NDArray[np.uint8]
#: A backend's own object for an allocation. Dropping the last reference frees the memory.
Handle = Any
#: `Limits.cheap_rows` wherever the host's processor does the work.
CHEAP_ROWS_ON_CPU = 8


@dataclass(frozen=True)
class DeviceInfo:
    backend: str
    name: str
    #: Whether it is no GPU: the CPU, or an adapter that the CPU emulates.
    is_software: bool
    #: The value of `Config.adapter` that picks it, within its backend.
    index: int = 0
    driver: str = ""

    def __str__(self) -> str:
        return f"{self.name} ({self.backend}{', not a GPU' if self.is_software else ''})"


@dataclass(frozen=True)
class Limits:
    """What a device can do and what it has to spare, as its backend knows it."""

    #: The largest buffer that one kernel can address.
    binding_bytes: int
    #: The most that trueno may hold on it, where that is known. The executor lowers it to the
    #: host's memory, if that is what the device uses, and to the setting `memory_limit`.
    memory_bytes: int | None = None
    #: Whether its buffers lie in the host's memory, as a CPU's and an integrated GPU's do.
    shares_host_memory: bool = False
    #: The most that a model should take for its caches unasked, if not a share of what is free.
    cache_bytes: int | None = None
    shared_bytes: int = 0
    buffers_per_kernel: int = 8
    #: Loop iterations that one thread may make, all loops summed.
    iterations: int | None = None
    #: Multiply-adds that a modest device does well within a driver's two-second watchdog.
    products_per_submit: int = 2**39
    #: Of a CPU: about how many multiply-adds its matrix products do in a second.
    products_per_second: float | None = None
    #: A pass over a model's weights takes about as long for this many rows as for one.
    cheap_rows: int = 64
    #: Whether it runs shaders on the host's processor, and so wants few threads and small work.
    is_emulated: bool = False
    #: Its whole memory, whatever `memory_limit` says. The executor fills this in.
    device_bytes: int | None = None


@dataclass(frozen=True)
class Builtin:
    """One of trueno's own kernels, where a `Kernel` is a user's. Equal ones share a pipeline."""

    name: str
    threads: int

    def source(self, language: str) -> str:
        raise NotImplementedError

    def for_launch(self, features: frozenset[str], params: Mapping[str, int | float]) -> "Builtin":
        """The form of it for a driver with these optional paths, and a launch with `params`."""
        return self


@dataclass(frozen=True)
class Launch:
    """One run of a kernel over `grid` workgroups. The kernel picks what it needs by name."""

    kernel: Kernel | Builtin
    buffers: Mapping[str, Buffer]
    params: Mapping[str, int | float]
    grid: int
    #: For the profiler: the node that it serves, and the bytes that it must move.
    label: str = ""
    nbytes: int = 0


#: A launch's grid, and some of its parameters.
Numbers = tuple[int, Mapping[str, int]]


@dataclass(frozen=True)
class Copy:
    source: Handle
    target: Handle
    nbytes: int
    #: In bytes, too.
    source_offset: int = 0
    target_offset: int = 0


class Driver(ABC):
    """One device of one backend. It is created, and always called, on the device's worker.

    Writes and submissions take effect in the order of the calls. Sizes are multiples of 4, and
    never 0.
    """

    info: DeviceInfo
    limits: Limits
    #: The field of a `Kernel` that this backend runs, and its folder of shaders.
    language: str
    #: Whether a recording runs as one unit, which `stats.submits` counts.
    submits_whole = True
    #: Whether it can `renumber`.
    resizes = False
    #: Whether `submit` returns before its work is done.
    queues = True
    #: The optional paths that kernels may take on it.
    features: frozenset[str] = frozenset()

    @abstractmethod
    def allocate(self, nbytes: int, zeroed: bool) -> Handle: ...

    @abstractmethod
    def write(self, handle: Handle, data: Bytes) -> None:
        """Queue a write at the start of `handle`. The caller may reuse `data` at once."""

    @abstractmethod
    def compile(self, kernel: Kernel | Builtin) -> Any:
        """A pipeline, for `record`."""

    @abstractmethod
    def record(self, launches: Sequence[Launch], pipelines: Sequence[Any]) -> Any:
        """All that `submit` needs to run `launches` without creating anything."""

    @abstractmethod
    def submit(
        self,
        recording: Any = None,
        before: Sequence[Copy] = (),
        after: Sequence[Copy] = (),
        reads: Sequence[tuple[Handle, int]] = (),
    ) -> Callable[[], list[Bytes]]:
        """Start the copies `before`, the recording, the copies `after` and the reads.

        The result waits for them, once, and returns a new array for each read.
        """

    @abstractmethod
    def time(self, recording: Any) -> list[float]:
        """Run a recording, and return the seconds that the device spent on each launch."""

    def free_bytes(self) -> int | None:
        """The memory that could still be allocated, where the driver tells."""
        return None

    def settle(self) -> None:  # noqa: B027
        """Release the host memory that queued writes hold, if it is much."""

    def close(self) -> None:  # noqa: B027
        """Wait for the work in flight, and let go of the device."""

    def can_stand_in(self, data: Bytes) -> bool:
        """Whether kernels can work on this memory of the host, and that is worth a copy saved."""
        return False

    def new_stand_in(self, nbytes: int) -> Bytes | None:
        """New memory of the host for a result, on the same conditions."""
        return None

    def renumber(self, recording: Any, launches: Mapping[int, Numbers]) -> None:
        """Gives the recording's launches at these places other numbers."""
        raise NotImplementedError

    def use_stand_ins(self, stand_ins: Sequence[tuple[Handle, Bytes]]) -> None:
        """The next `submit`, and no later one, takes each array for its handle's memory.

        A read of such a handle gives the array itself.
        """
        assert not stand_ins

    def packed_bytes(self, dtype: str, shape: Shape) -> int:
        return layout.packed_bytes(dtype, shape)

    def write_weights(self, handle: Any, weights: QuantizedArray) -> int:
        """In the order that this backend's kernels read. It gives the bytes written."""
        packed = layout.pack(weights)
        self.write(handle, packed)
        return packed.nbytes

    def adopt(
        self, foreign: Any, shape: Shape | None, dtype: str | None
    ) -> tuple[Handle, Shape, str]:
        """Wrap another library's device memory, without copying it."""
        raise UnsupportedError(f"the {self.info.backend} backend adopts no memory; use upload")

    def share(self, handle: Handle, shape: Shape, dtype: str, owner: object) -> Any:
        """The memory as an array of the backend's own library, which keeps `owner` alive."""
        raise UnsupportedError(f"the {self.info.backend} backend shares no memory; use read")
