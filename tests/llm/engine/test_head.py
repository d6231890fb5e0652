"""The engine asks a draft head what its makers' code would ask it, and the answer is unchanged."""

import asyncio
from dataclasses import replace

import pytest
import torch

import trueno
from tests.llm.engine.support import KINDS, device_held, idle, load, slow_on_gpus
from tests.llm.families import IDS, WINDOW, Checkpoint
from tests.llm.heads import add_qwen_head, save_gemma_head
from tests.support import targets
from trueno.llm.engine.head import HeadRunner
from trueno.llm.engine.speculation import Prediction
from trueno.llm.model import engine_of
from trueno.llm.models import heads
from trueno.llm.synthetic import write_random_model

#: A random head is right only where there is little choice.
FEW = dict.fromkeys((5, 6), 30)


@pytest.fixture(autouse=True)
def few_frequent_tokens(monkeypatch):
    monkeypatch.setattr(heads, "FREQUENT_TOKENS", 200)


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    shape = KINDS["recurrent"]
    shape = replace(shape, settings={**shape.settings, "nextn_predict_layers": 1})
    return write_random_model(tmp_path_factory.mktemp("head") / "m.gguf", shape, dtype="f32")


def drafts_of(model, monkeypatch, **options):
    """Each time that it drafts three tokens: the tokens before them, and those."""
    drafts, draft = [], HeadRunner.draft

    def recorded(self, wanted):
        guesses = draft(self, wanted)
        drafts.append((wanted[0].request.tokens.copy(), guesses[0]))
        return guesses

    monkeypatch.setattr(HeadRunner, "draft", recorded)
    monkeypatch.setattr(Prediction, "odds", lambda self, tokens: [1.0] * 3)
    model.generate_sync(IDS[:21], max_tokens=16, ignore_eos=True, speculate="mtp", **options)
    return [(tokens, guesses) for tokens, guesses in drafts if len(guesses) == 3]


def assert_likeliest(drafts, next_logits, allowed):
    assert len(drafts) >= 3
    for tokens, guesses in drafts:
        for guess, logits in zip(guesses, next_logits(tokens, guesses), strict=True):
            assert guess in allowed and logits[guess] > logits[allowed].max() - 2e-3


@pytest.mark.parametrize("bias", [None, FEW], ids=["all wrong", "some right"])
def test_qwen_s_guesses_are_those_of_a_pass_over_the_whole_text(tmp_path, monkeypatch, bias):
    saved = Checkpoint.of(tmp_path, "qwen3_5_text")
    head = add_qwen_head(saved)

    def next_logits(tokens, guesses):
        hidden = saved.model.model(torch.tensor([tokens[:-1]]), use_cache=False)[0][0]
        for count in range(3):
            logits, states = head(saved.model, hidden, tokens[1:] + guesses[:count])
            hidden = torch.cat([hidden, states[-1:]])
            yield logits[-1].numpy()

    with load(saved.converted()) as model:
        allowed = [*bias] if bias else engine_of(model).runner.network.head.tokens
        assert_likeliest(drafts_of(model, monkeypatch, logit_bias=bias), next_logits, allowed)
        assert bool(model.stats.accepted_tokens) == bool(bias)


def test_gemma_s_guesses_are_those_of_transformers(tmp_path, monkeypatch):
    saved = Checkpoint.of(tmp_path / "model", "gemma4_text, shared KV")
    head, body = save_gemma_head(tmp_path / "head"), saved.model.model
    monkeypatch.setenv("TRUENO_CACHE", str(tmp_path / "cache"))

    def next_logits(tokens, guesses):
        seen = body(torch.tensor([tokens[:-1]]), use_cache=False, return_shared_kv_states=True)
        caches = dict(seen.shared_kv_states)
        caches["sliding_attention"] = [x[:, :, -WINDOW:] for x in caches["sliding_attention"]]
        hidden, position = seen.last_hidden_state[:, -1:], torch.tensor([[len(tokens) - 1]])
        for token in [tokens[-1], *guesses[:2]]:
            both = torch.cat([body.embed_tokens(torch.tensor([[token]])), hidden], -1)
            out = head(inputs_embeds=both, position_ids=position, shared_kv_states=caches)
            hidden = out.last_hidden_state
            yield out.logits[0, 0].numpy()

    with load(saved.converted(), draft=tmp_path / "head") as model:
        allowed = engine_of(model).runner.network.head.tokens
        assert_likeliest(drafts_of(model, monkeypatch), next_logits, allowed)


@slow_on_gpus
async def test_requests_that_guess_together_get_the_tokens_of_each_alone(target, with_head):
    ways = [
        {"logit_bias": FEW},
        {"logit_bias": FEW, "temperature": 2, "seed": 1, "frequency_penalty": 0.1},
        {"regex": "(0123[4-6]){40}", "temperature": 1, "seed": 2},
    ]
    ways = [{"max_tokens": 24, "ignore_eos": True, **way} for way in ways]
    with load(with_head, "native") as alone:
        expected = [await alone.generate([n, 9], **way) for n, way in enumerate(ways)]
    with load(with_head, target) as model:
        with device_held(model):
            streams = [model.stream([n, 9], speculate="mtp", **way) for n, way in enumerate(ways)]

        async def tokens(stream):
            return [piece.token async for piece in stream]

        assert await asyncio.gather(*map(tokens, streams)) == [done.tokens for done in expected]
        assert 0 < model.stats.accepted_tokens < model.stats.guessed_tokens
        await idle(model)


def test_a_head_that_is_always_wrong_rests_and_only_token_ids_leave_the_device(with_head):
    options = {"max_tokens": 300, "ignore_eos": True, "temperature": 0.3, "seed": 0}
    with load(with_head, "native", context=512) as model:
        before = model.device.stats.bytes_read
        done = model.generate_sync([1], speculate="mtp", **options)
        assert model.device.stats.bytes_read - before <= 32 * 300
        assert 0 < model.stats.guessed_tokens <= 30 and model.stats.steps_ahead >= 250
        assert done == model.generate_sync([1], **options)


@pytest.mark.slow
def test_a_warm_load_compiles_what_the_head_needs(with_head):
    with targets.open_target("vulkan") as device:
        model = trueno.llm.load(with_head, device, context=2048, max_sequences=2, warm=True)
        before = device.stats.compilations
        model.generate_sync(range(70), max_tokens=30, logit_bias=FEW, speculate="auto")
        assert device.stats.compilations == before and model.stats.accepted_tokens


def test_mtp_is_refused_without_a_head_and_auto_is_not(path):
    with load(path) as model:
        with pytest.raises(ValueError, match=r"needs a draft head.*draft=.*'auto'"):
            model.generate_sync([1], speculate="mtp")
        assert model.generate_sync([1], max_tokens=3, speculate="auto").tokens
