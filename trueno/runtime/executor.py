"""What front ends use of a device."""

from typing import Any, NamedTuple

from trueno.runtime.driver import Driver, Limits
from trueno.runtime.worker import Worker


class Executor(NamedTuple):
    worker: Worker
    driver: Driver
    limits: Limits


def executor_of(device: Any) -> Executor:
    return Executor(device._worker, device._driver, device._driver.limits)
