"""wgpu against CUDA at a tiny size, in launches and bytes, which a simulator counts truly."""

import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType

import trueno
from benchmarks import engine_counts
from trueno.bench.models import decode_step, lone_step
from trueno.bench.overheads import feed_forward
from trueno.bench.report import Engine, Figure
from trueno.check.random_batch import RandomBatch
from trueno.cli.options import configuration
from trueno.llm.engine.steps import Shape
from trueno.llm.model import engine_of
from trueno.llm.synthetic import write_random_model

_PROMPT_TOKENS, _CONTEXT = 16, 128


def simulator() -> ModuleType | None:
    module = sys.modules.get("tests.cuda_sim")
    return module if module and module.is_installed() else None


@contextmanager
def opened_devices(arguments: Namespace) -> Iterator[list[trueno.Device]]:
    """Both backends, unless one is named. A comparison with one side missing is an error."""
    config = configuration(arguments)
    backends = ("wgpu", "cuda") if config.backend == "auto" else (config.backend,)
    with ExitStack() as stack:
        yield [stack.enter_context(trueno.open_device(config, backend=name)) for name in backends]


def measure(devices: Sequence[trueno.Device]) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        path = write_random_model(Path(folder, "tiny.gguf"))
        for device in devices:
            yield from _on(device, path)
            yield from engine_counts.on_device(device, path, _engine(device))
        yield from engine_counts.scheduling(path)


def _on(device: trueno.Device, path: Path) -> Iterator[Figure]:
    batch = RandomBatch(device)
    result = feed_forward(batch)
    yield from _count(device, "FFN batch, replayed", lambda: batch.execute_sync([result]))
    with trueno.llm.load(path, device, context=_CONTEXT) as model:
        yield from _count(
            device,
            f"tiny model, prompt of {_PROMPT_TOKENS}",
            lambda: lone_step(model, 0, _PROMPT_TOKENS)(),
        )
        subject = "tiny model, decode step"
        yield from _count(device, subject, lambda: decode_step(model, _CONTEXT)())
        operands = sum(launch.nbytes for launch in engine_of(model).steps.plan(Shape(1)).launches)
        yield _engine(device).figure(
            "counts", subject, "operands of its kernels", operands, "bytes"
        )


def _count(device: trueno.Device, subject: str, work: Callable[[], object]) -> Iterator[Figure]:
    work()
    before = device.stats
    with ExitStack() as stack:
        traffic = _is_simulated(device) and stack.enter_context(simulator().count(memory=True))
        work()
    engine = _engine(device)
    for name in ("submits", "launches", "compilations", "bytes_uploaded", "bytes_read"):
        value = getattr(device.stats, name) - getattr(before, name)
        unit, _, label = name.rpartition("_")
        yield engine.figure("counts", subject, label, value, unit or "count")
    if traffic:
        yield engine.figure(
            "counts", subject, "requested from memory", traffic.bytes_read(), "bytes"
        )


def _is_simulated(device: trueno.Device) -> bool:
    return device.info.backend == "cuda" and simulator() is not None


def _engine(device: trueno.Device) -> Engine:
    engine = Engine.of(device)
    return (
        Engine(engine.name, "the CUDA simulator (not a GPU)") if _is_simulated(device) else engine
    )
