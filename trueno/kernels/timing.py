"""Lets a device choose between tiles: the same work is compiled with each, and they race."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from trueno.core.errors import CompileError, UnsupportedError
from trueno.graph.builder import ComputeGraph
from trueno.kernels.tiles import Tiles, tiled, tiles_of
from trueno.runtime.device import Device
from trueno.runtime.program import Program, plan_of

_ROUNDS = 9
_LEAST_GAIN = 1.03
# Of a result's largest value. Tiles change only the order of sums.
_TOLERANCE = 1e-3

#: Runs a program, and gives the seconds that it took.
Clock = Callable[[Program], float]


class Candidate(NamedTuple):
    parameter: str
    value: int
    #: Work that the parameter changes, with no inputs.
    work: ComputeGraph


def race(challenger: Program, incumbent: Program, clock: Clock) -> tuple[float, bool]:
    """How many times as fast the challenger is, and whether that is a clear win."""
    # In turns, so that a drifting clock rate or a busy neighbour slows both alike.
    rounds = [(clock(incumbent), clock(challenger)) for _ in range(_ROUNDS)]
    old, new = zip(*rounds, strict=True)
    return statistics.median(old) / statistics.median(new), beats(new, old)


def beats(new: Sequence[float], old: Sequence[float]) -> bool:
    """Whether even the slower quartile of `new` is clearly below the faster one of `old`."""
    return statistics.quantiles(new)[-1] * _LEAST_GAIN < statistics.quantiles(old)[0]


def same_launches(first: Program, second: Program) -> bool:
    def launches(program: Program) -> list[object]:
        return [(launch.kernel, launch.grid, launch.params) for launch in plan_of(program).launches]

    return launches(first) == launches(second)


def replay_seconds(program: Program) -> float:
    """By the host's clock. Timestamps between the launches would keep them from overlapping."""
    plan = plan_of(program)
    return plan.executor.worker.call(lambda: plan.start({}, ())()).elapsed_us / 1e6


@dataclass
class QuickSearch:
    """Tries candidates in their order, each on top of the winners so far, while time is left."""

    device: Device
    seconds: float
    clock: Clock
    now: Callable[[], float] = time.monotonic

    def best_tiles(self, candidates: Sequence[Candidate]) -> Tiles:
        best, deadline = tiles_of(self.device), self.now() + self.seconds
        longest = 0.0

        def has_time() -> bool:
            # A compiler cannot be interrupted, so there must be room for twice the longest so far.
            return self.now() + 2 * longest < deadline

        for parameter, value, work in candidates:
            tiles = replace(best, **{parameter: value})
            if tiles == best or not has_time():
                continue
            # Only the first use of some work compiles anything here.
            incumbent = self._compile(work, best)
            started = self.now()
            if has_time() and self._wins(work, tiles, incumbent):
                best = tiles
            longest = max(longest, self.now() - started)
        return best

    def _wins(self, work: ComputeGraph, tiles: Tiles, incumbent: Program) -> bool:
        try:
            challenger = self._compile(work, tiles)
        except (CompileError, UnsupportedError):
            return False
        if same_launches(challenger, incumbent) or not _agree(challenger, incumbent):
            return False
        _, is_faster = race(challenger, incumbent, self.clock)
        return is_faster

    def _compile(self, work: ComputeGraph, tiles: Tiles) -> Program:
        with tiled(self.device, tiles):
            return self.device.compile(work)


def _agree(challenger: Program, incumbent: Program) -> bool:
    """This is also the run in which some drivers compile."""
    found, expected = challenger.run_sync().outputs, incumbent.run_sync().outputs
    return all(
        np.abs(found[name] - values).max() <= _TOLERANCE * np.abs(values).max()
        for name, values in expected.items()
    )
