import asyncio
import threading
from contextlib import contextmanager

import pytest

import trueno
from tests.support import targets
from trueno.runtime.executor import executor_of


def slow_on_cuda(*names):
    """Targets for a test that takes the simulator through many kernels."""
    slow = {"cuda": pytest.param("cuda", marks=pytest.mark.slow)}
    return pytest.mark.parametrize("target", [slow.get(n, n) for n in targets.select(*names)])


def load(path, target="cpu", **options):
    """In exact mode."""
    device = targets.shared_device(target, activations="f32")
    return trueno.llm.load(path, device, **{"kv_dtype": "f32", "context": 128, **options})


async def idle(model):
    async with asyncio.timeout(120):
        while model.stats.running or model.stats.waiting:
            await asyncio.sleep(0.01)
    assert model.stats.free_pages == model.stats.pages


@contextmanager
def device_held(model):
    """No step runs meanwhile, so what is submitted arrives together."""
    released = threading.Event()
    executor_of(model.device).worker.submit(released.wait, 60)
    try:
        yield
    finally:
        released.set()
