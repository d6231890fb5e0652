"""An ONNX model on made-up inputs: its first run, its rate after that, and its launches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from trueno import onnx
from trueno.bench.report import Engine, Figure
from trueno.bench.timing import seconds_of, warm_median
from trueno.core.errors import InvalidValueError
from trueno.graph.op import Array
from trueno.onnx.elements import is_float
from trueno.onnx.network import programs_of
from trueno.runtime.device import Device
from trueno.runtime.executor import executor_of
from trueno.runtime.profile import Profile

SECTION, RATE = "networks", "runs/s"
#: For a free size that nobody gives, unless it is the first of its input, which is 1.
DEFAULT_SIZE = 128


@dataclass(frozen=True)
class Workload:
    name: str
    source: str
    #: For the sizes that the model leaves free, by their names there.
    sizes: Mapping[str, int] = field(default_factory=dict)

    def inputs(self, declared: Sequence[onnx.TensorInfo]) -> dict[str, Array]:
        """Random floats. Integers are 1, which suits ids, masks and lengths alike."""
        free = {size for x in declared for size in x.shape or () if isinstance(size, str)}
        if unknown := self.sizes.keys() - free:
            raise InvalidValueError(
                f"{self.name} has no size called {min(unknown)!r}; its inputs are "
                f"{', '.join(map(str, declared))}"
            )
        sizes, rng, inputs = dict(self.sizes), np.random.default_rng(0), {}
        for x in declared:
            if x.shape is None:
                raise InvalidValueError(f"{self.name} does not say what shape {x.name!r} has")
            shape = [
                size
                if isinstance(size, int)
                else sizes.setdefault(size or f"{x.name} {axis}", DEFAULT_SIZE if axis else 1)
                for axis, size in enumerate(x.shape)
            ]
            values = rng.uniform(0.1, 1, shape) if is_float(x.dtype) else np.ones(shape)
            inputs[x.name] = np.asarray(values).astype(x.dtype)
        return inputs

    def subject(self, inputs: Mapping[str, Array]) -> str:
        shapes = dict.fromkeys("x".join(map(str, x.shape)) for x in inputs.values() if x.ndim)
        return f"{self.name} on {', '.join(shapes)}" if shapes else self.name


def measure(device: Device, workload: Workload, samples: int) -> Iterator[Figure]:
    """A run includes the copy of its inputs, and that of its outputs."""
    with onnx.load(workload.source, device) as network:
        inputs = workload.inputs(network.inputs)
        engine, subject = Engine.of(device), workload.subject(inputs)

        def run() -> float:
            return seconds_of(lambda: network.run_sync(inputs))

        yield engine.figure(SECTION, subject, "first run", run() * 1e3, "ms")
        before = device.stats
        yield engine.figure(SECTION, subject, "inference", 1 / warm_median(run, samples), RATE)
        for name in ("launches", "submits"):
            count = getattr(device.stats, name) - getattr(before, name)
            yield engine.figure(SECTION, subject, name, count / (samples + 1), "a run")


def profile(device: Device, workload: Workload) -> Profile:
    with onnx.load(workload.source, device) as network:
        network.run_sync(workload.inputs(network.inputs))
        call = executor_of(device).worker.call
        parts = [call(plan.profile, {}, 2) for plan in programs_of(network).latest]
    return Profile(device.info, tuple(launch for part in parts for launch in part.launches))
