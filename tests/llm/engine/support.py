import asyncio
import threading
from contextlib import contextmanager
from dataclasses import replace

import pytest

import trueno
from tests.support import targets
from trueno.llm.model import prepare
from trueno.llm.synthetic import ModelShape
from trueno.runtime.executor import executor_of

SMALL = ModelShape("llama", 2, 64, 64, 2, 1, 32, 300, 32_768)
WINDOWS = {"sliding_window": 20, "sliding_window_pattern": [True, False] * 2, "shared_kv_layers": 2}
DELTA = {
    "conv_kernel": 4,
    "group_count": 1,
    "state_size": 32,
    "time_step_rank": 2,
    "inner_size": 64,
}
#: A small model for each kind of state that layers keep.
KINDS = {
    "full": SMALL,
    "windows and shared KV": replace(
        SMALL,
        architecture="gemma4",
        layers=4,
        settings={f"attention.{key}": value for key, value in WINDOWS.items()},
    ),
    "recurrent": replace(
        SMALL,
        architecture="qwen35",
        settings={"full_attention_interval": 2} | {f"ssm.{k}": v for k, v in DELTA.items()},
    ),
}


def slow_on_cuda(*names):
    """Targets for a test that takes the simulator through many kernels."""
    slow = {"cuda": pytest.param("cuda", marks=pytest.mark.slow)}
    return pytest.mark.parametrize("target", [slow.get(n, n) for n in targets.select(*names)])


#: For a test of the engine's logic, whose kernels other tests cover.
slow_on_gpus = pytest.mark.parametrize(
    "target",
    [
        pytest.param(name, marks=[] if name == "native" else [pytest.mark.slow])
        for name in targets.select("native", "vulkan", "cuda")
    ],
)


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


def with_limits(monkeypatch, device, **limits):
    driver = executor_of(device).driver
    monkeypatch.setattr(driver, "limits", replace(driver.limits, **limits))


class PartlyRight:
    """Guesses three tokens of a known text, and spoils every fifth."""

    cost = 0.0

    def __init__(self, text):
        self.drafter = self
        self.guesses = [token if place % 5 else token ^ 1 for place, token in enumerate(text)]

    def odds(self, tokens):
        return [1.0] * 3

    def note(self, guessed, right):
        pass

    def draft(self, wanted):
        return [self.guesses[len(request.tokens) :][:length] for request, length in wanted]


def tokens_with_guesses(model, prompt, answer, **options):
    """It guesses in every step, though a random model's text gives no reason to."""
    job = prepare(model, prompt, options)
    job.request.guess_sources = [PartlyRight([*prompt, *answer])]
    return [piece.token for piece in job.stream_sync()]
