"""Where Linux, macOS and Windows differ as hosts. Files are in `files.py`."""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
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


def host_memory_bytes(root: Path = Path("/")) -> int | None:
    """Physical memory, or a container's share of it. The system would let a process ask for more,
    and kill it later."""
    if sys.platform == "win32":
        return _windows_memory()[0]
    sizes = [limit for limit, _ in _container_memory(root)]
    with suppress(ValueError, OSError):
        sizes.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(sizes, default=None)


def host_free_bytes(root: Path = Path("/")) -> int | None:
    """What this process could still fill, counting swap and cached files. macOS does not tell."""
    if sys.platform == "win32":
        return _windows_memory()[1]
    sizes = [max(limit - used, 0) for limit, used in _container_memory(root)]
    kibibytes = _counters(root / "proc/meminfo")
    if "MemAvailable" in kibibytes:
        sizes.append(1024 * (kibibytes["MemAvailable"] + kibibytes.get("SwapFree", 0)))
    return min(sizes, default=None)


def control_groups(controller: str, root: Path) -> set[Path]:
    """The folders of this process's groups and of those above them, in both of Linux's layouts."""
    lines = read_setting(root / "proc/self/cgroup").splitlines()
    groups = [Path(line.split(":", 2)[-1].lstrip("/")) for line in lines] or [Path()]
    mounts = (root / "sys/fs/cgroup", root / "sys/fs/cgroup" / controller)
    return {mount / x for mount in mounts for group in groups for x in (group, *group.parents)}


def read_setting(path: Path) -> str:
    """A file of /proc or /sys, or nothing where the system has none."""
    try:
        return path.read_text("utf-8").strip()
    except OSError:
        return ""


def _container_memory(root: Path) -> Iterator[tuple[int, int]]:
    """Each control group's limit, and what is in use there that the kernel cannot drop."""
    for folder in control_groups("memory", root):
        limit = read_setting(folder / "memory.max") or read_setting(
            folder / "memory.limit_in_bytes"
        )
        if limit.isdecimal():
            counters = _counters(folder / "memory.stat")
            names = ("anon", "shmem") if "anon" in counters else ("total_rss", "total_shmem")
            yield int(limit), sum(counters.get(name, 0) for name in names)


def _counters(path: Path) -> dict[str, int]:
    lines = (line.split() for line in read_setting(path).splitlines())
    return {name.rstrip(":"): int(value) for name, value, *_ in lines}


def _windows_memory() -> tuple[int | None, int | None]:
    """The physical memory, and what can still be committed."""
    # MEMORYSTATUSEX: its own size, then the total and the free part of memory and of the page file.
    status = (ctypes.c_uint64 * 8)(64)
    if sys.platform == "win32" and ctypes.windll.kernel32.GlobalMemoryStatusEx(status):
        return int(status[1]), int(status[4])
    return None, None


def wait_across_fork(lock: threading.Lock) -> None:
    """Make fork() wait for `lock`. A child has no thread that would release it."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )


def has_no_gpu(devices: str = "/dev") -> bool:
    """Whether that is certain without asking a driver, which it can be only on Linux."""
    with suppress(OSError):
        names = os.listdir(devices)
        return sys.platform == "linux" and not any(x.startswith(_GPU_FILES) for x in names)
    return False
