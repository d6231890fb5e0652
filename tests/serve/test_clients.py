"""The clients that people have, against a real server, which answers as the library does."""

import base64
import signal
from typing import Literal

import gguf
import httpx
import numpy as np
import openai
import pydantic
import pytest

import trueno
from tests.cli.support import PATIENCE, user
from tests.llm.encoders import RERANKER, save
from tests.llm.small import small
from tests.serve.support import AUTHORIZED, KEY, eventually, serving
from tests.support import targets
from trueno.llm.convert.weights import convert

HELLO = [user("a private greeting")]
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>{% endfor %}<|im_start|>assistant <think>{{ '</think>' if not enable_thinking }}"
)
ENDLESS = {"max_tokens": 4000, "extra_body": {"ignore_eos": True}}


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "São Paulo"]
    rain: bool


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    found = {"chat": small(folder, {"tokenizer.chat_template": TEMPLATE}, "chat")}
    for name, kind in (("vectors", "AutoModel"), ("ranks", RERANKER)):
        save(folder / name, kind=kind)
        found[name] = convert(folder / name, folder / f"{name}.gguf", "f32")
    return found


@pytest.fixture(scope="module")
def library(files):
    return {name: trueno.llm.load(p, targets.shared_device("cpu")) for name, p in files.items()}


@pytest.fixture(scope="module")
def server(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    damaged = small(folder, name="damaged")
    tensors = gguf.GGUFReader(damaged, "r+").tensors
    next(tensor for tensor in tensors if tensor.name == "output_norm.weight").data[0] = np.nan
    models = files["chat"], files["vectors"], f"org/ranks={files['ranks']}", damaged
    limits = "--max-sequences", 4, "--max-queue", 2
    with serving(folder, *models, *limits) as running:
        yield running


@pytest.fixture
def client(server):
    with server.client() as opened:
        yield opened
    eventually(server.is_idle)


def test_models_are_known_by_name(client):
    assert [model.id for model in client.models.list()] == [
        "chat",
        "vectors",
        "org/ranks",
        "damaged",
    ]
    assert client.models.retrieve("org/ranks").id == "org/ranks"


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"seed": 3, "top_p": 0.9, "presence_penalty": 1, "frequency_penalty": 0.5},
        {"seed": 3, "logit_bias": {"101": 5}, "stop": ["ee"]},
    ],
)
def test_a_chat_is_the_librarys_whole_or_streamed(client, library, options):
    expected = library["chat"].generate_sync(HELLO, max_tokens=24, **{"temperature": 1} | options)
    request = {"model": "chat", "messages": HELLO, "max_completion_tokens": 24, **options}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as s:
        list(s)
        streamed = s.current_completion_snapshot
    for done in (whole, streamed):
        (choice,) = done.choices
        assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
        assert choice.finish_reason == expected.finish_reason
        counts = (done.usage.prompt_tokens, done.usage.completion_tokens)
        assert counts == (expected.prompt_tokens, len(expected.tokens))
    assert streamed.usage.prompt_tokens_details.cached_tokens == (counts[0] - 1) // 16 * 16


