"""Everything at once, in a pool far too small, for each kind of state that layers keep."""

import asyncio
import random
from dataclasses import replace

import numpy as np
import pytest

from tests.llm.engine.support import device_held, idle, load, slow_on_cuda
from trueno.llm.synthetic import ModelShape, write_random_model

PREFIX = list(range(100, 140))
SMALL = ModelShape("llama", 2, 64, 64, 2, 1, 32, 300)
WINDOWS = {"sliding_window": 20, "sliding_window_pattern": [True, False] * 2, "shared_kv_layers": 2}
DELTA = {
    "conv_kernel": 4,
    "group_count": 1,
    "state_size": 32,
    "time_step_rank": 2,
    "inner_size": 64,
}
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


def wishes(chance, count):
    for number in range(count):
        prompt = PREFIX[: chance.choice([0, 17, 40])] + chance.choices(range(9), k=number % 9 + 1)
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
    requests = list(wishes(chance, count))
    with load(path) as alone:
        expected = [(await alone.generate(p, **options)).tokens for p, options in requests]
    patiences = [chance.choice([None, None, None, 3]) for _ in requests]
    with load(path, target, cache_tokens=128) as model, load(path, target) as draft:
        guessers = [None, "lookup", "lookup" if model._engine.steps.room.is_recurrent else draft]
        # The later half neither guesses nor is masked, so that its steps are queued ahead.
        with device_held(model):
            streams = [
                model.stream(
                    prompt, speculate=guessers[number % 3 * (number < count / 2)], **options
                )
                for number, (prompt, options) in enumerate(requests)
            ]
        found = await asyncio.gather(*map(read, streams, patiences))
        assert found == [tokens[:n] for tokens, n in zip(expected, patiences, strict=True)]
        await idle(model)
        await idle(draft)
        assert model.stats.preemptions and model.stats.steps_ahead
        return model.stats


@slow_on_cuda("cpu", "native", "vulkan", "cuda")
@pytest.mark.parametrize("kind", KINDS)
async def test_each_request_gets_the_tokens_that_it_gets_alone(target, kind, tmp_path):
    path = write_random_model(tmp_path / "model.gguf", KINDS[kind], dtype="f32")
    stats = await check_crowd(path, target, 12)
    can_go_back = kind != "recurrent"
    assert (stats.guessed_tokens > 0, stats.shared_tokens > 0) == (can_go_back, can_go_back)
    assert (stats.accepted_tokens > 0) == can_go_back


def test_a_window_runs_far_past_the_size_of_its_pool(tmp_path):
    shape = replace(SMALL, settings={"attention.sliding_window": 20})
    path, ids = write_random_model(tmp_path / "m.gguf", shape, dtype="f32"), [*range(250)] * 4
    with load(path, context=1024, max_sequences=1) as model:
        assert model.stats.pages * 16 < len(ids)
        # Two layers see 39 tokens back, and rotary embeddings know only distances.
        logits = model.logits_sync(ids, 100)
        np.testing.assert_allclose(logits[-200:], logits[50:250], atol=2e-3)
