"""`Buffer`: a tensor that stays on a device."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike, NDArray

from trueno.core.errors import InvalidValueError, OutOfMemoryError, UnsupportedError
from trueno.graph.node import Resident
from trueno.quant.host import Shape
from trueno.quant.tensor import PLAIN_TYPES
from trueno.runtime.memory import Memory
from trueno.runtime.worker import finished

if TYPE_CHECKING:
    from trueno.runtime.device import Device

_DLPACK_CPU, _DLPACK_CUDA = 1, 2


class Buffer(Resident):
    """A tensor on a device, from `upload`, `adopt`, `export` or a run. Dropping it frees it."""

    def __init__(
        self, device: "Device", shape: Shape, dtype: str, pieces: list[Memory], piece_rows: int = 0
    ) -> None:
        self.device, self.shape, self.dtype = device, shape, dtype
        # A matrix above the binding limit is several pieces of `piece_rows` rows.
        self._pieces, self._piece_rows = pieces, piece_rows

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self._pieces)

    async def read(self) -> NDArray[Any]:
        """A copy on the host. Weight formats come back as float32."""
        return await finished(self.device._worker.submit(self.device._read, self))

    def read_sync(self) -> NDArray[Any]:
        return self.device._worker.call(self.device._read, self)

    def native(self) -> Any:
        """The same memory as a `cupy.ndarray`, a `wgpu.GPUBuffer` or a NumPy array."""
        if self.dtype not in PLAIN_TYPES:
            raise UnsupportedError(f"{self.dtype} is reordered on the device; read() unpacks it")
        driver = self.device._driver
        return self.device._worker.call(
            lambda: driver.share(self._memory.handle, self.shape, self.dtype, self)
        )

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise InvalidValueError("a Buffer cannot become a NumPy array without a copy")
        array = self.read_sync()
        return array if dtype is None else array.astype(dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        info = self.device.info
        shared = info.backend == "cuda" and self.dtype in PLAIN_TYPES
        return (_DLPACK_CUDA, info.index) if shared else (_DLPACK_CPU, 0)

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

    @property
    def _memory(self) -> Memory:
        if len(self._pieces) > 1:
            raise OutOfMemoryError(
                f"{self.device._over_limit(self.shape, self.dtype)}; only the weights of "
                "mul_mat and get_rows may be larger"
            )
        return self._pieces[0]

    def _parts(self) -> Iterator[tuple[int, "Buffer"]]:
        """Each piece as a matrix of its own, after the number of its first row."""
        if len(self._pieces) == 1:
            yield 0, self
            return
        rows, columns = self.shape
        for first, piece in zip(range(0, rows, self._piece_rows), self._pieces, strict=True):
            shape = (min(self._piece_rows, rows - first), columns)
            yield first, Buffer(self.device, shape, self.dtype, [piece])

    def __repr__(self) -> str:
        return (
            f"Buffer({self.dtype}{list(self.shape)}, {self.nbytes:,} bytes on {self.device.info})"
        )
