"""wgpu against CUDA at a tiny size, in launches and bytes, which a simulator counts truly."""

import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import trueno
from benchmarks import attention_counts, engine_counts, product_counts
from benchmarks.simulation import bench_engine, is_simulated, simulator
from trueno.bench.models import decode_step, lone_step
from trueno.bench.overheads import feed_forward
from trueno.bench.report import Figure
from trueno.check.random_batch import RandomBatch
from trueno.cli.options import configuration
from trueno.llm.engine.plans import StepShape
from trueno.llm.model import engine_of
from trueno.llm.synthetic import write_random_model

_PROMPT_TOKENS, _CONTEXT = 16, 128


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
            yield from engine_counts.on_device(device, path, bench_engine(device))
        yield from engine_counts.scheduling(path)
    yield from attention_counts.measure(devices)
    yield from product_counts.measure(devices)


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
        launches = engine_of(model).runner.plan_of(StepShape(1)).launches
        operands = sum(launch.nbytes for launch in launches)
        yield bench_engine(device).figure(
            "counts", subject, "operands of its kernels", operands, "bytes"
        )


def _count(device: trueno.Device, subject: str, work: Callable[[], object]) -> Iterator[Figure]:
    work()
    before = device.stats
    with ExitStack() as stack:
        traffic = is_simulated(device) and stack.enter_context(simulator().count(memory=True))
        work()
    engine = bench_engine(device)
    for name in ("submits", "launches", "compilations", "bytes_uploaded", "bytes_read"):
        value = getattr(device.stats, name) - getattr(before, name)
        unit, _, label = name.rpartition("_")
        yield engine.figure("counts", subject, label, value, unit or "count")
    if traffic:
        yield engine.figure(
            "counts", subject, "requested from memory", traffic.bytes_read(), "bytes"
        )
