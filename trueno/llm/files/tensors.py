"""Tensors on disk, rearranged lazily, so that conversion holds little more than one at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueno.core.errors import InvalidValueError
from trueno.quant.array import QuantizedArray
from trueno.quant.host import Shape

Floats = NDArray[np.float32]

_PIECE_VALUES = 1 << 22


@dataclass(frozen=True)
class Tensor:
    """A vector, a matrix, or a stack of matrices with one for each expert."""

    shape: Shape
    dtype: str
    #: Yields the vector, or each matrix in turn.
    planes: Callable[[], Iterator[QuantizedArray]]
    #: The values of a short int64 vector, which has no planes.
    integers: list[int] | None = None

    @classmethod
    def of(cls, array: QuantizedArray, release: Callable[[], None] = lambda: None) -> "Tensor":
        """`release` is called after each plane, to give back the memory of a mapped file."""

        def planes() -> Iterator[QuantizedArray]:
            for data in array.data if len(array.shape) == 3 else [array.data]:
                yield QuantizedArray(data, array.dtype, _plane_shape(array.shape))
                release()

        return cls(array.shape, array.dtype, planes)

    @classmethod
    def stack(cls, tensors: Sequence["Tensor"]) -> "Tensor":
        if len(kinds := {(tensor.shape, tensor.dtype) for tensor in tensors}) > 1:
            raise InvalidValueError(f"the experts differ: {' and '.join(map(str, sorted(kinds)))}")
        shape, dtype = kinds.pop()
        return cls((len(tensors), *shape), dtype, lambda: (t.array for t in tensors))

    @classmethod
    def joined(cls, shards: Sequence["Tensor"]) -> "Tensor":
        """A matrix with the rows of each in turn. It is only fit to be written."""
        if len(kinds := {(shard.shape[1:], shard.dtype) for shard in shards}) > 1:
            raise InvalidValueError(f"the shards differ: {' and '.join(map(str, sorted(kinds)))}")
        columns, dtype = kinds.pop()
        rows = sum(shard.shape[0] for shard in shards)
        return cls((rows, *columns), dtype, lambda: (x for t in shards for x in t.planes()))

    @property
    def array(self) -> QuantizedArray:
        parts = [plane.data for plane in self.planes()]
        data = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return QuantizedArray.from_bytes(data, self.dtype, self.shape)

    def pieces(self) -> Iterator[QuantizedArray]:
        """Whole rows as matrices, a few megabytes at a time."""
        columns = self.shape[-1]
        step = max(_PIECE_VALUES // columns, 1)
        for plane in self.planes():
            rows = plane.data.reshape(-1, plane.data.shape[-1])
            for first in range(0, len(rows), step):
                piece = rows[first : first + step]
                yield QuantizedArray(piece, self.dtype, (len(piece), columns))

    def rows(self, chosen: NDArray[Any] | slice) -> "Tensor":
        """Some rows of each matrix, or values of the vector. They stay packed."""
        length, *rest = _plane_shape(self.shape)
        shape = (len(np.arange(length)[chosen]), *rest)

        def select(plane: QuantizedArray) -> QuantizedArray:
            data = plane.data.reshape(length, -1)[chosen]
            return QuantizedArray.from_bytes(data, self.dtype, shape)

        return self._derived(select, shape, self.dtype)

    def columns(self, chosen: NDArray[Any] | slice) -> "Tensor":
        *rest, length = _plane_shape(self.shape)
        return self.map(lambda values: values[..., chosen], (*rest, len(np.arange(length)[chosen])))

    def reshaped(self, shape: Shape) -> "Tensor":
        return Tensor.of(QuantizedArray.from_bytes(self.array.data, self.dtype, shape))

    def transformed(self, function: Callable[[Floats], Any]) -> "Tensor":
        """Apply `function` to all of its values at once, now."""
        return Tensor.of(packed_floats(function(self.array.dequantize())))

    def map(self, function: Callable[[Floats], Any], shape: Shape | None = None) -> "Tensor":
        """Apply `function` to each plane's values. `shape` is that of its result, if another."""

        def apply(plane: QuantizedArray) -> QuantizedArray:
            return packed_floats(function(plane.dequantize()))

        return self._derived(apply, shape or _plane_shape(self.shape), "f32")

    def _derived(
        self, change: Callable[[QuantizedArray], QuantizedArray], shape: Shape, dtype: str
    ) -> "Tensor":
        stacked = self.shape[:1] if len(self.shape) == 3 else ()
        return Tensor((*stacked, *shape), dtype, lambda: map(change, self.planes()))


def packed_floats(values: Any) -> QuantizedArray:
    floats = np.ascontiguousarray(values, "<f4")
    return QuantizedArray.from_bytes(floats.view(np.uint8), "f32", floats.shape)


def _plane_shape(shape: Shape) -> Shape:
    return shape[1:] if len(shape) == 3 else shape
