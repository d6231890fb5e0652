"""Host memory for native code."""

import numpy as np

from trueno.backends.cpu.llvm.code import LINE_BYTES, SLACK_BYTES
from trueno.core.errors import OutOfMemoryError
from trueno.runtime.driver import Bytes

#: No system protects memory in smaller units.
_PAGE_BYTES = 4096


def has_slack(data: Bytes) -> bool:
    """Whether a vector that reaches past its end stays on its last page, and so can be loaded."""
    last_byte = data.ctypes.data + data.size - 1
    return last_byte % _PAGE_BYTES + SLACK_BYTES < _PAGE_BYTES


def aligned(nbytes: int, zeroed: bool = True) -> Bytes:
    """Memory that starts on a cache line, and that slack follows."""
    allocate = np.zeros if zeroed else np.empty
    try:
        whole = allocate(nbytes + LINE_BYTES + SLACK_BYTES, np.uint8)
    except MemoryError:
        raise OutOfMemoryError(f"the host has no {nbytes:,} bytes to spare") from None
    return whole[-whole.ctypes.data % LINE_BYTES :][:nbytes]
