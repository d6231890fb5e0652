"""What the engine's speed rests on and no clock is needed for: passes, bytes and shaders."""

import threading
from collections.abc import Iterator
from pathlib import Path

import trueno
from trueno.bench.models import SAMPLED
from trueno.bench.report import Engine, Figure
from trueno.core.numbers import ceil_div
from trueno.llm.engine.sizes import DEFAULT_SEQUENCES, limits_for, products_in
from trueno.llm.models.network import Blueprint
from trueno.llm.synthetic import ModelShape
from trueno.runtime.executor import executor_of

SHAPE_8B = ModelShape("llama", 32, 4096, 14_336, 32, 8, 128, 128_256, 8192)
_TOKENS = 40


def on_device(device: trueno.Device, path: Path, engine: Engine) -> Iterator[Figure]:
    def figure(subject: str, name: str, value: float, unit: str = "count") -> Figure:
        return engine.figure("counts", subject, name, value, unit)

    large = Blueprint(SHAPE_8B.metadata, SHAPE_8B.vocab_size, lambda name: False)
    rows = limits_for(large, [device], DEFAULT_SEQUENCES, queue=0).rows
    most_work = executor_of(device).limits.products_per_submit
    submits = ceil_div(products_in(rows, large, large.context), most_work)
    yield figure("8B model, prompt", "tokens a pass", rows)
    yield figure("8B model, prompt", "submits a pass", submits)

    # A device of its own has compiled nothing yet.
    with trueno.open_device(device.config) as new, trueno.llm.load(path, new, warm=True) as model:
        before = new.stats
        model.generate_sync(range(20), max_tokens=_TOKENS, ignore_eos=True, **SAMPLED)
        stats, subject = model.stats, f"tiny model, {_TOKENS} sampled tokens"
        yield figure("tiny model, warm", "shaders", before.compilations)
        yield figure("tiny model, warm", "tokens in the pool", 16 * stats.pages)
        yield figure(subject, "compilations", new.stats.compilations - before.compilations)
        read = new.stats.bytes_read - before.bytes_read
        yield figure(subject, "read back a token", read / _TOKENS, "bytes")
        yield figure(subject, "steps", stats.steps)
        yield figure(subject, "steps queued ahead", stats.steps_ahead)


def scheduling(path: Path) -> Iterator[Figure]:
    """These are the same on every backend."""
    with trueno.open_device("cpu", require_gpu=False) as device:
        engine = Engine("trueno", "the scheduler, on any device")
        with trueno.llm.load(path, device, context=128) as model:
            arrived = threading.Event()
            executor_of(device).worker.submit(arrived.wait, 60)
            streams = [model.stream_sync([token] * 45, max_tokens=1) for token in range(64)]
            arrived.set()
            for stream in streams:
                next(stream)
            yield engine.figure("counts", "64 prompts of 45", "passes", model.stats.steps, "count")
        with trueno.llm.load(path, device, context=256) as model:
            # A random model's greedy text soon runs in a circle, which a prompt then shows it.
            options = {"max_tokens": 64, "ignore_eos": True, "logit_bias": {5: 30, 6: 30, 7: 30}}
            prompt, before = model.generate_sync([5], **options).tokens, model.stats.steps
            model.generate_sync([5, *prompt], speculate="lookup", **options)
            rate = 64 / (model.stats.steps - before)
            yield engine.figure("counts", "lookup, repeating text", "tokens a pass", rate, "count")
