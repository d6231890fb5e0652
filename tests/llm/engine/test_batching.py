"""Many requests at once, over one pool of pages."""

import asyncio
import gc
import random
import threading
import time
import tracemalloc

import numpy as np
import pytest

import trueno
from tests.llm.engine.support import device_held, idle, load
from tests.support import targets
from trueno.core.errors import QueueFullError
from trueno.llm.engine.draws import Draws
from trueno.llm.engine.plans import StepShape
from trueno.runtime.executor import executor_of

PREFIX = list(range(100, 150))


def eight_requests(prefix=()):
    return [
        (
            [*prefix, *range(10 * i, 10 * i + 1 + i % 2 * 7)],
            {"max_tokens": 20 + i, "ignore_eos": True, "temperature": i % 3 / 2, "seed": i},
        )
        for i in range(8)
    ]


@pytest.mark.parametrize("prefix", [[], PREFIX], ids=["apart", "shared prefix"])
async def test_eight_at_once_give_the_tokens_of_each_alone(gpu_target, path, prefix):
    requests = eight_requests(prefix)
    alone = [await load(path).generate(prompt, **options) for prompt, options in requests]
    model = load(path, gpu_target)
    assert await asyncio.gather(*(model.generate(p, **options) for p, options in requests)) == alone
    assert await model.generate(requests[3][0], **requests[3][1]) == alone[3]
    stats = model.stats
    assert stats.decode_steps < sum(len(done.tokens) for done in alone) / 3
    assert stats.shared_tokens == (8 * 48 if prefix else 0)
    await idle(model)


async def test_neighbours_that_fail_or_are_cancelled_change_nothing(gpu_target, path, monkeypatch):
    requests, pick = eight_requests()[:6], Draws.pick
    alone = [await load(path).generate(prompt, **options) for prompt, options in requests]
    model, picks = load(path, gpu_target), iter(range(99))

    def failing(self, chunk, index):
        if chunk.request.sampler.sampling.seed == 99 and next(picks) == 4:
            raise ArithmeticError("planted")
        return pick(self, chunk, index)

    async def cancelled():
        async for _ in model.stream([7], max_tokens=100, ignore_eos=True):
            asyncio.current_task().cancel()

    monkeypatch.setattr(Draws, "pick", failing)
    results = await asyncio.gather(
        model.generate([8], max_tokens=50, temperature=1, seed=99, ignore_eos=True),
        cancelled(),
        *(model.generate(prompt, **options) for prompt, options in requests),
        return_exceptions=True,
    )
    assert [type(result) for result in results[:2]] == [ArithmeticError, asyncio.CancelledError]
    assert results[2:] == alone
    await idle(model)


async def test_a_later_turn_reuses_the_earlier_ones(path):
    model = load(path)
    first = await model.generate(PREFIX, max_tokens=20, ignore_eos=True)
    turn = [*PREFIX, *first.tokens, 1, 2, 3]
    assert await model.generate(turn, max_tokens=8) == await load(path).generate(turn, max_tokens=8)
    assert (model.stats.shared_tokens, model.stats.prompt_tokens) == (
        64,
        len(PREFIX) + len(turn) - 64,
    )


async def test_a_long_prompt_does_not_stall_the_others(path):
    model, order = load(path, context=4096), []

    async def run(name, prompt):
        await model.generate(prompt, max_tokens=3, ignore_eos=True)
        order.append(name)

    await asyncio.gather(run("long", [i % 500 for i in range(3500)]), run("short", [1, 2]))
    assert order == ["short", "long"]


async def test_what_cannot_fit_or_queue_is_refused_at_once(path):
    model = load(path, cache_tokens=64, max_sequences=1, max_queue=1)
    with pytest.raises(MemoryError, match="room for 100 tokens, but the KV pool holds 64"):
        await model.generate([1], max_tokens=100)
    with device_held(model):
        running, waiting = (model.stream([i], max_tokens=5, ignore_eos=True) for i in range(2))
        for call in (model.stream, model.stream_sync):
            with pytest.raises(QueueFullError, match="the queue is full: 1 requests"):
                call([3], max_tokens=5)
        await waiting.aclose()
        admitted = model.stream_sync([4], max_tokens=5, ignore_eos=True)
    assert len([piece async for piece in running]) == len(list(admitted)) == 5
    await idle(model)


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_are_an_error(target, path, temperature):
    with load(path, target) as model:
        weights = model._engine.runner.weights
        gains = weights["output_norm.weight"].read_sync()
        gains[3] = np.nan
        weights["output_norm.weight"] = model.device.upload(gains)
        with pytest.raises(trueno.TruenoError, match="the logits are not finite"):
            model.generate_sync([1], temperature=temperature)
        assert model.stats.free_pages == model.stats.pages


