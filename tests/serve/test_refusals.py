"""What the application refuses, called directly, with no socket."""

import asyncio
import json
import subprocess
import sys
import time

import httpx
import pytest

import trueno
from tests.cli.support import ON_CPU, ROOT, user
from tests.llm.small import small
from tests.serve.support import AUTHORIZED, KEY
from tests.support import targets
from trueno.cli import main
from trueno.cli.serve import exposure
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
        ({"reasoning_effort": "high"}, "reasoning_effort is not supported"),
        ({"response_format": {"type": "xml"}}, "response_format.type must be"),
        ({"response_format": {"type": "json_schema"}}, "json_schema.schema is missing"),
        ({"messages": None}, "messages is missing"),
        ({"messages": [1, 2]}, "messages must list objects"),
        ({"messages": [user([{"type": "image_url"}])]}, "must be text"),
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


async def test_what_changes_nothing_is_accepted(model):
    harmless = {"user": "u", "store": False, "best_of": 1, "stop": None, "seed": -1, "top_k": -1}
    messages = [{"role": "developer", "content": [{"type": "text", "text": "hi"}]}]
    request = {"messages": messages, "max_tokens": 0, "tools": [], "audio": None, **harmless}
    done = (await client_of(model).post(CHAT, json=request)).json()
    expected = model.generate_sync([{"role": "system", "content": "hi"}], max_tokens=0)
    assert done["usage"]["total_tokens"] == expected.prompt_tokens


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
        ({"Origin": "http://localhost:8000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Authorization": ""}, 401),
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
    assert (await client.options(CHAT, headers=asking)).status_code == 200
    assert (await client_of(model).options(CHAT, headers=asking)).status_code == 403


async def test_slow_preparation_holds_nobody_else_up_and_a_fault_logs_no_prompt(
    model, monkeypatch, caplog
):
    entered, released, loop = asyncio.Event(), [], asyncio.get_running_loop()

    def stuck(tokenizer, prompt, **chat):
        loop.call_soon_threadsafe(entered.set)
        deadline = time.monotonic() + 30
        while not released and time.monotonic() < deadline:
            time.sleep(0.01)
        raise KeyError(prompt)

    monkeypatch.setattr(Tokenizer, "encode_prompt", stuck)
    client = client_of(model)
    slow = asyncio.create_task(client.post(CHAT, json=ASK | {"messages": [user("private")]}))
    await entered.wait()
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
