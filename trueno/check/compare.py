"""Runs a case on a device and on the NumPy backend, and compares the two."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueno.backends.selection import open_device
from trueno.batch import BufferId
from trueno.check.case import Build, Case
from trueno.check.random_batch import RandomBatch
from trueno.core.errors import TruenoError
from trueno.kernels.tiles import tiled, tiles_of
from trueno.runtime.device import Device
from trueno.runtime.element_types import types_on


@dataclass(frozen=True)
class Outcome:
    case: Case
    error: float
    #: Why the case did not run.
    failure: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= self.case.tolerance

    def __str__(self) -> str:
        cause = self.failure or f"error {self.error:.1e}, above {self.case.tolerance:.0e}"
        return f"{self.case.group} {self.case.name}: {'ok' if self.passed else cause}"


def check(device: Device, cases: Iterable[Case]) -> Iterator[Outcome]:
    with open_reference() as reference:
        for case in cases:
            if not case.types <= types_on(device):
                continue
            expected = evaluate(reference, case.build)
            try:
                with tiled(device, replace(tiles_of(device), **case.tiles)):
                    found = evaluate(device, case.build)
            except TruenoError as error:
                yield Outcome(case, math.inf, str(error))
            else:
                yield Outcome(case, max(map(relative_error, found, expected)))


def open_reference() -> Device:
    return open_device("cpu", adapter="NumPy", require_gpu=False, fuse=False)


def evaluate(device: Device, build: Build) -> list[NDArray[Any]]:
    batch = RandomBatch(device)
    built = build(batch)
    outputs: Sequence[BufferId] = built if isinstance(built, Sequence) else [built]
    batch.execute_sync(outputs)
    return [batch.read_sync(output) for output in outputs]


def relative_error(found: NDArray[Any], expected: NDArray[Any]) -> float:
    """The worst difference, relative to the value's size plus the typical one. NaN is infinite."""
    if expected.dtype.kind != "f":
        return 0.0 if np.array_equal(found, expected) else math.inf
    wide = expected.astype(np.float64)
    worst = float((np.abs(found - wide) / (np.abs(wide) + np.sqrt(np.mean(wide**2)))).max())
    return math.inf if math.isnan(worst) else worst
