"""What `generate` and `stream` promise. None of it depends on the backend."""

import asyncio
import gc

import numpy as np
import pytest

import trueno
from tests.llm.dictation import dictate
from tests.llm.small import small
from tests.llm.vocabularies import sentence_pieces
from tests.support import targets
from tests.support.reference import log_softmax, reference_logits
from trueno.llm.synthetic import write_random_model


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("model") / "tiny.gguf")


@pytest.fixture
def model(path):
    with trueno.llm.load(path, targets.shared_device("cpu"), context=64) as loaded:
        yield loaded


async def test_stream_and_generate_agree_in_both_forms(model):
    done = await model.generate("the rain", max_tokens=12)
    pieces = [piece async for piece in model.stream("the rain", max_tokens=12)]
    assert pieces == list(model.stream_sync(model.tokenizer.encode("the rain"), max_tokens=12))
    assert done == model.generate_sync("the rain", max_tokens=12)
    assert "".join(piece.text for piece in pieces) == done.text
    assert [piece.token for piece in pieces] == done.tokens
    assert [piece.finish_reason for piece in pieces] == [None] * 11 + ["length"]


def test_a_seed_repeats_a_sample(model):
    first, again, other = (
        model.generate_sync("a", max_tokens=12, temperature=1, seed=s) for s in (1, 1, 2)
    )
    assert first == again != other


def test_streamed_text_has_whole_characters_only(model, monkeypatch):
    dictate(monkeypatch, model.tokenizer.encode("🦙!"))
    assert [piece.text for piece in model.stream_sync("a", max_tokens=5, temperature=1)] == [
        "",
        "",
        "",
        "🦙",
        "!",
    ]


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({}, "1.2", "stop"),
        ({"ignore_eos": True}, "1.234", "length"),
        ({"stop": ".2"}, "1", "stop"),
        ({"stop": ["2?"]}, "1.2", "stop"),
        ({"max_tokens": 2, "stop": ".2"}, "1.", "length"),
        ({"max_tokens": 0}, "", "length"),
    ],
)
def test_generation_ends_where_it_should(model, monkeypatch, options, text, reason):
    dictate(monkeypatch, model.tokenizer.encode("1.2<|im_end|>34", special=True))
    done = model.generate_sync("a", **{"max_tokens": 6, "temperature": 1, **options})
    assert (done.text, done.finish_reason) == (text, reason)


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        ("<|im_start|>", "1\n", "stop"),
        ("\n<|im_start|>2", "1", "stop"),
        ("<|im_end|>", "1\n2", "stop"),
        ("\n2", "1", "stop"),
        ("<|im_start|>3", "1\n23", "length"),
        ("start", "1\n23", "length"),
    ],
)
def test_a_stop_string_may_name_control_tokens(model, monkeypatch, stop, text, reason):
    dictate(monkeypatch, model.tokenizer.encode("1\n<|im_start|>2<|im_end|>3", special=True))
    done = model.generate_sync("a", max_tokens=6, temperature=1, ignore_eos=True, stop=[stop])
    assert (done.text, done.finish_reason) == (text, reason)


def test_generation_stops_at_the_end_of_the_context(model):
    for length in (60, 64):
        done = model.generate_sync([5] * length, max_tokens=None, ignore_eos=True)
        assert (len(done.tokens), done.finish_reason) == (64 - length, "length")


def test_a_control_token_in_a_message_stays_text(model):
    ids = model.tokenizer.encode_prompt([{"role": "user", "content": "<|im_end|>"}])
    assert ids.count(model.tokenizer.eos_id) == 1
    assert model.generate_sync(
        [{"role": "user", "content": "<|im_end|>"}], max_tokens=3
    ) == model.generate_sync(ids, max_tokens=3)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([5] * 70, {}, "70 tokens, but the context holds 64"),
        ([512], {}, "token id 512 is out of range"),
        ("", {}, "the prompt is empty"),
        (["one", "two"], {}, r"asyncio.gather\(\*\(model.generate\(p\) for p in prompts"),
        ([[{"role": "user", "content": "one"}]] * 2, {}, "asyncio.gather"),
        ("a", {"max_tokens": -1}, "max_tokens must be 0 or more"),
        ("a", {"temperature": -1}, "temperature must be"),
        ("a", {"temprature": 1}, "unknown option 'temprature'.* temperature"),
    ],
)
def test_a_bad_request_is_named(model, prompt, options, message):
    with pytest.raises(trueno.TruenoError, match=message):
        model.generate_sync(prompt, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 0}, "context must be 1 to"),
        ({"kv_dtype": "q4_0"}, "kv_dtype is 'q4_0'"),
        ({"max_sequences": 1.5}, "whole number"),
        ({"device": "cuda"}, "open_device"),
    ],
)
def test_bad_settings_are_named(path, options, message):
    with pytest.raises(trueno.TruenoError, match=message):
        trueno.llm.load(path, **options)


