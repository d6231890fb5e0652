"""Coordinate descent over the tile parameters, on the device's own clock."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from numpy.typing import NDArray

from trueno.batch import forget_plan, plan_of_batch
from trueno.check.cases import all_cases
from trueno.check.compare import check, evaluate, open_reference, relative_error
from trueno.check.random_batch import RandomBatch
from trueno.core.errors import DeviceError, TruenoError, UnsupportedError
from trueno.kernels.tiles import CHOICES, Tiles, default_tiles, store_tiles, tiled, use_tiles
from trueno.kernels.timing import race, same_launches
from trueno.runtime.device import Device
from trueno.runtime.program import Program
from trueno.tune.workloads import Sizes, Workload, workload_for

_MOST_PASSES = 2

Verdict = Literal["chosen", "no faster", "no effect", "wrong", "failed"]


@dataclass(frozen=True)
class Trial:
    parameter: str
    value: int
    verdict: Verdict
    #: The incumbent's median time over this one's.
    speedup: float | None = None
    detail: str = ""


class _Arena:
    """One workload, whose operands stay on the device while the tiles change."""

    def __init__(self, device: Device, workload: Workload, sizes: Sizes) -> None:
        self.workload, self._sizes = workload, sizes
        self._batch = RandomBatch(device)
        self._outputs = workload.build(self._batch, sizes)

    def compile(self, tiles: Tiles) -> Program:
        batch = self._batch
        forget_plan(batch)
        with tiled(batch.device, tiles):
            batch.execute_sync(self._outputs)
        plan = plan_of_batch(batch)
        assert plan is not None
        return Program(plan)

    def error(self) -> float:
        """How far the program that was compiled last is from the reference."""
        return max(map(relative_error, map(self._batch.read_sync, self._outputs), self._expected))

    @cached_property
    def _expected(self) -> list[NDArray[Any]]:
        one_layer = replace(self._sizes, layers=1)
        with open_reference() as reference:
            return evaluate(reference, lambda batch: self.workload.build(batch, one_layer))


class Tuner:
    def __init__(
        self,
        device: Device,
        choices: Mapping[str, Sequence[int]] = CHOICES,
        sizes: Sizes | None = None,
        clock: Callable[[Program], float] | None = None,
    ) -> None:
        if device.info.backend == "cpu":
            raise UnsupportedError("the CPU has no tiles to tune; choose the wgpu or cuda backend")
        self._device, self._choices = device, choices
        self._sizes, self._clock = sizes or Sizes.of(device), clock or device_seconds
        #: The best so far.
        self.tiles = default_tiles(device)

    def search(self) -> Iterator[Trial]:
        """Try each value of each parameter, and again if a later winner changed the picture."""
        arena, tried = None, {self.tiles}
        for parameter in [*self._choices] * _MOST_PASSES:
            workload = workload_for(parameter)
            for value in self._choices[parameter]:
                if (candidate := replace(self.tiles, **{parameter: value})) in tried:
                    continue
                tried.add(candidate)
                if arena is None or arena.workload is not workload:
                    arena = _Arena(self._device, workload, self._sizes)
                trial = Trial(parameter, value, *self._challenge(arena, candidate))
                if trial.verdict == "chosen":
                    self.tiles = candidate
                yield trial

    def store(self) -> Path:
        """Tiles serve every format, so the whole self-check must pass before they are kept."""
        if self.tiles != default_tiles(self._device):
            with tiled(self._device, self.tiles):
                outcomes = check(self._device, all_cases())
                if failures := [outcome for outcome in outcomes if not outcome.passed]:
                    raise DeviceError(f"nothing was stored, since a check failed: {failures[0]}")
        use_tiles(self._device, self.tiles)
        return store_tiles(self._device, self.tiles)

    def _challenge(self, arena: _Arena, candidate: Tiles) -> tuple[Verdict, float | None, str]:
        incumbent = arena.compile(self.tiles)
        try:
            challenger = arena.compile(candidate)
        except TruenoError as error:
            return "failed", None, str(error)
        if same_launches(challenger, incumbent):
            return "no effect", None, ""
        speedup, is_faster = race(challenger, incumbent, self._clock)
        if not is_faster:
            return "no faster", speedup, ""
        if (error_found := arena.error()) > arena.workload.tolerance:
            return "wrong", speedup, f"it differs from the reference by {error_found:.1e}"
        return "chosen", speedup, ""


def device_seconds(program: Program) -> float:
    """From timestamps, or from the host's clock on an adapter that has none."""
    try:
        seconds = program.profile(repeats=1).seconds
    except UnsupportedError:
        seconds = 0
    return seconds or program.run_sync().elapsed_us / 1e6
