"""The threads that replay a list of launches, in one native call each.

Threads take a launch's tasks from a counter, and move on when all are done. None ever waits for
another that has no task, so a thread that wakes late or shares its core only helps less.
"""

import ctypes
import math
import os
import sys
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from queue import SimpleQueue

import numpy as np
from numpy.typing import NDArray

from trueno.backends.cpu.llvm.code import LINE_BYTES, WORKSPACE_BYTES, Code, Routine
from trueno.backends.cpu.llvm.compiler import address_of
from trueno.backends.cpu.llvm.instructions import pause
from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.llvm.values import Pointer, Value
from trueno.backends.cpu.memory import aligned

#: A row for each launch: its kernel, its slots, its tasks, and the fewest worth taking at once.
Launches = NDArray[np.int64]
_COLUMNS, _COUNTER_WORDS = 4, LINE_BYTES // 8
#: After this many turns, a thread that waits offers its core: the other may need it to finish.
_SPINS = 2000


class Pool:
    def __init__(self, processor: Processor, threads: int) -> None:
        self.threads = threads
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 6)
        self._replay = signature(address_of(replay(processor).text, processor))
        self._workspace = aligned(WORKSPACE_BYTES)
        self._jobs: SimpleQueue[tuple[Launches, NDArray[np.uint8]] | None] = SimpleQueue()
        self._helpers = [
            threading.Thread(target=self._help, name="trueno-cpu", daemon=True)
            for _ in range(threads - 1)
        ]
        for helper in self._helpers:
            helper.start()

    def run(self, launches: Launches, width: int) -> None:
        """With at most `width` threads. A helper that comes too late finds no task left."""
        job = launches, aligned(len(launches) * LINE_BYTES)
        for _ in range(min(width, self.threads) - 1):
            self._jobs.put(job)
        self._work(*job, self._workspace)

    def close(self) -> None:
        for _ in self._helpers:
            self._jobs.put(None)
        for helper in self._helpers:
            helper.join()

    def _help(self) -> None:
        workspace = aligned(WORKSPACE_BYTES)
        while job := self._jobs.get():
            self._work(*job, workspace)

    def _work(
        self, launches: Launches, counters: NDArray[np.uint8], own: NDArray[np.uint8]
    ) -> None:
        addresses = (array.ctypes.data for array in (launches, counters, own))
        self._replay(*addresses, len(launches), self.threads, _give_way())


@cache
def replay(processor: Processor) -> Routine:
    code = Code("replay", processor)
    launches, counters, workspace, count, threads, give_way = code.arguments(
        "*i64", "*i64", "*i8", "i64", "i64", "ptr"
    )

    def read(counter: Pointer) -> Value:
        return code.emit(f"load atomic i64, {counter.address} acquire, align 8", "i64")

    def add(counter: Pointer, amount: Value) -> Value:
        return code.emit(f"atomicrmw add {counter.address}, {amount} acq_rel", "i64")

    for n in code.range(0, count):
        launch, taken = launches + n * _COLUMNS, counters + n * _COUNTER_WORDS
        kernel, slots, done = launch.of("ptr")[0], launch.of("ptr")[1], taken + 1
        tasks, grain = launch[2], launch[3]
        mine, spins = code.variable(0, "i64"), code.variable(0, "i64")
        with code.repeat(lambda: read(taken) < tasks):
            # Long runs first, which stream well, and short ones to finish together.
            share = ((tasks - read(taken)).max(0) // (2 * threads - 1)).max(grain)
            first = add(taken, share)
            with code.when(first < tasks):
                end = (first + share).min(tasks)
                code.call(kernel, Pointer(slots, "i64"), first, end, workspace)
                mine.value += end - first
        with code.when(mine.value > 0):
            add(done, mine.value)
        with code.repeat(lambda: read(done) < tasks):
            pause(code)
            spins.value += 1
            with code.when(spins.value > _SPINS):
                code.call(give_way)
    return code.finish()


@cache
def _give_way() -> int | None:
    if sys.platform == "win32":
        return ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value
    return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value


def usable_threads(root: Path = Path("/")) -> int:
    """One for each core that this process may use, within its container's quota.

    OMP_NUM_THREADS lowers that, as it does for NumPy.
    """
    affinity = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    limits = [len({_read(root / topology.format(cpu)) or cpu for cpu in affinity(0)})]
    for folder in _control_groups(root):
        old = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        with suppress(ValueError):
            quota, period = map(int, (_read(folder / "cpu.max") or old).split())
            limits.append(math.ceil(quota / period))
    with suppress(ValueError):
        limits.append(int(os.environ.get("OMP_NUM_THREADS", "")))
    return min(limit for limit in limits if limit > 0)


def _control_groups(root: Path) -> list[Path]:
    """The folders of this process's groups and of those above them, in both of Linux's layouts."""
    lines = _read(root / "proc/self/cgroup").splitlines()
    groups = [Path(line.split(":", 2)[-1].lstrip("/")) for line in lines] or [Path()]
    mounts = (root / "sys/fs/cgroup", root / "sys/fs/cgroup/cpu")
    return [*{mount / x for mount in mounts for group in groups for x in (group, *group.parents)}]


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8").strip()
    except OSError:
        return ""
