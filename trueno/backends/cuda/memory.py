"""Device memory.

It comes straight from cudaMalloc. CuPy's pool belongs to the application, which may replace it,
and it keeps what it is given back.
"""

from typing import Any

import cupy

from trueno.core.errors import OutOfMemoryError

# cudaFree waits for the whole device, so the outputs that a loop makes and drops are reused.
_SPARE_BYTES = 64 << 20
_SPARE_BLOCKS = 256


class Block:
    """The driver's handle: memory at `address`, which stays valid while `owner` lives."""

    def __init__(self, address: int, owner: Any, allocator: "Allocator | None" = None) -> None:
        self.address, self._owner, self._allocator = address, owner, allocator

    def disown(self) -> None:
        """Others may use it on streams of their own, so only cudaFree, which waits, may end it."""
        self._allocator = None

    def __del__(self) -> None:
        if self._allocator:
            self._allocator.keep(self._owner)


class Allocator:
    """For one stream, whose order makes it safe to reuse a block that queued work still reads."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._spares: list[Any] = []
        self._room = _SPARE_BYTES

    def allocate(self, nbytes: int) -> Block:
        memory = next((spare for spare in self._spares if spare.size == nbytes), None)
        if memory is None:
            # Spares that do not fit this request make way for those that will.
            if len(self._spares) >= _SPARE_BLOCKS or self._room < nbytes <= _SPARE_BYTES:
                self._free_spares()
            memory = self._malloc(nbytes)
        else:
            self._spares.remove(memory)
            self._room += nbytes
        return Block(memory.ptr, memory, self)

    def keep(self, memory: Any) -> None:
        if memory.size <= self._room and len(self._spares) < _SPARE_BLOCKS:
            self._spares.append(memory)
            self._room -= memory.size

    def close(self) -> None:
        self._spares, self._room = [], 0

    def _free_spares(self) -> None:
        self._spares, self._room = [], _SPARE_BYTES

    def _malloc(self, nbytes: int) -> Any:
        for _ in range(2):
            try:
                return cupy.cuda.Memory(nbytes)
            except cupy.cuda.runtime.CUDARuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            self._free_spares()
        free, total = cupy.cuda.runtime.memGetInfo()
        raise OutOfMemoryError(
            f"{nbytes:,} more bytes do not fit on {self._name}: {free:,} of its {total:,} are free"
        )


def is_out_of_memory(error: Exception) -> bool:
    """cudaErrorMemoryAllocation and CUDA_ERROR_OUT_OF_MEMORY have the same number."""
    return getattr(error, "status", None) == 2
