"""OpenAI's own client on `/v1/responses`, against a real server."""

import json

import httpx
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.cli.support import user
from tests.llm.dictation import dictate
from tests.serve.support import Weather
from trueno.serve import app
from trueno.serve.fields import Fields
from trueno.serve.models import Served
from trueno.serve.protocols import responses

ASK = {"model": "gpt-anything", "input": "Hello", "max_output_tokens": 16, "temperature": 0}
PLAIN = {"reasoning": {"effort": "none"}}
NO_THOUGHT = {"template": {"enable_thinking": False}}
FUNCTION = {"name": "weather", "description": "Rain?", "parameters": Weather.model_json_schema()}
TOOL = {"type": "function", **FUNCTION, "strict": False}
ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False, "max_output_tokens": 200}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture
def client(qwen_server):
    with qwen_server.client() as opened:
        yield opened


@pytest.fixture(params=["whole", "streamed"])
def create(request, client):
    """It checks every object against the client's own types, and each item against its deltas."""

    def created(**fields):
        if request.param == "whole":
            return Response.model_validate(client.responses.create(**ASK | fields).to_dict())
        with client.responses.stream(**ASK | fields) as stream:
            list(stream)  # The client's own bookkeeping raises at an event out of place.
        raw = client.responses.create(**ASK | fields, stream=True)
        events = [EVENT.validate_python(event.to_dict()) for event in raw]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        response = events[-1].response
        assert [e.item for e in events if e.type == "response.output_item.done"] == response.output
        for item in response.output:
            deltas = [e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id]
            written = getattr(item, "arguments", None) or getattr(item, "input", None)
            assert "".join(deltas) == (written or item.content[0].text)
        return response

    return created


def test_a_response_is_the_librarys_with_its_usage(create, qwen):
    system = "Be brief. " * 20
    chat = [{"role": "system", "content": system}, user("Hello")]
    expected = qwen.generate_sync(chat, max_tokens=16, split_reasoning=True, **NO_THOUGHT)
    create(instructions=system, **PLAIN)
    response = create(
        instructions=system, store=False, include=["reasoning.encrypted_content"], **PLAIN
    )
    assert (response.output_text, response.model) == (expected.text, "qwen")
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens) == (expected.prompt_tokens, 16)
    assert usage.input_tokens_details.cached_tokens >= expected.prompt_tokens - 16


def test_reasoning_is_an_item_of_its_own(create, qwen):
    only_x = dict.fromkeys(qwen.tokenizer.encode("x"), 100)
    response = create(extra_body={"logit_bias": only_x, "max_reasoning_tokens": 5})
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert (response.output[0].content[0].text, response.output_text) == ("x" * 5, "x" * 10)
    assert response.usage.output_tokens_details.reasoning_tokens == 5


def test_a_tool_round_trip(create, qwen):
    tools = [TOOL, {"type": "web_search"}]
    response = create(tools=tools, **ONE_CALL, extra_body={"max_reasoning_tokens": 4})
    thought, call = response.output
    assert (response.status, call.type, call.name) == ("completed", "function_call", "weather")
    Weather.model_validate_json(call.arguments)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Wet."}
    answer = create(input=[user("Hello"), *response.output, result], tools=tools, **PLAIN)
    called = {"name": "weather", "arguments": json.loads(call.arguments)}
    reply = {"role": "assistant", "reasoning": thought.content[0].text, "tool_calls": [called]}
    chat = [user("Hello"), reply, {"role": "tool", "content": "Wet."}]
    functions = [{"type": "function", "function": FUNCTION}]
    expected = qwen.generate_sync(chat, tools=functions, max_tokens=16, **NO_THOUGHT)
    assert (answer.output_text, answer.usage.input_tokens) == (
        expected.text,
        expected.prompt_tokens,
    )


def test_a_call_that_is_cut_short_is_incomplete(create):
    whole = create(tools=[TOOL], **ONE_CALL, **PLAIN)
    most = whole.usage.output_tokens - 30
    (call,) = create(tools=[TOOL], **ONE_CALL | {"max_output_tokens": most}, **PLAIN).output
    assert call.status == "incomplete" and whole.output[0].arguments.startswith(call.arguments)


def test_a_tool_in_a_namespace_keeps_its_name_and_the_choice_may_be_narrowed(create):
    group = {"type": "namespace", "name": "sky", "description": "Sky.", "tools": [TOOL]}
    other = TOOL | {"name": "other"}
    only = {
        "type": "allowed_tools",
        "mode": "required",
        "tools": [{"type": "function", "name": "other"}],
    }
    (call,) = create(tools=[group], **ONE_CALL, **PLAIN).output
    assert (call.namespace, call.name) == ("sky", "weather")
    (call,) = create(tools=[TOOL, other], **ONE_CALL | {"tool_choice": only}, **PLAIN).output
    assert (call.namespace, call.name) == (None, "other")


def test_parse_gives_a_pydantic_model(client):
    request = ASK | PLAIN | {"max_output_tokens": 100}
    assert isinstance(client.responses.parse(**request, text_format=Weather).output_parsed, Weather)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"previous_response_id": "resp_1"},
            "previous_response_id is not supported.*stores nothing",
        ),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "stores nothing"),
        ({"input": [user([{"type": "input_image", "image_url": "data:,"}])]}, "is not fetched"),
        ({"input": [user([{"type": "input_file"}])]}, "input.0.content.0.type 'input_file'"),
        ({"background": True}, "background is not supported"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type must be"),
    ],
)
def test_what_needs_state_or_the_vendor_is_refused(client, changes, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.responses.create(**ASK | changes)


def test_a_failure_in_mid_stream_is_a_failed_response(qwen_server, qwen):
    events = qwen_server.failing_stream("/v1/responses", ASK | PLAIN, qwen.tokenizer)
    assert EVENT.validate_python(events[-1]).response.error.code == "server_error"


async def test_a_custom_tool_takes_one_text(qwen, monkeypatch):
    patch = "*** Begin\n  <a>\n*** End"
    call = f"<tool_call>\n<function=edit>\n<parameter=input>\n{patch}\n</parameter>\n</function>"
    dictate(monkeypatch, qwen.tokenizer.encode(f"{call}\n</tool_call><|im_end|>", special=True) * 9)
    transport = httpx.ASGITransport(app({"qwen": qwen}))
    client = httpx.AsyncClient(transport=transport, base_url="http://localhost")
    request = ASK | PLAIN | {"tools": [{"type": "custom", "name": "edit"}], "max_output_tokens": 99}
    response = Response.model_validate((await client.post("/v1/responses", json=request)).json())
    (item,) = response.output
    assert (item.type, item.name, item.input) == ("custom_tool_call", "edit", patch)

    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "Done."}
    turns = [user("Hello"), item.to_dict(), result]
    translated, _ = responses.read(Served("qwen", qwen, {}), Fields({"input": turns}))
    assert call in qwen.tokenizer.decode(qwen.tokenizer.encode_prompt(translated.prompts[0]))