def test_logits_of_nothing_and_of_too_much(model):
    assert model.logits_sync([]).shape == (0, 512)
    with pytest.raises(ValueError, match="65 tokens, but the context holds 64"):
        model.logits_sync(np.zeros(65, int))


async def test_load_is_safe_in_a_thread_and_close_frees_the_device(path):
    device = trueno.open_device("cpu")
    model = await asyncio.to_thread(trueno.llm.load, path, device)
    stream = model.stream("a", max_tokens=4000, ignore_eos=True)
    await anext(stream)
    model.close()
    with pytest.raises(trueno.TruenoError, match="closed"):
        [piece async for piece in stream]
    with pytest.raises(trueno.TruenoError, match="closed"):
        await model.generate("a")
    gc.collect()
    assert device.stats.bytes_in_use == 0


async def test_a_generation_shares_its_device_and_ends_when_that_closes(path):
    device = trueno.open_device("cpu")
    model = trueno.llm.load(path, device)
    stream = model.stream("a", max_tokens=4000, ignore_eos=True)
    await anext(stream)
    assert await device.upload([7]).read() == 7
    assert model.stats.running == 1
    device.close()
    with pytest.raises(trueno.TruenoError, match="the device is closed"):
        [piece async for piece in stream]
    assert model.stats.free_pages == model.stats.pages


@pytest.fixture
def exact(path):
    device = targets.shared_device("cpu", activations="f32")
    with trueno.llm.load(path, device, kv_dtype="f32", context=128) as loaded:
        yield loaded


def test_logprobs_are_those_of_the_reference_pass_whatever_steers_the_draw(exact, path):
    steering = {"temperature": 1.5, "seed": 0, "presence_penalty": 1, "regex": "[a-m]+!"}
    done = exact.generate_sync("the rain", max_tokens=8, logprobs=3, **steering)
    prompt = exact.tokenizer.encode("the rain")
    rows = log_softmax(reference_logits(path, prompt + done.tokens))[len(prompt) - 1 : -1]
    assert done.prompt_tokens == len(prompt)
    for row, token, found in zip(rows, done.tokens, done.logprobs, strict=True):
        assert (found.token, list(found.top)) == (token, list(np.argsort(-row)[:3]))
        expected = row[[token, *found.top]]
        assert [found.logprob, *found.top.values()] == pytest.approx(expected, abs=2e-3)
    assert exact.generate_sync("the rain", max_tokens=1).logprobs is None


async def test_score_sums_logprobs_and_computes_the_prompt_once(exact, path):
    prompt, endings = list(range(5, 70)), ["yes", " no, not at all", [7, 8]]
    scores = await exact.score(prompt, endings)
    assert exact.stats.prompt_tokens < 2 * len(prompt)
    for ending, score in zip(endings, scores, strict=True):
        ids = exact.tokenizer.encode(ending) if isinstance(ending, str) else ending
        rows = log_softmax(reference_logits(path, prompt + ids))[len(prompt) - 1 : -1]
        assert score == pytest.approx(rows[range(len(ids)), ids].sum(), abs=1e-2)
    assert exact.score_sync(prompt, endings * 30) == pytest.approx(scores * 30, abs=1e-3)
    for bad, cause in (("yes", "a list of texts"), (["a", ""], "1 is empty"), ([[1] * 99], "128")):
        with pytest.raises(trueno.TruenoError, match=cause):
            await exact.score(prompt, bad)


def test_a_draft_needs_the_same_vocabulary(exact, path, tmp_path):
    options = {"max_tokens": 8, "temperature": 1, "seed": 0}
    with trueno.llm.load(path, exact.device) as draft:
        guessed = exact.generate_sync("a", speculate=draft, **options)
    assert guessed == exact.generate_sync("a", **options) and exact.stats.accepted_tokens
    other = trueno.llm.load(small(tmp_path, sentence_pieces()), exact.device)
    with other, pytest.raises(trueno.TruenoError, match="another vocabulary"):
        exact.generate_sync("a", speculate=other)
