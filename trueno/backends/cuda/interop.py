"""Memory that is shared with CuPy, PyTorch and others, without a copy."""

import math
from typing import Any
from weakref import WeakKeyDictionary

import cupy
import numpy as np

from trueno.backends.cuda.memory import Block
from trueno.core.dtypes import DTYPES
from trueno.core.errors import InvalidTypeError, InvalidValueError
from trueno.quant.host import Shape
from trueno.runtime.memory import ALIGNMENT

_DLPACK_ON_GPU = (2, 13)  # kDLCUDA and kDLCUDAManaged
# Another library's array holds only the owner, and must stay valid when the device is closed.
_lent: WeakKeyDictionary[object, Block] = WeakKeyDictionary()


def adopt(
    foreign: Any, shape: Shape | None, dtype: str | None, index: int
) -> tuple[Block, Shape, str]:
    array = _view(foreign)
    found = next((x.stored.name for x in DTYPES.values() if array.dtype == x.stored.numpy), "")
    shape = array.shape if shape is None else shape
    problems = {
        f"it is on GPU {array.device.id}, not {index}": array.device.id != index,
        f"it holds {array.dtype}, which is no element type": not found,
        f"it holds {array.dtype}, but dtype is {dtype!r}": dtype not in (None, found),
        f"its {array.nbytes} bytes are no whole number of 32-bit words": array.nbytes % 4,
        f"it is not contiguous: its strides are {array.strides}": not array.flags.c_contiguous,
        f"its address {array.data.ptr:#x} is not aligned to {ALIGNMENT} bytes": array.data.ptr
        % ALIGNMENT,
        f"its shape is {array.shape}, which is not the size of {shape}": array.size
        != math.prod(shape),
    }
    for problem in (problem for problem, present in problems.items() if present):
        raise InvalidValueError(f"cannot adopt the {type(foreign).__name__}: {problem}")
    return Block(array.data.ptr, (foreign, array)), shape, found


def as_array(block: Block, shape: Shape, dtype: str, owner: object, index: int) -> Any:
    _lent[owner] = block
    kind = np.dtype(DTYPES[dtype].numpy)
    nbytes = kind.itemsize * math.prod(shape)
    memory = cupy.cuda.UnownedMemory(block.address, nbytes, owner, index)
    return cupy.ndarray(shape, kind, cupy.cuda.MemoryPointer(memory, 0))


def _view(foreign: Any) -> Any:
    name = type(foreign).__name__
    try:
        if isinstance(foreign, cupy.ndarray):
            return foreign
        if hasattr(foreign, "__dlpack_device__"):
            if foreign.__dlpack_device__()[0] in _DLPACK_ON_GPU:
                # PyTorch does not export a tensor that tracks gradients.
                return cupy.from_dlpack(foreign.detach() if hasattr(foreign, "detach") else foreign)
        elif hasattr(foreign, "__cuda_array_interface__"):
            return cupy.asarray(foreign)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidValueError(f"cannot adopt the {name}: {error}") from None
    raise InvalidTypeError(
        f"cannot adopt the {name}: it is not an array in a GPU's memory; upload copies others"
    )
