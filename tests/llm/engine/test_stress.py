"""Everything at once, in a pool far too small, for each kind of state that layers keep."""

import asyncio
import random
from dataclasses import replace

import numpy as np
import pytest

from tests.llm.engine.support import KINDS, SMALL, device_held, idle, load, slow_on_cuda
from trueno.llm.synthetic import write_random_model

PREFIX = list(range(100, 170))


def random_requests(chance, count):
    for number in range(count):
        prompt = PREFIX[: chance.choice([0, 17, 70])] + chance.choices(range(9), k=number % 9 + 1)
        options = {"max_tokens": chance.randint(10, 45), "ignore_eos": True, "seed": number}
        options |= chance.choice([{}, {"temperature": 1, "top_k": 9, "top_p": 0.9}])
        options |= chance.choice([{}, {"frequency_penalty": 0.2, "repetition_penalty": 1.2}])
        options |= chance.choice([{}, {"logit_bias": dict.fromkeys(range(3), 20)}])
        yield prompt, options | ({"regex": "[a-m]{99}"} if number == 3 else {})


async def read(stream, patience):
    tokens = []
    async for piece in stream:
        tokens.append(piece.token)
        if len(tokens) == patience:
            await stream.aclose()
    return tokens


async def check_crowd(path, target, count):
    chance = random.Random(0)
    requests = list(random_requests(chance, count))
    with load(path) as alone:
        expected = [(await alone.generate(p, **options)).tokens for p, options in requests]
    patiences = [chance.choice([None, None, None, 3]) for _ in requests]
    with (
        load(path, target, cache_tokens=160, host_cache=2**20) as model,
        load(path, target) as draft,
    ):
        guessers = [None, "lookup", draft]
        # The later half neither guesses nor is masked, so that its steps are queued ahead.
        with device_held(model):
            streams = [
                model.stream(
                    prompt, speculate=guessers[n % 3] if n < count / 2 else None, **options
                )
                for n, (prompt, options) in enumerate(requests)
            ]
        found = await asyncio.gather(*map(read, streams, patiences))
        assert found == [tokens[:n] for tokens, n in zip(expected, patiences, strict=True)]
        await idle(model)
        await idle(draft)
        assert model.stats.preemptions and model.stats.steps_ahead
        return model.stats


@slow_on_cuda("cpu", "native", "vulkan", "cuda")
@pytest.mark.parametrize("kind", KINDS)
async def test_each_request_gets_the_tokens_that_it_gets_alone(target, kind, path_of):
    stats = await check_crowd(path_of(kind), target, 12)
    assert 0 < stats.accepted_tokens < stats.guessed_tokens and stats.shared_tokens


def test_a_window_runs_far_past_the_size_of_its_pool(tmp_path):
    shape = replace(SMALL, settings={"attention.sliding_window": 20})
    path, ids = write_random_model(tmp_path / "m.gguf", shape, dtype="f32"), [*range(250)] * 20
    with load(path, context=8192) as model:
        # Two layers see 39 tokens back, and rotary embeddings know only distances.
        logits = model.logits_sync(ids, 100)
        np.testing.assert_allclose(logits[-200:], logits[50:250], atol=2e-3)
        assert model._engine.runner.state.allocated[0] * 16 < len(ids)
