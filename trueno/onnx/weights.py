"""`Weights`: the one copy on the device of each constant that a network's programs read."""

import hashlib
from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from trueno.graph.op import Array
from trueno.onnx.elements import check_fits
from trueno.runtime.buffer import Buffer
from trueno.runtime.device import Device

T = TypeVar("T")


class Weights:
    """A buffer lasts as long as a program has it."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._lasting: dict[int, Array] = {}
        self._buffers: WeakValueDictionary[Hashable, Buffer] = WeakValueDictionary()
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """For weights in another form than the model's. They last as long as the network."""
        if key not in self._made:
            self._made[key] = make()
        made: T = self._made[key]
        return made

    def keep(self, array: Array) -> None:
        """From now on its views are known by their address, which saves reading them."""
        self._lasting[id(_owner(array))] = array

    def buffer(self, array: Array, dtype: str) -> Buffer:
        source: Hashable = (array.ctypes.data, array.strides)
        if id(_owner(array)) not in self._lasting:
            source = hashlib.sha256(np.ascontiguousarray(array).data).digest()
        key = (source, array.shape, array.dtype, dtype)
        if (buffer := self._buffers.get(key)) is None:
            check_fits("a constant", array, dtype)
            buffer = self._buffers[key] = self.device.upload(array, dtype)
        return buffer


def _owner(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
