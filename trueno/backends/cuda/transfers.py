"""Copies between the host and the device. They pass through pinned memory, which never blocks."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import cupy
import numpy as np

from trueno.backends.cuda.memory import Block
from trueno.core.numbers import round_up
from trueno.runtime.driver import Bytes
from trueno.runtime.memory import ALIGNMENT

_runtime = cupy.cuda.runtime
_SEGMENTS, _SEGMENT_BYTES = 3, 2 << 20
_KEPT_LANDINGS, _LEAST_LANDING_BYTES, _MOST_LANDING_BYTES = 4, 1 << 16, 32 << 20


class _Pinned:
    """Pinned bytes, and an event that marks the end of the device's last use of them."""

    def __init__(self, nbytes: int) -> None:
        memory = cupy.cuda.PinnedMemory(nbytes)
        self.bytes: Bytes = np.frombuffer(cupy.cuda.PinnedMemoryPointer(memory, 0), "u1", nbytes)
        self.address: int = self.bytes.ctypes.data
        self.done = cupy.cuda.Event(disable_timing=True)


class Uploads:
    """A ring of segments. The host fills one while the device drains the others, and no byte is
    reused before its copy has ended, however many runs are in flight."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._ring = [_Pinned(_SEGMENT_BYTES) for _ in range(_SEGMENTS)]
        self._used = 0

    def write(self, block: Block, data: Bytes) -> None:
        for first in range(0, data.nbytes, _SEGMENT_BYTES):
            piece = data[first : first + _SEGMENT_BYTES]
            if self._used + piece.nbytes > _SEGMENT_BYTES:
                self._turn()
            segment = self._ring[0]
            segment.bytes[self._used : self._used + piece.nbytes] = piece
            source, kind = segment.address + self._used, _runtime.memcpyHostToDevice
            _runtime.memcpyAsync(
                block.address + first, source, piece.nbytes, kind, self._stream.ptr
            )
            self._used += round_up(piece.nbytes, ALIGNMENT)

    def _turn(self) -> None:
        self._ring[0].done.record(self._stream)
        self._ring.append(self._ring.pop(0))
        self._ring[0].done.synchronize()
        self._used = 0


class Downloads:
    """Each run in flight has a landing of its own, which later runs reuse."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._idle: list[_Pinned] = []

    def start(self, reads: Sequence[tuple[Block, int]]) -> Callable[[], list[Bytes]]:
        """The result waits for all that is queued so far, and no longer."""
        offsets = list(accumulate((round_up(size, ALIGNMENT) for _, size in reads), initial=0))
        # Pinning a large area takes longer than the driver's own staging of it.
        is_staged = offsets[-1] <= _MOST_LANDING_BYTES
        landing = self._take(offsets[-1] if is_staged else 0)
        targets = [
            landing.bytes[offset : offset + size] if is_staged else np.empty(size, np.uint8)
            for (_, size), offset in zip(reads, offsets, strict=False)
        ]
        for (block, size), target in zip(reads, targets, strict=True):
            kind = _runtime.memcpyDeviceToHost
            _runtime.memcpyAsync(target.ctypes.data, block.address, size, kind, self._stream.ptr)
        landing.done.record(self._stream)

        def wait() -> list[Bytes]:
            landing.done.synchronize()
            arrays = [target.copy() for target in targets] if is_staged else targets
            self._idle = [landing, *self._idle][:_KEPT_LANDINGS]
            return arrays

        return wait

    def _take(self, nbytes: int) -> _Pinned:
        if fitting := [landing for landing in self._idle if landing.bytes.nbytes >= nbytes]:
            smallest = min(fitting, key=lambda landing: landing.bytes.nbytes)
            self._idle.remove(smallest)
            return smallest
        return _Pinned(round_up(nbytes or 1, _LEAST_LANDING_BYTES))