@pytest.mark.parametrize("when", ["starting", "waiting"])
async def test_a_failure_of_the_device_reaches_the_caller_and_returns_the_pages(
    path, monkeypatch, when
):
    model = load(path)
    expected = await load(path).generate(PREFIX, max_tokens=3)
    with monkeypatch.context() as patch:
        failing = {"starting": lambda *_: 1 / 0, "waiting": lambda *_: lambda: 1 / 0}
        patch.setattr(model._engine.runner, "submit", failing[when])
        with pytest.raises(ZeroDivisionError):
            await model.generate(PREFIX)
    await idle(model)
    assert await model.generate(PREFIX, max_tokens=3) == expected


def test_the_first_token_does_not_wait_for_the_decode_step_to_compile(
    gpu_target, path, monkeypatch
):
    expected = load(path).generate_sync(PREFIX[:8], max_tokens=3, ignore_eos=True).tokens
    with load(path, gpu_target) as model:
        arrived, in_time, plan = threading.Event(), [], model._engine.runner.plan_of

        def slow_plan(shape):
            if shape == StepShape(1):
                in_time.append(arrived.wait(30))
            return plan(shape)

        monkeypatch.setattr(model._engine.runner, "plan_of", slow_plan)
        pieces = model.stream_sync(PREFIX[:8], max_tokens=3, ignore_eos=True)
        first = next(pieces)
        arrived.set()
        assert [piece.token for piece in (first, *pieces)] == list(expected)
        assert in_time == [True, True]


def test_a_step_that_fails_before_the_next_compiles_takes_that_one_with_it(path, monkeypatch):
    with load(path) as model:
        with monkeypatch.context() as patch:
            patch.setattr("trueno.llm.engine.steps.Draws", lambda outputs: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                model.generate_sync(PREFIX[:8], max_tokens=3)
        assert model.stats.free_pages == model.stats.pages
        assert model.generate_sync(PREFIX[:8], max_tokens=3) == load(path).generate_sync(
            PREFIX[:8], max_tokens=3
        )


def test_a_fault_in_the_engine_itself_leaves_nobody_waiting(path, monkeypatch):
    with load(path) as model:
        monkeypatch.setattr(model._engine._scheduler, "plan", lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model.generate_sync([1])
        with pytest.raises(trueno.TruenoError, match="closed"):
            model.generate_sync([1])


@pytest.mark.parametrize("name", targets.select("cpu", "native", "vulkan"))
@pytest.mark.slow
async def test_300_unruly_requests_end_with_every_page_free(path, name):
    # Neither pool may grow, since a CPU's is in the host's memory.
    model, alone = (load(path, each, cache_tokens=256, warm=True) for each in (name, "cpu"))
    chance = random.Random(5)

    async def client(prompt, tokens, manner, patience):
        options = {"max_tokens": tokens, "ignore_eos": True}
        if manner == "abandon":
            await anext(model.stream(prompt, **options))
            return None
        task = asyncio.create_task(model.generate(prompt, **options))
        if manner == "cancel":
            await asyncio.sleep(patience)
            task.cancel()
        (done,) = await asyncio.gather(task, return_exceptions=True)
        return done

    async def crowd(count):
        plans = [
            (
                PREFIX[: chance.choice([0, 20, 50])]
                + chance.choices(range(512), k=chance.randint(1, 30)),
                chance.randint(1, 30),
                chance.choice(["wait", "wait", "cancel", "abandon"]),
                chance.random(),
            )
            for _ in range(count)
        ]
        results = await asyncio.gather(*(client(*plan) for plan in plans))
        await idle(model)
        for (prompt, tokens, manner, _), done in zip(plans, results, strict=True):
            if isinstance(done, trueno.llm.Completion):
                assert len(done.tokens) == tokens
                assert done == await alone.generate(prompt, max_tokens=tokens, ignore_eos=True)
            else:
                assert (manner, type(done)) in (
                    ("cancel", asyncio.CancelledError),
                    ("abandon", type(None)),
                )

    def memory():
        gc.collect()
        return model.device.stats.bytes_in_use, tracemalloc.get_traced_memory()[0]

    await crowd(30)
    tracemalloc.start()
    try:
        on_device, on_host = memory()
        await crowd(300)
        after_on_device, after_on_host = memory()
    finally:
        tracemalloc.stop()
    assert after_on_device == on_device
    assert after_on_host - on_host < 500_000


def test_a_chat_takes_turns_with_long_jobs_on_its_device(path):
    """Such as the batches of an embedding request, each of which takes many steps' time."""
    with load(path, "native") as model:
        options = {"max_tokens": 60, "ignore_eos": True}
        model.generate_sync([1], **options)
        worker, jobs = executor_of(model.device).worker, 0
        with device_held(model):
            pieces = model.stream_sync([2], **options)
        while model.stats.running:
            worker.call(time.sleep, 0.2)
            jobs += 1
        assert len(list(pieces)) == 60 and jobs < 30
