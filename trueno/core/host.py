"""Where Linux, macOS and Windows differ as hosts. Files are in `files.py`."""

import ctypes
import os
import sys
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

#: On Windows, Ctrl-C does not end a wait for a lock or a queue. So a thread that a user may want to
#: interrupt waits this many seconds at a time.
WAIT_SLICE = 0.1
#: How the names in /dev start through which Linux's drivers reach a GPU, WSL's and phones' too.
_GPU_FILES = ("dri", "dxg", "galcore", "kfd", "kgsl", "mali", "nvgpu", "nvhost", "nvidia", "pvr")


class InterruptibleFuture(Future[T]):
    def result(self, timeout: float | None = None) -> T:
        while timeout is None and not self.done():
            with suppress(TimeoutError):
                self.exception(WAIT_SLICE)
        return super().result(timeout)


def host_memory_bytes() -> int | None:
    """Physical memory: the limit for devices that live in it, which the system would overcommit."""
    if sys.platform == "win32":
        # MEMORYSTATUSEX: its own size, then the total.
        status = (ctypes.c_uint64 * 8)(64)
        return int(status[1]) if ctypes.windll.kernel32.GlobalMemoryStatusEx(status) else None
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (ValueError, OSError):
        return None


def has_no_gpu(devices: str = "/dev") -> bool:
    """Whether that is certain without asking a driver, which it can be only on Linux."""
    with suppress(OSError):
        names = os.listdir(devices)
        return sys.platform == "linux" and not any(x.startswith(_GPU_FILES) for x in names)
    return False
