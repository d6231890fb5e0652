"""Clocks: a warm-up first, then the median."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from trueno.batch import BufferId, GpuCommandBatch, plan_of_batch
from trueno.runtime.device import Device
from trueno.runtime.executor import executor_of

#: Starts work on a device, and returns the call that waits for it.
Start = Callable[[], Callable[[], object]]

_SAMPLE_SECONDS, _MOST_RUNS = 0.05, 256


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def warm_median(measure: Callable[[], float], samples: int) -> float:
    measure()
    return statistics.median(measure() for _ in range(samples))


def steady_seconds(start: Start, samples: int) -> float:
    """The time of a run when the next is always queued, so that the device never waits."""

    def run(count: int) -> None:
        wait = start()
        for _ in range(count - 1):
            previous, wait = wait, start()
            previous()
        wait()

    run(1)
    runs = max(1, min(round(_SAMPLE_SECONDS / seconds_of(lambda: run(1))), _MOST_RUNS))
    return statistics.median(seconds_of(lambda: run(runs)) for _ in range(samples)) / runs


def replay_seconds(batch: GpuCommandBatch, outputs: Sequence[BufferId], samples: int) -> float:
    """`steady_seconds` of a batch. Nothing is uploaded or read back."""
    batch.execute_sync(outputs)
    plan = plan_of_batch(batch)
    assert plan is not None
    return executor_of(batch.device).worker.call(
        steady_seconds, lambda: plan.start({}, ()), samples
    )


@contextmanager
def timed_waits(device: Device) -> Iterator[list[tuple[float, float]]]:
    """Wait for each submit at once, and list when each wait began and ended.

    The time between them is then the host's.
    """
    driver, waits = executor_of(device).driver, list[tuple[float, float]]()
    submit = driver.submit

    def submit_and_wait(*arguments: Any, **keywords: Any) -> Callable[[], Any]:
        wait = submit(*arguments, **keywords)
        started = time.perf_counter()
        arrays = wait()
        waits.append((started, time.perf_counter()))
        return lambda: arrays

    vars(driver)["submit"] = submit_and_wait
    try:
        yield waits
    finally:
        del vars(driver)["submit"]
