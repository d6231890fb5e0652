"""Anthropic's own client against a real server, which answers as the library does."""

import time

import anthropic
import httpx
import pytest

from tests.cli.support import user
from tests.serve.support import AUTHORIZED, KEY, Weather
from trueno.llm.text.reader import Reader
from trueno.serve import app, exchange
from trueno.serve.fields import Fields
from trueno.serve.models import Served
from trueno.serve.protocols import messages

ASK = {"model": "claude-anything", "messages": [user("Hello")], "max_tokens": 12}
PLAIN = {"thinking": {"type": "disabled"}}
NO_THOUGHT = {"template": {"enable_thinking": False}}
TOOL = {"name": "weather", "description": "Rain?", "input_schema": Weather.model_json_schema()}
FUNCTION = {"name": "weather", "description": "Rain?", "parameters": TOOL["input_schema"]}


@pytest.fixture
def client(qwen_server):
    with anthropic.Anthropic(base_url=qwen_server.url, api_key=KEY, max_retries=0) as opened:
        yield opened


@pytest.fixture(params=["whole", "streamed"])
def create(request, client):
    def created(extra=None, **fields):
        fields = ASK | fields | {"extra_body": {"temperature": 0, **(extra or {})}}
        if request.param == "whole":
            message = client.messages.create(**fields)
        else:
            with client.messages.stream(**fields) as stream:
                message = stream.get_final_message()
        anthropic.types.Message.model_validate(message.to_dict(warnings=False))
        return message

    return created


def test_a_message_is_the_librarys_with_its_usage(create, client, qwen):
    system = "Be brief. " * 20
    chat = [{"role": "system", "content": system}, user("Hello")]
    expected = qwen.generate_sync(chat, max_tokens=12, split_reasoning=True, **NO_THOUGHT)
    create(system=system, **PLAIN)
    message = create(system=system, **PLAIN)
    assert [(block.type, block.text) for block in message.content] == [("text", expected.text)]
    assert (message.model, message.stop_reason) == ("qwen", "max_tokens")
    usage = message.usage
    assert usage.input_tokens + usage.cache_read_input_tokens == expected.prompt_tokens
    assert (usage.output_tokens, usage.input_tokens <= 16) == (12, True)
    counted = client.messages.count_tokens(
        model="any", system=system, messages=[user("Hello")], **PLAIN
    )
    assert counted.input_tokens == expected.prompt_tokens


def test_thinking_has_a_block_and_a_budget_and_a_stop_sequence_is_named(create, qwen):
    only_x = {"logit_bias": dict.fromkeys(qwen.tokenizer.encode("x"), 100)}
    message = create(only_x, thinking={"type": "enabled", "budget_tokens": 5})
    assert (message.content[0].thinking, message.content[1].text) == ("xxxxx", "xxxxxx")
    message = create(only_x, stop_sequences=["y", "xxx"], **PLAIN)
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "xxx")


def test_a_tool_round_trip(create, qwen):
    choice = {"type": "any", "disable_parallel_tool_use": True}
    tools = [TOOL, {"type": "web_search_20250305", "name": "web_search"}]
    message = create(tools=tools, tool_choice=choice, max_tokens=200, **PLAIN)
    (call,) = message.content
    assert (message.stop_reason, call.type, call.name) == ("tool_use", "tool_use", "weather")
    Weather.model_validate(call.input)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Wet."}
    turns = [user("Hello"), {"role": "assistant", "content": message.content}, user([result])]
    answer = create(messages=turns, tools=tools, **PLAIN)
    called = {"role": "assistant", "tool_calls": [{"name": "weather", "arguments": call.input}]}
    chat = [user("Hello"), called, {"role": "tool", "content": "Wet."}]
    functions = [{"type": "function", "function": FUNCTION}]
    expected = qwen.generate_sync(chat, tools=functions, max_tokens=12, **NO_THOUGHT)
    assert answer.content[0].text == expected.text
    assert (
        answer.usage.input_tokens + answer.usage.cache_read_input_tokens == expected.prompt_tokens
    )


