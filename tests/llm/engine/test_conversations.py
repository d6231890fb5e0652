"""A conversation computes no token twice, whatever its layers keep and its template drops."""

import random

import pytest

from tests.llm.engine.support import KINDS, load
from tests.support.reference import PROSE

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "read",
            "description": "Reads a file.",
            "parameters": {"type": "object", "properties": {"path": {"type": "string"}}},
        },
    }
]
CALL = {"id": "c", "type": "function", "function": {"name": "read", "arguments": {"path": "a"}}}


class Chats:
    """Asks one model, and checks what it computes against all that it was asked before."""

    def __init__(self, path, model, thinks):
        self.path, self.model, self.earlier, self.chance = path, model, [], random.Random(0)
        self.framing = {"tools": TOOLS, "template": {"enable_thinking": thinks}}

    def text(self, length):
        """Each starts differently, and has about a token for each character."""
        words = self.chance.choices(PROSE.split(), k=length)
        return f"{chr(65 + self.chance.randrange(26))}{' '.join(words)[:length]}."

    def ask(self, messages, compare=False):
        options = {"max_tokens": 6, "ignore_eos": True, "logprobs": 0, **self.framing}
        ids = self.model.tokenizer.encode_prompt(messages, **self.framing)
        known = max((common_length(ids, other) for other in self.earlier), default=0)
        before = self.model.stats.prompt_tokens
        done = self.model.generate_sync(messages, **options)
        assert self.model.stats.prompt_tokens - before <= len(ids) - known + 64
        self.earlier.append(ids)
        if compare:
            with load(self.path, "native", context=None) as cold:
                expected = cold.generate_sync(messages, **options)
            assert done.tokens == expected.tokens
            logprobs = [[entry.logprob for entry in x.logprobs] for x in (done, expected)]
            assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)
        return len(ids)


def common_length(a, b):
    pairs = enumerate(zip(a, b, strict=False))
    return next((place for place, (x, y) in pairs if x != y), min(len(a), len(b)))


def converse(chats, turns, length):
    """The result is the tokens of the longest prompt."""
    system = {"role": "system", "content": chats.text(length)}
    messages = [system]
    for _ in range(turns):
        messages.append({"role": "user", "content": chats.text(length // 2)})
        chats.ask(messages)
        for _ in range(2):
            thought = {"role": "assistant", "reasoning_content": chats.text(80)}
            messages.append(thought | {"content": "", "tool_calls": [CALL]})
            messages.append({"role": "tool", "tool_call_id": "c", "content": chats.text(length)})
            chats.ask(messages)
        messages.append(thought | {"content": chats.text(100)})
    messages.append({"role": "user", "content": chats.text(length)})
    longest = chats.ask(messages)
    chats.ask(messages)
    chats.ask([*messages[:-1], {"role": "user", "content": chats.text(90)}], compare=True)
    chats.ask([system, {"role": "user", "content": chats.text(90)}], compare=True)
    return longest


@pytest.mark.parametrize(
    ("template", "thinks"), [("Qwen3.5-4B", True), ("google-gemma-4-31B-it", False)]
)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("turns", "length", "tokens"),
    [(1, 300, 1200), pytest.param(4, 2400, 20_000, marks=pytest.mark.slow)],
    ids=["short", "long"],
)
def test_turns_retries_edits_and_new_chats_feed_only_their_new_tokens(
    path_of, kind, template, thinks, turns, length, tokens
):
    path = path_of(kind, template)
    with load(path, "native", context=None) as model:
        assert converse(Chats(path, model, thinks), turns, length) > tokens
        assert model.stats.free_pages == model.stats.pages


@pytest.mark.parametrize("speculate", [None, "lookup"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_reply_that_comes_back_unchanged_is_not_computed_again(path_of, kind, speculate):
    options = {"ignore_eos": True, "logit_bias": {5: 30, 6: 30}, "speculate": speculate}
    with load(path_of(kind), "native", context=None) as model:
        reply = model.generate_sync(range(70), max_tokens=300, **options).tokens
        turn, before = [*range(70), *reply, 7], model.stats.prompt_tokens
        found = model.generate_sync(turn, max_tokens=8)
        assert model.stats.prompt_tokens - before <= 64
    with load(path_of(kind), "native", context=None) as cold:
        assert found.tokens == cold.generate_sync(turn, max_tokens=8).tokens