def test_n_choices_differ_and_carry_their_logprobs(client, library):
    request = {"model": "chat", "messages": HELLO, "max_tokens": 5, "n": 3, "seed": 7}
    request |= {"logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**request)
    chunks = [c.choices[0] for c in client.chat.completions.create(**request, stream=True)]
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        options = {"max_tokens": 5, "temperature": 1, "logprobs": 2, "seed": 7 + choice.index}
        expected = library["chat"].generate_sync(HELLO, **options).logprobs
        own = [c.logprobs.content[0] for c in chunks if c.index == choice.index and c.logprobs]
        for entries in (choice.logprobs.content, own):
            for entry, one in zip(entries, expected, strict=True):
                assert bytes(entry.bytes) == library["chat"].tokenizer.token_bytes(one.token)
                found = [entry.logprob, *(top.logprob for top in entry.top_logprobs)]
                assert found == pytest.approx([one.logprob, *one.top.values()], abs=1e-2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_take_texts_or_ids(client, library):
    prompts = ["one", [5, 6]]
    expected = [library["chat"].generate_sync(p, max_tokens=16, logprobs=1) for p in prompts]
    request = {"model": "chat", "prompt": prompts, "temperature": 0}
    whole = client.completions.create(**request, logprobs=1)
    chunks = [c.choices[0] for c in client.completions.create(**request, stream=True, echo=True)]
    for index, (echo, done) in enumerate(zip(["one", "\x05\x06"], expected, strict=True)):
        assert whole.choices[index].text == done.text
        found = whole.choices[index].logprobs.token_logprobs
        assert found == pytest.approx([one.logprob for one in done.logprobs], abs=1e-2)
        assert "".join(c.text for c in chunks if c.index == index) == echo + done.text
    assert whole.usage.prompt_tokens == sum(done.prompt_tokens for done in expected)


def test_parse_gives_a_pydantic_model(client):
    request = {"model": "chat", "messages": HELLO, "response_format": Weather}
    assert isinstance(client.chat.completions.parse(**request).choices[0].message.parsed, Weather)
    with client.chat.completions.stream(**request) as stream:
        assert isinstance(stream.get_final_completion().choices[0].message.parsed, Weather)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_round_trip(client, library, streamed):
    tools = [openai.pydantic_function_tool(Weather)]
    request = {"model": "chat", "tools": tools, "temperature": 0}
    asking = {"messages": HELLO, "tool_choice": "required", "parallel_tool_calls": False}
    if streamed:
        with client.chat.completions.stream(**request, **asking) as stream:
            (choice,) = stream.get_final_completion().choices
    else:
        (choice,) = client.chat.completions.create(**request, **asking).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "Weather")
    arguments = Weather.model_validate_json(call.function.arguments).model_dump()

    result = {"role": "tool", "tool_call_id": call.id, "content": "Wet."}
    answer = client.chat.completions.create(
        **request, messages=[*HELLO, choice.message, result], max_tokens=8
    )
    (called,) = library["chat"].generate_sync(HELLO, tools=tools, tool_choice="Weather").tool_calls
    chat = [*HELLO, {"role": "assistant", "tool_calls": [called]}, result]
    expected = library["chat"].generate_sync(chat, tools=tools, max_tokens=8)
    assert (called.arguments, answer.choices[0].message.content) == (arguments, expected.text)


def test_reasoning_has_its_own_field(client):
    request = {"model": "chat", "messages": HELLO, "max_tokens": 6, "logit_bias": {"120": 100}}
    request["extra_body"] = {"chat_template_kwargs": {"enable_thinking": True}}
    message = client.chat.completions.create(**request).choices[0].message
    assert (message.reasoning_content, message.content) == ("xxxxxx", "")
    deltas = [c.choices[0].delta for c in client.chat.completions.create(**request, stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "xxxxxx"


def test_embeddings_as_floats_and_base64(client, library):
    texts = ["the rain", "a b c"]
    expected = library["vectors"].embed_sync(texts)
    for form in (openai.omit, "float", "base64"):
        done = client.embeddings.create(model="vectors", input=texts, encoding_format=form)
        rows = [item.embedding for item in done.data]
        if form == "base64":
            rows = [np.frombuffer(base64.b64decode(row), "<f4") for row in rows]
        np.testing.assert_allclose(rows, expected, atol=1e-6)
        assert done.usage.total_tokens == library["vectors"].count_tokens(texts)


def test_rerank_gives_the_best_first(client, library):
    documents = ["the rain", "a b c", "zebra"]
    scores = library["ranks"].rerank_sync("rain", documents)
    body = {"model": "org/ranks", "query": "rain", "documents": documents, "top_n": 2}
    results = client.post("/rerank", body=body, cast_to=object)["results"]
    assert [(r["index"], r["relevance_score"], r["document"]["text"]) for r in results] == [
        (i, pytest.approx(scores[i], abs=1e-6), documents[i]) for i in np.argsort(-scores)[:2]
    ]


def test_each_status_is_its_own_exception(client, server, files):
    def ask(asker=client, **changes):
        return asker.chat.completions.create(**{"model": "chat", "messages": HELLO} | changes)

    for kind, cause, changes in (
        (openai.BadRequestError, "audio is not supported", {"audio": {"voice": "alloy"}}),
        (openai.BadRequestError, "is an encoder", {"model": "vectors"}),
        (openai.AuthenticationError, "key", {"asker": server.client("wrong")}),
        (openai.PermissionDeniedError, "Origin", {"extra_headers": {"Origin": "http://a.test"}}),
        (openai.NotFoundError, "there are: chat", {"model": str(files["chat"])}),
        (openai.InternalServerError, "not finite", {"model": "damaged"}),
    ):
        with pytest.raises(kind, match=cause):
            ask(**changes)
    with pytest.raises(openai.BadRequestError) as too_long:
        ask(messages=[user("? " * 3000)])
    assert too_long.value.code == "context_length_exceeded"
    with pytest.raises(openai.APIError, match="not finite"):
        list(ask(model="damaged", stream=True))


def test_a_full_queue_is_a_429_before_any_stream_and_leaving_frees_all(client, server):
    request = {"model": "chat", "messages": HELLO, "stream": True, **ENDLESS}
    before = server.metric("trueno_generated_tokens_total")
    with client.chat.completions.create(**request, n=5):
        with pytest.raises(openai.RateLimitError) as refused:
            client.chat.completions.create(**request, n=2)
        assert refused.value.response.headers["Retry-After"] == "1"
    eventually(server.is_idle)
    with pytest.raises(openai.APITimeoutError):
        client.chat.completions.create(**request | {"stream": False}, n=4, timeout=0.2)
    eventually(server.is_idle)
    assert server.metric("trueno_generated_tokens_total") - before < 4 * 4000
    assert server.metric("trueno_requests_total", status="429") == 1


def test_langchain_works_unchanged(server, library):
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(model="chat", base_url=f"{server.url}/v1", api_key=KEY, temperature=0)
    expected = library["chat"].generate_sync(HELLO, max_tokens=8).text
    assert chat.invoke(HELLO, max_tokens=8).content == expected
    assert "".join(chunk.content for chunk in chat.stream(HELLO, max_tokens=8)) == expected
    for method in ("json_schema", "function_calling"):
        assert isinstance(chat.with_structured_output(Weather, method=method).invoke("a"), Weather)


def test_sigterm_finishes_what_runs_and_the_log_holds_no_secret(files, tmp_path):
    with serving(tmp_path, files["chat"]) as server, server.client() as client:
        httpx.post(f"{server.url}/v1/{KEY}?key={KEY}", json=HELLO, headers=AUTHORIZED)
        with pytest.raises(openai.BadRequestError):
            client.chat.completions.create(model="chat", messages=[user([HELLO[0]["content"]])])
        request = ENDLESS | {"max_tokens": 500, "stream_options": {"include_usage": True}}
        stream = client.chat.completions.create(
            model="chat", messages=HELLO, stream=True, **request
        )
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].usage.completion_tokens == 500
        assert server.process.wait(PATIENCE) == 0
    log = server.log.read_text()
    assert "/v1/chat/completions 200" in log and "private" not in log and KEY not in log