def test_arguments_arrive_in_parts(client):
    request = ASK | PLAIN | {"tools": [TOOL], "max_tokens": 200, "stream": True}
    events = list(
        client.messages.create(**request, tool_choice={"type": "tool", "name": "weather"})
    )
    kinds = [event.type for event in events]
    assert kinds[:2] == ["message_start", "content_block_start"]
    assert kinds[-3:] == ["content_block_stop", "message_delta", "message_stop"]
    parts = [event.delta.partial_json for event in events[2:-3]]
    assert len(parts) > 3 and Weather.model_validate_json("".join(parts))


def test_parse_gives_a_pydantic_model(client):
    request = ASK | PLAIN | {"max_tokens": 100}
    assert isinstance(
        client.messages.parse(**request, output_format=Weather).parsed_output, Weather
    )


def test_a_last_message_of_the_assistants_is_continued(create, qwen):
    turns = [user("Hello"), {"role": "assistant", "content": "Well"}]
    options = {"continue_final_message": True, "split_reasoning": True, **NO_THOUGHT}
    expected = qwen.generate_sync(turns, max_tokens=12, **options)
    assert create(messages=turns, **PLAIN).content[0].text == expected.text


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def test_an_agents_request_is_read_whole_and_starts_alike_each_time(qwen):
    def shown(stamp):
        call = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "W4"}}
        result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [text("W5")]}
        thought = {"type": "thinking", "thinking": "Hm.", "signature": "x"}
        body = {
            "system": [
                text(f"x-anthropic-billing-header: cc_version=2.1; cch={stamp};"),
                text("W1"),
            ],
            "messages": [
                user([text("W2")]),
                {"role": "assistant", "content": [thought, text("W3"), call]},
                user([result | {"is_error": True}, text("W6")]),
                {"role": "system", "content": "W7"},
            ],
            "tools": [TOOL | {"cache_control": {"type": "ephemeral"}}],
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": []},
            "metadata": {"user_id": "a"},
            "max_tokens": 32_000,
        }
        request, _ = messages.read(Served("qwen", qwen, {}), Fields(body))
        return qwen.tokenizer.decode(qwen.tokenizer.encode_prompt(request.prompts[0]))

    prompt = shown("a5145")
    assert prompt == shown("ffff0") and "billing" not in prompt and "The call failed." in prompt
    places = [prompt.index(f"W{number}") for number in range(1, 8)]
    assert places == sorted(places)


def test_errors_have_anthropics_form(client, qwen_server):
    picture = {"type": "image", "source": {"type": "url", "url": "https://a.test/cat.png"}}
    for cause, changes in (
        ("is not fetched", {"messages": [user([picture])]}),
        (
            "messages.0.content.0.type 'search_result' is not",
            {"messages": [user([{"type": "search_result"}])]},
        ),
        ("prompt is too long", {"messages": [user("? " * 5000)]}),
        ("mcp_servers is not supported", {"extra_body": {"mcp_servers": [{}]}}),
    ):
        with pytest.raises(anthropic.BadRequestError, match=cause) as refused:
            client.messages.create(**ASK | changes)
        assert refused.value.body["type"] == "error"
        assert refused.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(anthropic.AuthenticationError) as refused:
        client.with_options(api_key="wrong").messages.create(**ASK)
    assert refused.value.body["error"]["type"] == "authentication_error"
    with_bearer = httpx.post(
        f"{qwen_server.url}/v1/messages?beta=true", json=ASK, headers=AUTHORIZED
    )
    assert with_bearer.status_code == 200


async def test_a_silent_stream_has_a_heartbeat(qwen, monkeypatch):
    push = Reader.push
    monkeypatch.setattr(exchange, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(Reader, "push", lambda *a, **k: time.sleep(0.3) or push(*a, **k))
    transport = httpx.ASGITransport(app({"qwen": qwen}))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        events = await client.post("/v1/messages", json=ASK | {"max_tokens": 2, "stream": True})
    assert "\n\n:\n\n" in events.text and events.text.endswith('{"type":"message_stop"}\n\n')


def test_a_failure_in_mid_stream_is_an_error_event(qwen_server, qwen):
    events = qwen_server.failing_stream("/v1/messages", ASK | PLAIN, qwen.tokenizer)
    assert events[-1]["error"]["type"] == "api_error" and events[-1]["type"] == "error"
