"""The threads that replay a list of launches, in one native call each.

Threads take a launch's tasks from a counter, and move on when all are done. None ever waits for
another that has no task, so a thread that wakes late or shares its core only helps less.
"""

import ctypes
import sys
import threading
from functools import cache
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueno.backends.cpu.llvm.code import LINE_BYTES, WORKSPACE_BYTES, Code, Routine
from trueno.backends.cpu.llvm.compiler import load
from trueno.backends.cpu.llvm.instructions import pause
from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.llvm.values import Pointer, Value
from trueno.backends.cpu.memory import aligned
from trueno.runtime.driver import Bytes


class LaunchRow(NamedTuple):
    """A row of the table that the threads replay."""

    kernel_address: int
    slots_address: int
    tasks: int
    #: The fewest tasks that are worth taking at once.
    grain: int


class _Job(NamedTuple):
    launches: NDArray[np.int64]
    #: A cache line for each launch, with the number of tasks that are taken, and that are done.
    counters: Bytes


#: After this many turns, a thread that waits offers its core: the other may need it to finish.
_SPINS = 2000


class Pool:
    def __init__(self, processor: Processor, threads: int) -> None:
        self.threads = threads
        self._code = load(_replay(processor).text, processor)
        self._replay = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 6)(self._code.address)
        self._workspace = aligned(WORKSPACE_BYTES)
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._helpers = [
            threading.Thread(target=self._help, name="trueno-cpu", daemon=True)
            for _ in range(threads - 1)
        ]
        for helper in self._helpers:
            helper.start()

    def run(self, launches: NDArray[np.int64], width: int) -> None:
        """With at most `width` threads. A helper that comes too late finds no task left."""
        job = _Job(launches, aligned(len(launches) * LINE_BYTES))
        for _ in range(min(width, self.threads) - 1):
            self._jobs.put(job)
        self._work(job, self._workspace)

    def close(self) -> None:
        for _ in self._helpers:
            self._jobs.put(None)
        for helper in self._helpers:
            helper.join()

    def _help(self) -> None:
        workspace = aligned(WORKSPACE_BYTES)
        while job := self._jobs.get():
            self._work(job, workspace)

    def _work(self, job: _Job, workspace: Bytes) -> None:
        addresses = [array.ctypes.data for array in (job.launches, job.counters, workspace)]
        self._replay(*addresses, len(job.launches), self.threads, _yield_address())


@cache
def _replay(processor: Processor) -> Routine:
    code = Code("replay", processor)
    launches, counters, workspace, count, threads, yield_core = code.arguments(
        "*i64", "*i8", "*i8", "i64", "i64", "ptr"
    )

    def read(counter: Pointer) -> Value:
        return code.emit(f"load atomic i64, {counter.address} acquire, align 8", "i64")

    def fetch_add(counter: Pointer, amount: Value) -> Value:
        return code.emit(f"atomicrmw add {counter.address}, {amount} acq_rel", "i64")

    for n in code.range(0, count):
        row = launches + n * len(LaunchRow._fields)
        kernel, slots = row.of("ptr")[0], row.of("ptr")[1]
        tasks, grain = row[2], row[3]
        taken = (counters + n * LINE_BYTES).of("i64")
        done = taken + 1

        done_here = code.variable(0, "i64")
        with code.repeat(lambda: read(taken) < tasks):
            # Long runs first, which stream well, and short ones to finish together.
            remaining = (tasks - read(taken)).max(0)
            share = (remaining // (2 * threads - 1)).max(grain)
            first = fetch_add(taken, share)
            with code.when(first < tasks):
                end = (first + share).min(tasks)
                code.call(kernel, Pointer(slots, "i64"), first, end, workspace)
                done_here.value += end - first
        with code.when(done_here.value > 0):
            fetch_add(done, done_here.value)

        spins = code.variable(0, "i64")
        with code.repeat(lambda: read(done) < tasks):
            pause(code)
            spins.value += 1
            with code.when(spins.value > _SPINS):
                code.call(yield_core)
    return code.finish()


@cache
def _yield_address() -> int | None:
    """Of the system's function that lets another thread have this core."""
    if sys.platform == "win32":
        return ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value
    return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value
