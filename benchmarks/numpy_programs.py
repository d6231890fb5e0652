"""`jit` beside NumPy, at the same dtypes: a stencil called in a loop, and scientific programs.

python -m benchmarks.numpy_programs [--backend cpu] [--samples 3] [NAME ...]
"""

import copy
import itertools
import statistics
import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import trueno
from benchmarks.programs import PROGRAMS
from trueno.bench.report import Engine, Figure
from trueno.core.dtypes import DTYPES

STENCIL = "stencil"
_STEPS, _SIDES = 1000, (512, 1024)


def diffuse(u: Any, dt: float) -> None:
    around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    u[1:-1, 1:-1] += dt * (around - 4 * u[1:-1, 1:-1])


def _milliseconds(work: Callable[..., object], *arguments: Any) -> float:
    started = time.perf_counter()
    work(*arguments)
    return 1e3 * (time.perf_counter() - started)


def stencil(device: trueno.Device, samples: int, steps: int = _STEPS) -> Iterator[Figure]:
    """The grid stays on the device, and each step is a call with another time step."""

    def loop(step: Callable[..., object], u: Any) -> None:
        for dt in np.linspace(0.01, 0.2, steps).tolist():
            step(u, dt)

    for side, name in itertools.product(_SIDES, ("f32", "f64")):
        grid = np.random.default_rng(0).random((side, side)).astype(DTYPES[name].numpy)
        kept, step = device.upload(grid, name), trueno.jit(diffuse)
        step(kept, 0.0)
        trials = [
            (_milliseconds(loop, step, kept), _milliseconds(loop, diffuse, grid))
            for _ in range(samples)
        ]
        np.testing.assert_allclose(kept.read_sync(), grid, 1e-3)
        yield _figure(device, f"{STENCIL}, {side} x {side}, {name}", f"{steps:,} steps", trials)


def program(device: trueno.Device, name: str, samples: int) -> Iterator[Figure]:
    """From host arrays to host arrays. The first call, which traces and compiles, stands apart."""
    found = PROGRAMS[name]
    arguments, jitted = found.arguments(found.size), trueno.jit(found.function, device=device)

    def timed(function: Callable[..., object]) -> float:
        return _milliseconds(function, *copy.deepcopy(arguments))

    yield Engine.of(device).figure("jit", name, "the first call", timed(jitted), "ms")
    trials = [(timed(jitted), timed(found.function)) for _ in range(samples)]
    yield _figure(device, name, "a call", trials)


def _figure(
    device: trueno.Device, name: str, what: str, trials: Sequence[tuple[float, float]]
) -> Figure:
    own, numpys = map(statistics.median, zip(*trials, strict=True))
    return Engine.of(device).figure("jit", name, what, own, "ms").against(numpys, "NumPy")


def main(argv: Sequence[str] | None = None) -> None:
    names = [STENCIL, *(name for name, found in PROGRAMS.items() if not found.refusal)]
    parser = ArgumentParser(prog="python -m benchmarks.numpy_programs", description=__doc__)
    parser.add_argument("names", nargs="*", default=names, help=", ".join(names))
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--samples", type=int, default=3)
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.names) - set(names):
        parser.error(f"there is no program {min(unknown)!r}")
    with trueno.open_device(arguments.backend) as device:
        print(Engine.of(device).measured_on)
        for name in arguments.names:
            measure = stencil if name == STENCIL else partial(program, name=name)
            for figure in measure(device, samples=arguments.samples):
                print(figure, flush=True)


if __name__ == "__main__":
    main()
