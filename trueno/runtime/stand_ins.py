"""How a device in the host's memory works on the caller's arrays, with no copy in or out."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from trueno.core.dtypes import DTYPES
from trueno.quant.formats import is_packed
from trueno.quant.tensor import HostTensor
from trueno.runtime.buffer import Buffer, memory_of, pieces_of
from trueno.runtime.driver import Bytes, Driver


class StandIns:
    """For the inputs and outputs of a plan that holds no values between runs."""

    def __init__(self, driver: Driver, ends: Iterable[Buffer]) -> None:
        """Make it before the plan has its memory, while only constants have any."""
        self._driver = driver
        uses = Counter(pieces_of(buffer)[0] for buffer in ends if len(pieces_of(buffer)) == 1)
        # An output that is also an input, another output or a constant has to be copied.
        self._free = {memory for memory, n in uses.items() if n == 1 and not memory.allocation}

    def for_input(self, buffer: Buffer, data: HostTensor | Buffer) -> Bytes | None:
        """The bytes of `data`, if the device can read them where they are."""
        if not self._is_free(buffer):
            return None
        array = memory_of(data).handle if isinstance(data, Buffer) else data
        stored = np.uint8 if isinstance(data, Buffer) else DTYPES[buffer.dtype].stored.numpy
        if not (isinstance(array, np.ndarray) and array.dtype == stored):
            return None
        if not array.flags.c_contiguous or array.nbytes < buffer.nbytes:
            return None
        raw = array.reshape(-1).view(np.uint8)[: buffer.nbytes]
        raw.flags.writeable = False  # A user's NumPy kernel could write to it.
        return raw if self._driver.can_stand_in(raw) else None

    def for_output(self, buffer: Buffer) -> Bytes | None:
        """A new array, if the device can compute the output in it."""
        return self._driver.new_stand_in(buffer.nbytes) if self._is_free(buffer) else None

    def _is_free(self, buffer: Buffer) -> bool:
        return not is_packed(buffer.dtype) and pieces_of(buffer)[0] in self._free
