"""What the application refuses, called directly, with no socket."""

import asyncio
import json
import subprocess
import sys
import time

import httpx
import psutil
import pytest

import trueno
from tests.cli.support import ON_CPU, ROOT, user
from tests.llm.encoders import RERANKER, save
from tests.llm.small import small
from tests.serve.support import AUTHORIZED, KEY, eventually
from tests.support import targets
from trueno.cli import main
from trueno.cli.serve import exposure
from trueno.llm.convert.weights import convert
from trueno.llm.text import grammar_trial
from trueno.llm.text.grammars import Constraint, Grammars
from trueno.llm.text.tokenizer import Tokenizer
from trueno.serve import app, exchange, fields

CHAT, JSON = "/v1/chat/completions", {"Content-Type": "application/json"}
ASK = {"model": "m", "messages": [user("hi")], "max_tokens": 2}


@pytest.fixture
def model(tmp_path):
    with trueno.llm.load(small(tmp_path), targets.shared_device("cpu"), context=256) as loaded:
        yield loaded


def client_of(model, *key, **settings):
    transport = httpx.ASGITransport(app({"m": model}, *key, **settings))
    return httpx.AsyncClient(transport=transport, base_url="http://localhost:8000")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"best_of": 2}, "best_of is not supported"),
        ({"functions": [{}]}, "functions is not supported"),
        ({"temprature": 1}, "temprature is not supported"),
        ({"reasoning_effort": "hard"}, "effort must be one of"),
        ({"response_format": {"type": "xml"}}, "response_format.type must be"),
        ({"response_format": {"type": "json_schema"}}, "json_schema.schema is missing"),
        ({"messages": None}, "messages is missing"),
        ({"messages": [1, 2]}, "messages must list objects"),
        ({"messages": [user([{"type": "image_url"}])]}, "a picture is"),
        ({"messages": [user("\ud800")]}, "lone surrogate"),
        ({"messages": [user("a" * 99_000)]}, "characters, but the context holds 256"),
        ({"n": 129}, "n must be from 1 to 128"),
        ({"n": True}, "n must be an integer"),
        ({"stream": "yes"}, "stream must be true or false"),
        ({"temperature": -1}, "temperature must be"),
        ({"temperature": float("nan")}, "NaN is no number"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logit_bias": {"9999": 1}}, "logit_bias has id 9999"),
        ({"stop": ["a"] * 33}, "32 strings"),
        ({"tools": [{}] * 129}, "limit of 128"),
        ({"json_schema": {"enum": ["a" * 200_000]}}, "limit is 200,000"),
        ({"metadata": json.loads("[" * 65 + "]" * 65)}, "64 levels"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_bad_field_is_a_400_that_names_it(model, changes, cause):
    response = await client_of(model).post(CHAT, content=json.dumps(ASK | changes), headers=JSON)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


async def test_no_value_in_any_field_is_a_500(model):
    client, values = client_of(model), [0, -1, 1e308, 10**400, True, "", "x", [], [[]], [{}], {}]
    values += [{"type": []}, {"a": {}}, [{"role": []}], [{"role": "assistant", "tool_calls": [1]}]]
    names = {*trueno.llm.model.Options.__annotations__, "model", "n", "stream", "stream_options"}
    for route, own in ((CHAT, "messages"), ("/v1/completions", "prompt")):
        request = {"model": "m", "max_tokens": 1, own: ASK.get(own, "hi")}
        for name in (
            *sorted(names - {"max_tokens"}),
            own,
            "response_format",
            "chat_template_kwargs",
        ):
            for value in values:
                response = await client.post(route, json=request | {name: value})
                assert response.status_code in (200, 400, 404), (name, value)


def variations(value, others):
    """`value` with each of its parts in turn replaced by each of `others`."""
    yield from others
    if isinstance(value, dict):
        for key, item in value.items():
            yield from (value | {key: changed} for changed in variations(item, others))
    elif isinstance(value, list):
        for at, item in enumerate(value):
            for changed in variations(item, others):
                yield [*value[:at], changed, *value[at + 1 :]]


SCHEMA = {"properties": {"a": {"anyOf": [{"$ref": "#/$defs/A"}]}}, "required": ["a"]}
SCHEMA["$defs"] = {"A": {"type": "string", "enum": ["b"]}}
FULL_REQUESTS = {
    "/v1/messages": {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            user("a"),
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f"}]},
            user([{"type": "tool_result", "tool_use_id": "1", "content": "a"}]),
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA, "strict": True}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
    },
    "/v1/responses": {
        "input": [
            user([{"type": "input_text", "text": "a"}]),
            {"type": "reasoning", "summary": [{"text": "a"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "a"},
        ],
        "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}],
        "tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "f"}]},
        "text": {"format": {"type": "json_schema", "schema": {"exclusiveMinimum": 1}}},
    },
    "/tokenize": {"content": "a", "with_pieces": True},
    "/detokenize": {"tokens": [1]},
}


@pytest.mark.parametrize("route", FULL_REQUESTS)
async def test_no_part_of_a_request_to_the_newer_routes_is_a_500(qwen, route):
    client = client_of(qwen)
    nothing = {"max_tokens": 0} if route.startswith("/v1") else {}
    assert (await client.post(route, json=FULL_REQUESTS[route] | nothing)).status_code == 200
    for request in list(variations(FULL_REQUESTS[route], [None, 10**400, "\ud800", [[]], {}]))[5:]:
        response = await client.post(route, content=json.dumps(request | nothing), headers=JSON)
        assert response.status_code in (200, 400), request


async def test_what_changes_nothing_is_accepted(model):
    harmless = {"user": "u", "store": False, "best_of": 1, "stop": None, "seed": -1, "top_k": -1}
    messages = [{"role": "developer", "content": [{"type": "text", "text": "hi"}]}]
    request = {"messages": messages, "max_tokens": 0, "tools": [], "audio": None, **harmless}
    done = (await client_of(model).post(CHAT, json=request)).json()
    expected = model.generate_sync([{"role": "system", "content": "hi"}], max_tokens=0)
    assert done["usage"]["total_tokens"] == expected.prompt_tokens


async def test_the_fields_of_llama_cpps_and_ollamas_clients_mean_what_they_do_there(model):
    async def text(**fields):
        request = {"prompt": "a", "ignore_eos": True, "temperature": 0} | fields
        done = (await client_of(model).post("/v1/completions", json=request)).json()
        return done["choices"][0]["text"], done["usage"]["total_tokens"]

    assert await text(seed=-1, temperature=1) != await text(seed=-1, temperature=1)
    assert await text(seed=-2, temperature=1) == await text(seed=-2, temperature=1)
    assert (await text(max_tokens=-1))[1] == (await text(n_predict=-1))[1] == model.context
    assert await text(n_predict=3, max_tokens=9) == await text(max_tokens=3)
    assert await text(repeat_penalty=9) == await text(repetition_penalty=9) != await text()
    hints = {"verbosity": "low", "prompt_cache_options": {"ttl": "30m"}, "keep_alive": "5m"}
    for effort in ("none", "minimal", "high"):
        request = ASK | hints | {"reasoning_effort": effort, "think": False}
        assert (await client_of(model).post(CHAT, json=request)).status_code == 200


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that a vocabulary is given."""
    lengths, encode = [], Tokenizer._encode

    def counted(tokenizer, text, special):
        lengths.append(len(text))
        return encode(tokenizer, text, special)

    monkeypatch.setattr(Tokenizer, "_encode", counted)
    return lengths


@pytest.mark.parametrize("length", [300, 70_000, 8_000_000])
async def test_a_prompt_that_is_too_long_is_refused_in_the_words_that_clients_know(
    model, tokenized, length
):
    text = "." * length
    for route, request in (
        (CHAT, {"messages": [user(text)]}),
        ("/v1/completions", {"prompt": text}),
        ("/v1/completions", {"prompt": text, "special": True}),
        ("/v1/responses", {"input": text}),
        ("/v1/messages", {"messages": [user(text)]}),
    ):
        response = await client_of(model).post(route, json=request)
        message = response.json()["error"]["message"]
        assert response.status_code == 400 and "maximum context length is 256 tokens" in message
        assert "prompt is too long" in message
    assert max(tokenized, default=0) < 20_000


async def test_a_huge_text_is_refused_or_cut_before_it_is_tokenized(model, tmp_path, tokenized):
    models, huge = {"m": model}, "." * 8_000_000
    for name, kind in (("vectors", "AutoModel"), ("ranks", RERANKER)):
        save(tmp_path / name, kind=kind)
        path = convert(tmp_path / name, tmp_path / f"{name}.gguf", "f32")
        models[name] = trueno.llm.load(path, targets.shared_device("cpu"))
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app(models)), base_url="http://a")
    for route, request in (
        ("/v1/embeddings", lambda text: {"model": "vectors", "input": text}),
        ("/v1/rerank", lambda text: {"model": "ranks", "query": text, "documents": ["a"]}),
        ("/v1/rerank", lambda text: {"model": "ranks", "query": "a", "documents": [text]}),
    ):
        refused = await client.post(route, json=request(huge))
        assert refused.status_code == 400 and "truncate" in refused.text
        cut, short = [
            (await client.post(route, json=request(text) | {"truncate": True})).json()
            for text in (huge, huge[:1000])
        ]
        for done in (cut, short):
            done.get("results", [{}])[0].pop("document", None)
        assert cut == short and "usage" in cut
    many = {"model": "vectors", "input": [huge[:3000]] * 2000}
    assert (await client.post("/v1/embeddings", json=many)).status_code == 400
    assert sum(tokenized) < 1_000_000
    for route, request in (
        ("/tokenize", {"content": huge}),
        ("/v1/messages/count_tokens", {"messages": [user(huge)]}),
        ("/detokenize", {"tokens": [1] * 300_000}),
    ):
        assert (await client.post(route, json=request | {"model": "m"})).status_code == 400
    assert max(tokenized) < 20_000


async def test_a_grammar_that_is_too_much_for_the_model_is_no_fault_of_the_server(
    model, monkeypatch
):
    wide = {"type": "object", "properties": {f"key{i}": {"type": "null"} for i in range(501)}}
    request = ASK | {"json_schema": wide, "max_tokens": 12}
    assert (await client_of(model).post(CHAT, json=request)).status_code == 200
    monkeypatch.setitem(grammar_trial.LIMITS, "max_items_in_row", 1000)  # It fails in mid-reply.
    response = await client_of(model).post(CHAT, json=request)
    assert response.status_code == 400 and "too complex" in response.text


async def test_more_choices_than_can_ever_run_or_wait_are_a_400(tmp_path):
    limits = {"max_sequences": 2, "max_queue": 1, "context": 64}
    with trueno.llm.load(small(tmp_path), targets.shared_device("cpu"), **limits) as model:
        client = client_of(model)
        assert (await client.post(CHAT, json=ASK | {"n": 3})).status_code == 200
        assert (await client.post(CHAT, json=ASK | {"n": 4})).status_code == 400
        prompts = {"prompt": ["a", "b"], "n": 2}
        assert (await client.post("/v1/completions", json=prompts)).status_code == 400


async def test_a_schema_is_compiled_once_for_all_choices(model, monkeypatch):
    compiled, compile_ = [], Grammars._compiled
    monkeypatch.setattr(
        Grammars, "_compiled", lambda *given: compiled.append(1) or compile_(*given)
    )
    request = ASK | {"n": 16, "max_tokens": 9, "seed": 1, "json_schema": {"enum": [1, 2, 3]}}
    choices = (await client_of(model).post(CHAT, json=request)).json()["choices"]
    assert {choice["message"]["content"] for choice in choices} == {"1", "2", "3"}
    assert len(compiled) == 1


async def test_a_schema_stops_compiling_when_its_client_leaves(model, monkeypatch):
    def trials():
        children = psutil.Process().children()
        return [child for child in children if child not in earlier and child.is_running()]

    earlier, compiled = psutil.Process().children(), []
    monkeypatch.setattr(grammar_trial, "MAX_SECONDS", 600)
    monkeypatch.setattr(grammar_trial, "_PROGRAM", "import time; time.sleep(600)")
    monkeypatch.setattr(Constraint, "__init__", lambda *given: compiled.append(given))
    asking = asyncio.create_task(client_of(model).post(CHAT, json=ASK | {"regex": "b" * 2000}))
    await asyncio.to_thread(eventually, trials)
    asking.cancel()
    await asyncio.to_thread(eventually, lambda: not trials())
    assert not compiled


async def test_bodies_routes_and_methods(model, monkeypatch):
    async def endless():
        while True:
            yield b" " * 2**20

    async def stalled():
        yield await asyncio.Event().wait()

    monkeypatch.setattr(exchange, "MAX_WAIT_SECONDS", 0.5)
    client = client_of(model)
    for status, method, route, content, headers in (
        (400, "POST", CHAT, b"{", JSON),
        (400, "POST", CHAT, b"\xff", JSON),
        (400, "POST", CHAT, b"[]", JSON),
        (400, "POST", CHAT, b"[" * 100_000, JSON),
        (400, "POST", "/v1/embeddings", b'{"input": "a"}', JSON),
        (404, "GET", "/v1/other", None, {}),
        (405, "GET", CHAT, None, {}),
        (408, "POST", CHAT, stalled(), JSON),
        (413, "POST", CHAT, b" " * (fields.MAX_BODY_BYTES + 1), JSON),
        (413, "POST", CHAT, b'"' + b"a" * fields.MAX_TEXT_BYTES + b'"', JSON),
        (413, "POST", CHAT, endless(), JSON),
        (415, "POST", CHAT, json.dumps(ASK), {"Content-Type": "text/plain"}),
        (415, "POST", CHAT, json.dumps(ASK), {}),
    ):
        response = await client.request(method, route, content=content, headers=headers)
        assert (response.status_code, list(response.json())) == (status, ["error"])
    model.close()
    assert (await client.get("/health")).status_code == 503


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "127.0.0.1:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "LLM.example.test"}, 200),
        ({"Host": "localhost.other.test:8000"}, 403),
        ({"Origin": "https://page.test"}, 200),
        ({"Origin": "https://page.test.other.test"}, 403),
        ({"Origin": "http://localhost:8001"}, 403),
        ({"Origin": "null"}, 403),
        ({"Authorization": ""}, 401),
        ({"Authorization": f"bearer {KEY}"}, 200),
        ({"Authorization": f"Basic {KEY}"}, 401),
        ({"Authorization": KEY}, 401),
        ({"Authorization": "", "X-Api-Key": KEY}, 200),
        ({"Authorization": "", "X-Api-Key": KEY[:-1]}, 401),
        ({"Authorization": f"Bearer {KEY[:-1]}"}, 401),
        ({"Authorization": "Bearer é".encode()}, 401),
    ],
    ids=str,
)
async def test_only_allowed_hosts_origins_and_keys_get_in(model, headers, status):
    client = client_of(model, KEY, origins=["https://page.test/"], hosts=["llm.example.test"])
    for route in ("/v1/models", "/metrics"):
        response = await client.get(route, headers=AUTHORIZED | headers)
        assert response.status_code == status
        shared = response.headers.get("Access-Control-Allow-Origin")
        assert shared == (headers.get("Origin") if status == 200 else None)


async def test_health_and_an_allowed_pages_preflight_need_no_key(model):
    asking = {"Origin": "https://page.test", "Access-Control-Request-Method": "POST"}
    client = client_of(model, KEY, origins=["https://page.test"])
    assert (await client.get("/health")).status_code == 200
    for other in ("/v1/models/health", "/v1/health", "/health/", "/healthy"):
        assert (await client.get(other)).status_code == 401
    assert (await client.options(CHAT, headers=asking)).status_code == 200
    assert (await client_of(model).options(CHAT, headers=asking)).status_code == 403


async def test_slow_preparation_holds_nobody_else_up_and_a_fault_logs_no_prompt(
    model, monkeypatch, caplog
):
    entered, released, loop = asyncio.Event(), [], asyncio.get_running_loop()

    def stuck(tokenizer, prompt, *more, **chat):
        loop.call_soon_threadsafe(entered.set)
        deadline = time.monotonic() + 30
        while not released and time.monotonic() < deadline:
            time.sleep(0.01)
        raise KeyError(prompt)

    monkeypatch.setattr("trueno.llm.text.prompts.encode_chat", stuck)
    client = client_of(model)
    slow = asyncio.create_task(client.post(CHAT, json=ASK | {"messages": [user("private")]}))
    await asyncio.wait_for(entered.wait(), 30)
    assert (await client.get("/health")).status_code == 200 and not slow.done()
    released.append(True)
    assert (await slow).status_code == 500
    assert "KeyError" in caplog.text and "private" not in caplog.text


def test_a_wider_address_with_no_key_is_warned_of():
    assert "TRUENO_API_KEY" in exposure("0.0.0.0", None)
    assert exposure("0.0.0.0", KEY) is exposure("127.0.0.1", None) is exposure("::1", None) is None


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["a=x", "a=y"], "two models are called"), (["x", "--api-key", ""], "not empty")],
)
def test_a_mistake_in_the_command_is_one_line(capsys, flags, cause):
    assert main(["serve", *flags, *ON_CPU]) == 1 and cause in capsys.readouterr().err


def test_importing_trueno_loads_none_of_the_servers_packages():
    code = "import sys, trueno; sys.modules['starlette'] = None; trueno.serve.app({})"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert "install trueno's serve extra" in done.stderr
