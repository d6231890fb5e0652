"""Host memory for native code."""

import numpy as np

from trueno.backends.cpu.llvm.code import LINE_BYTES, SLACK_BYTES
from trueno.core.errors import OutOfMemoryError
from trueno.runtime.driver import Bytes


def aligned(nbytes: int) -> Bytes:
    """Zeros that start on a cache line, and that slack follows."""
    try:
        whole = np.zeros(nbytes + LINE_BYTES + SLACK_BYTES, np.uint8)
    except MemoryError:
        raise OutOfMemoryError(f"the host has no {nbytes:,} bytes to spare") from None
    return whole[-whole.ctypes.data % LINE_BYTES :][:nbytes]
