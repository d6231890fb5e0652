"""`Buffer`: a tensor that stays on a device."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from numpy.typing import DTypeLike, NDArray

from trueno.core.errors import InvalidValueError, OutOfMemoryError, UnsupportedError
from trueno.graph.value import Resident
from trueno.quant.formats import element_type, is_packed
from trueno.quant.host import Shape
from trueno.runtime.memory import Memory
from trueno.runtime.worker import Worker, finished

_DLPACK_CPU, _DLPACK_CUDA = 1, 2


class Home(Protocol):
    """What a buffer needs of the executor that made it."""

    worker: Worker

    @property
    def device(self) -> Any: ...
    def read(self, buffer: "Buffer") -> NDArray[Any]: ...
    def share(self, buffer: "Buffer") -> Any: ...
    def over_limit(self, shape: Shape, dtype: str) -> str: ...


class Buffer(Resident):
    """A tensor on a device, from `upload`, `adopt`, `export` or a run. Dropping it frees it."""

    def __init__(
        self, home: Home, shape: Shape, dtype: str, pieces: list[Memory], piece_rows: int = 0
    ) -> None:
        self.device, self.shape, self.dtype = home.device, shape, dtype
        # Weights above the binding limit are several pieces of `piece_rows` rows.
        self._home, self._pieces, self._piece_rows = home, pieces, piece_rows

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """What it takes on the device."""
        return sum(piece.nbytes for piece in self._pieces)

    async def read(self) -> NDArray[Any]:
        """A copy on the host. Weight formats come back as float32."""
        return await finished(self._home.worker.submit(self._home.read, self))

    def read_sync(self) -> NDArray[Any]:
        return self._home.worker.call(self._home.read, self)

    def native(self) -> Any:
        """The same memory as a `cupy.ndarray`, a `wgpu.GPUBuffer` or a NumPy array.

        A bool is a 32-bit integer there.
        """
        if is_packed(self.dtype):
            raise UnsupportedError(f"{self.dtype} is reordered on the device; read() unpacks it")
        return self._home.worker.call(self._home.share, self)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise InvalidValueError("a Buffer cannot become a NumPy array without a copy")
        array = self.read_sync()
        return array if dtype is None else array.astype(dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        info = self.device.info
        is_plain = not is_packed(self.dtype) and element_type(self.dtype).stored_as is None
        if info.backend == "cuda" and is_plain:
            return _DLPACK_CUDA, info.index
        return _DLPACK_CPU, 0

    def __dlpack__(self, **options: Any) -> Any:
        """On CUDA, the memory itself. Elsewhere, a copy on the host."""
        wanted = options.get("dl_device") or self.__dlpack_device__()
        return (self.native() if wanted[0] == _DLPACK_CUDA else self.read_sync()).__dlpack__(
            **options
        )

    @property
    def __cuda_array_interface__(self) -> Any:
        if self.__dlpack_device__()[0] != _DLPACK_CUDA:
            raise AttributeError("__cuda_array_interface__")
        return self.native().__cuda_array_interface__

    def __repr__(self) -> str:
        return (
            f"Buffer({self.dtype}{list(self.shape)}, {self.nbytes:,} bytes on {self.device.info})"
        )


def pieces_of(buffer: Buffer) -> list[Memory]:
    return buffer._pieces


def unallocated(buffers: Iterable[Buffer]) -> list[Memory]:
    """Those of their pieces that have no allocation yet."""
    return [x for buffer in buffers for x in pieces_of(buffer) if x.allocation is None]


def memory_of(buffer: Buffer) -> Memory:
    """Its one piece, for a kernel to bind."""
    if len(buffer._pieces) > 1:
        raise OutOfMemoryError(
            f"{buffer._home.over_limit(buffer.shape, buffer.dtype)}; only the weights of "
            "mul_mat and get_rows may be larger"
        )
    return buffer._pieces[0]


def parts_of(buffer: Buffer) -> Iterator[tuple[int, Buffer]]:
    """Each piece as a tensor of its own, after the place of its start along the first axis."""
    if len(buffer._pieces) == 1:
        yield 0, buffer
        return
    (rows, *rest), step = buffer.shape, buffer._piece_rows
    for first, piece in zip(range(0, rows, step), buffer._pieces, strict=True):
        yield first, Buffer(buffer._home, (min(step, rows - first), *rest), buffer.dtype, [piece])


def as_matrix(buffer: Buffer) -> Buffer:
    """The same memory, with all axes but the last as one."""
    shape = (math.prod(buffer.shape[:-1]), *(buffer.shape[-1:] or (1,)))
    piece_rows = buffer._piece_rows * math.prod(buffer.shape[1:-1])
    return Buffer(buffer._home, shape, buffer.dtype, buffer._pieces, piece_rows)


def share_memory_with(buffer: Buffer, other: Buffer) -> None:
    """Make `buffer`, which has no allocation yet, another name for the values of `other`."""
    buffer._pieces = [memory_of(other)]
