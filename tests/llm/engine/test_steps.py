"""What steps cost: bytes, submits, shaders and memory."""

import asyncio
from dataclasses import replace

import pytest

import trueno
from benchmarks.engine_counts import SHAPE_8B
from tests.llm.engine.support import device_held, load, slow_on_cuda, with_limits
from tests.support import targets
from tests.support.reference import mean_kl
from trueno.bench.models import SAMPLED
from trueno.llm.engine import sizes
from trueno.llm.models.network import Blueprint
from trueno.runtime.executor import executor_of
from trueno.runtime.plan import Plan

LARGE = Blueprint(SHAPE_8B.metadata, SHAPE_8B.vocab_size, lambda name: False)


@pytest.mark.parametrize("sequences", [1, 3])
async def test_sampled_steps_are_queued_ahead_and_read_back_a_few_bytes(path, sequences):
    with load(path) as model:
        before = model.device.stats.bytes_read
        with device_held(model):
            streams = [
                model.stream([n], max_tokens=40 + 9 * n, ignore_eos=True, **SAMPLED)
                for n in range(sequences)
            ]
        tokens = len([piece for stream in streams async for piece in stream])
        assert model.device.stats.bytes_read - before <= 16 * tokens
        assert model.stats.steps_ahead == model.stats.steps - 1 == 39 + 9 * (sequences - 1)


@slow_on_cuda("native", "vulkan", "cuda")
def test_a_gpu_gets_a_step_before_the_last_is_read_and_the_cpu_after(target, path, monkeypatch):
    events, start = [], Plan.start

    def logged(*arguments, **options):
        events.append("start")
        wait = start(*arguments, **options)
        return lambda: events.append("read") or wait()

    with load(path, target) as model:
        monkeypatch.setattr(Plan, "start", logged)
        model.generate_sync([1], max_tokens=4, ignore_eos=True)
    ahead = ["start", *["start", "read"] * 3, "read"]
    assert events == (["start", "read"] * 4 if target == "native" else ahead)


def test_a_long_step_is_cut_into_submits_and_gives_the_same(gpu_target, path, monkeypatch):
    options, prompt = {"max_tokens": 3, "logprobs": 0, "ignore_eos": True}, range(16)
    with load(path, gpu_target) as model:
        whole, network = model.generate_sync(prompt, **options), model._engine.runner.network
    with_limits(monkeypatch, model.device, products_per_submit=6 * network.products)
    with load(path, gpu_target) as model:
        before = model.device.stats.submits
        assert model.generate_sync(prompt, **options) == whole
        assert (model.stats.steps, model.device.stats.submits - before) == (3, 4 + 1 + 1)


def test_an_8b_model_takes_512_tokens_a_pass_and_one_submit_a_token():
    device = targets.shared_device("vulkan-gpu-tiles")
    limits = sizes.limits_for(LARGE, [device], 64, 0)
    assert (limits.rows, limits.sequences) == (512, 64)
    assert sizes.products_in(512, LARGE, 4096) >= 512 * LARGE.products
    assert sizes.products_in(1, LARGE, 4096) <= executor_of(device).limits.products_per_submit


@slow_on_cuda("vulkan", "cuda")
async def test_nothing_compiles_after_a_warm_load(target, path, capsys):
    config = targets.shared_device(target).config
    with trueno.open_device(config) as device, targets.tiled(device):
        model = trueno.llm.load(
            path, device, context=2048, cache_tokens=2048, warm=True, progress=True
        )
        before = device.stats
        assert before.compilations <= 30 and "Compiling: 100%" in capsys.readouterr().err
        await model.generate(range(40), max_tokens=2, logprobs=3, regex="a+", **SAMPLED)
        await model.generate([5, 6, 5], max_tokens=6, logit_bias={6: 99}, speculate="lookup")
        await asyncio.gather(*(model.generate([n] * (1 + n % 2), max_tokens=3) for n in range(10)))
        await model.score([1, 2], [[3] * 9])
        assert device.stats.bytes_in_use == before.bytes_in_use
        for chunk in (1, 4, 9):
            await model.logits(range(9), chunk)
        assert device.stats.compilations == before.compilations


def test_the_plans_of_a_warm_model_share_their_temporaries(path):
    def bytes_of(**options):
        with targets.open_target("cpu") as device:
            model = trueno.llm.load(path, device, context=1024, cache_tokens=1024, **options)
            model.generate_sync([1] * 512, max_tokens=1)
            return device.stats.bytes_in_use

    assert bytes_of(warm=True) < 1.5 * bytes_of()


def test_a_q8_0_cache_is_close_and_about_half_the_size(gpu_target, path):
    with load(path) as exact, load(path, gpu_target, kv_dtype="q8_0") as small:
        expected, found = (model.logits_sync(range(20), 8) for model in (exact, small))
        assert 0 < mean_kl(expected, found) < 6e-3
        budget = small._engine.runner.budget
        assert budget.nbytes / replace(budget, kv_dtype="f16").nbytes < 0.57
