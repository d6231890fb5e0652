"""How many threads the CPU backend starts.

The threads of a launch wait for each other. A second thread on one core, or a thread on an
efficiency core, would hold the others up by more than it helps.
"""

import ctypes
import math
import os
import struct
import sys
from contextlib import suppress
from pathlib import Path

from trueno.core.host import control_groups, read_setting

#: What `GetLogicalProcessorInformationEx` is asked for: a record for each physical core.
_RELATION_PROCESSOR_CORE = 0
#: How such a record starts: the relation, the record's size, flags, and the efficiency class.
_CORE_RECORD = struct.Struct("<IIBB")


def usable_threads(root: Path = Path("/")) -> int:
    """One for each physical core that this process may use, within its container's quota.

    OMP_NUM_THREADS lowers that, as it does for NumPy.
    """
    limits = [_physical_cores(root) or os.cpu_count() or 1, *_quotas(root)]
    with suppress(ValueError):
        limits.append(int(os.environ.get("OMP_NUM_THREADS", "")))
    return min(limit for limit in limits if limit > 0)


def _physical_cores(root: Path) -> int:
    """Only the performance cores, on Windows and macOS. It is 0 if the system does not tell."""
    if sys.platform == "win32":
        return windows_cores(ctypes.windll.kernel32)
    if sys.platform == "darwin":
        return macos_cores(ctypes.CDLL(None))
    if sys.platform == "linux":
        siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        return len(
            {read_setting(root / siblings.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)}
        )
    return 0


def windows_cores(kernel32: ctypes.CDLL) -> int:
    """Those of the highest efficiency class, which is Windows' word for the fastest."""
    describe = kernel32.GetLogicalProcessorInformationEx
    size = ctypes.pointer(ctypes.c_uint32(0))
    describe(_RELATION_PROCESSOR_CORE, None, size)  # It fails, and sets the size that it needs.
    records = ctypes.create_string_buffer(size[0])
    if not describe(_RELATION_PROCESSOR_CORE, records, size):
        return 0
    classes, offset = [], 0
    while offset < size[0]:
        _, record_bytes, _, efficiency_class = _CORE_RECORD.unpack_from(records, offset)
        classes.append(efficiency_class)
        offset += record_bytes
    return classes.count(max(classes))


def macos_cores(libc: ctypes.CDLL) -> int:
    """Level 0 has the fastest cores. Before macOS 12 there are no levels."""
    for name in (b"hw.perflevel0.physicalcpu", b"hw.physicalcpu"):
        cores = ctypes.pointer(ctypes.c_int32(0))
        size = ctypes.pointer(ctypes.c_size_t(4))
        if libc.sysctlbyname(name, cores, size, None, ctypes.c_size_t(0)) == 0:
            return int(cores[0])
    return 0


def _quotas(root: Path) -> list[int]:
    """In whole cores, for each control group that has one."""
    quotas = []
    for folder in control_groups("cpu", root):
        version_1 = " ".join(read_setting(folder / f"cpu.cfs_{x}_us") for x in ("quota", "period"))
        with suppress(ValueError):
            quota, period = map(int, (read_setting(folder / "cpu.max") or version_1).split())
            quotas.append(math.ceil(quota / period))
    return quotas
