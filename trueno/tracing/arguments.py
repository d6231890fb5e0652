"""`Arguments`: those of one call, sorted into arrays, numbers and constants."""

from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np

from trueno.backends.selection import given_or_default
from trueno.core.errors import InvalidTypeError, TruenoError
from trueno.graph.op import Array
from trueno.quant.host import as_numbers
from trueno.runtime.buffer import Buffer
from trueno.runtime.device import Device
from trueno.tracing import trees
from trueno.tracing.numbers import is_number, plain

_DLPACK_CPU = 1


def is_array(x: object) -> bool:
    return isinstance(x, np.ndarray | Buffer)


class Arguments:
    def __init__(self, args: Any, options: Any, device: Device | None) -> None:
        """Without a `device`, that of the first `Buffer` is used, or else the default."""
        buffers = (x for x in trees.leaves((args, options)) if isinstance(x, Buffer))
        self.device = given_or_default(device or next((x.device for x in buffers), None))
        #: `(args, options)`, in which every array is NumPy's or a `Buffer`.
        self.tree = trees.mapped(self._taken, (args, options))
        leaves = trees.leaves(self.tree)
        self.arrays: list[Any] = [x for x in leaves if is_array(x)]
        self.numbers = [x for x in leaves if is_number(x)]
        self.constants = [x for x in leaves if not (is_array(x) or is_number(x))]
        #: Calls that agree in this may share a trace.
        self.signature = (self.device, trees.frozen(_signature, self.tree))

    def _taken(self, x: Any) -> Any:
        if isinstance(x, np.ma.MaskedArray | np.matrix):
            raise InvalidTypeError(f"jit takes plain arrays, not a {type(x).__name__}")
        if is_array(x):
            return x
        if hasattr(x, "__dlpack__"):
            return _shared(x, self.device)
        if not isinstance(x, Hashable | slice):
            raise InvalidTypeError(
                f"jit: an argument is an array, a Buffer, or a constant that hashes, "
                f"not a {type(x).__name__}"
            )
        return plain(x)


def _shared(foreign: Any, device: Device) -> Array | Buffer:
    """Another library's array, in its own memory. If it has to be copied, it is read-only."""
    if foreign.__dlpack_device__()[0] != _DLPACK_CPU:
        with suppress(TruenoError):
            return device.adopt(foreign)
    else:
        with suppress(BufferError, RuntimeError, TypeError):
            # PyTorch does not export a tensor that tracks gradients.
            return np.from_dlpack(foreign.detach() if hasattr(foreign, "detach") else foreign)
    copy = as_numbers(foreign).view()
    copy.flags.writeable = False
    return copy


def _signature(x: Any) -> object:
    if isinstance(x, Buffer):
        return Buffer, x.shape, x.dtype
    if isinstance(x, np.ndarray):
        # Strides decide whether a reshape is a view.
        strides = None if x.flags.c_contiguous else x.strides
        return np.ndarray, x.shape, x.dtype, strides, x.flags.writeable
    if is_number(x):
        return type(x)
    # 0.0 == -0.0, but they compute differently.
    return type(x), repr(x) if isinstance(x, float | np.floating | slice) else x
