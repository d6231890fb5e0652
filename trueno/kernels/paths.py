"""Optional paths: faster ways to do some work, which a device takes once it has proved them.

Drivers and compilers are known to get such paths wrong with no error, and kernels are written
without every card at hand. So each path is checked on its first use. One that fails is switched
off, with one warning, until the driver or the kernels change.
"""

import hashlib
import json
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from trueno.core.errors import DeviceError, TruenoError
from trueno.core.files import atomic_path, cache_directory
from trueno.graph.builder import ComputeGraph
from trueno.kernels.templates import kernel_version
from trueno.runtime.device import Device
from trueno.runtime.executor import executor_of


@dataclass(frozen=True)
class OptionalPath:
    name: str
    #: Builds small work that takes the path where it may, and returns the results.
    trial: Callable[[ComputeGraph, Device, np.random.Generator], Sequence[Any]]
    #: How far a result may be from the plain path's, as a share of its largest value.
    tolerance: float


class Verdicts:
    """Which checks a device has passed. They are kept on disk, under a digest of `identity`."""

    def __init__(self, device_name: str, identity: object) -> None:
        digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
        self._device_name = device_name
        self._file = cache_directory() / "probes" / f"{digest}.json"
        self._known = self._stored()

    def passes(self, name: str, check: Callable[[], bool]) -> bool:
        """`check` runs only if there is no verdict yet."""
        if name not in self._known:
            self._known[name] = check()
            # At once, since a path that a driver refuses may take the device with it.
            with suppress(TruenoError), atomic_path(self._file) as partial:
                partial.write_text(json.dumps(self._known), "utf-8")
            if not self._known[name]:
                warnings.warn(
                    f"{self._device_name} fails the check of {name}, so slower kernels that do "
                    "without it will run. A new driver is checked again",
                    RuntimeWarning,
                    stacklevel=1,
                )
        return self._known[name]

    def _stored(self) -> dict[str, bool]:
        with suppress(OSError, ValueError, AttributeError, RecursionError):
            found = json.loads(self._file.read_bytes())
            return {name: verdict for name, verdict in found.items() if isinstance(verdict, bool)}
        return {}


_verdicts: WeakKeyDictionary[Device, Verdicts] = WeakKeyDictionary()
_forced: WeakKeyDictionary[Device, Callable[[str], bool]] = WeakKeyDictionary()


def may_take(device: Device, path: OptionalPath) -> bool:
    """The first call runs the path's trial, with the path and without. It needs the worker."""
    if device in _forced:
        return _forced[device](path.name)
    if device not in _verdicts:
        info, language = device.info, executor_of(device).driver.language
        identity = [info.backend, info.name, info.driver, kernel_version(language)]
        _verdicts[device] = Verdicts(info.name, identity)
    return _verdicts[device].passes(path.name, lambda: _agrees_with_plain_path(device, path))


@contextmanager
def forced(device: Device, others: bool = True, **by_name: bool) -> Iterator[None]:
    """Take or leave paths without a check: those that are named, and all the `others`."""
    before = _forced.pop(device, None)
    _forced[device] = lambda name: by_name.get(name, others)
    try:
        yield
    finally:
        del _forced[device]
        if before:
            _forced[device] = before


def _agrees_with_plain_path(device: Device, path: OptionalPath) -> bool:
    expected = _trial_results(device, path, is_taken=False)
    try:
        found = _trial_results(device, path, is_taken=True)
    except DeviceError:
        return False
    return all(
        np.abs(result - plain).max() <= path.tolerance * np.abs(plain).max()
        for result, plain in zip(found, expected, strict=True)
    )


def _trial_results(device: Device, path: OptionalPath, is_taken: bool) -> list[NDArray[Any]]:
    executor = executor_of(device)
    # A device's statistics count its user's work.
    counts, executor.counts = executor.counts, Counter()
    try:
        # With no other path, so that none gets the blame for another's fault.
        with forced(device, others=False, **{path.name: is_taken}):
            graph = ComputeGraph()
            for number, result in enumerate(path.trial(graph, device, np.random.default_rng(0))):
                graph.output(str(number), result)
            return list(device.compile(graph).run_sync().outputs.values())
    finally:
        executor.counts = counts
