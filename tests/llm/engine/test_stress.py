"""Everything at once, in a pool far too small, for each kind of state that layers keep."""

import asyncio
import random

from tests.llm.engine.support import device_held, idle, load

PREFIX = list(range(100, 140))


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


async def test_each_request_gets_the_tokens_that_it_gets_alone(gpu_target, path):
    stats = await check_crowd(path, gpu_target, 12)
    assert stats.accepted_tokens and stats.shared_tokens
