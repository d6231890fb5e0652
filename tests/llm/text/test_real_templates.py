"""llama.cpp's collection of real chat templates: what a model is shown, and what is read back."""

import json
import re
import warnings

import pytest

from tests.llm.text.scripted import (
    ASK,
    Forbidden,
    calls,
    pieces_of,
    said,
    source_of,
    tokenizer_of,
    tool,
)
from tests.support import llama_cpp_source
from trueno.core.errors import TruenoError
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.text.dialects import dialect_of
from trueno.llm.text.prompts import frame
from trueno.llm.text.reasoning import THINK_TAGS, effort_variables, thinking_of
from trueno.llm.text.replies import ReplyParser
from trueno.llm.text.results import Completion
from trueno.llm.text.tokenizer import Tokenizer
from trueno.llm.text.tools import Tools

FIELDS = {
    "title": {"type": "string"},
    "code": {"type": "string"},
    "copies": {"type": "integer"},
    "price": {"type": "number"},
    "signed": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string"}},
    "shelf": {"type": "object", "additionalProperties": {"type": "integer"}},
}
SCHEMA = {"type": "object", "properties": {k: v | {"description": k} for k, v in FIELDS.items()}}
TOOLS = [tool(name, SCHEMA, description="Books.") for name in ("order", "order_again")]
ARGUMENTS = {
    "title": "1984",
    "code": "  if a < b:\n    go({é: [1]})",
    "copies": 1984,
    "price": -2.5,
    "signed": True,
    "tags": ["old", "7"],
    "shelf": {"row": 3},
}
NOT_READ = {
    *("Kimi-K2-Instruct", "Kimi-K2-Thinking"),  # They change a list, which no sandbox allows.
    "fireworks-ai-llama-3-firefunction-v2",  # It wants its tools in a variable of its own.
    "MiniMax-M3",  # It nests a tag for each item of a list.
    "CohereForAI-c4ai-command-r-plus-tool_use",  # It indents its JSON, which we hold to one line.
}
#: The families that trueno runs. Gemma 2 stands for Gemma 3, which has the same rules of turns.
FAMILIES = ["qwen3", "qwen3.5", "granite3", "granite4", "llama3", "mistral", "ministral3"]
FAMILIES += ["gpt-oss", "gemma2", "gemma4", "microsoft-Phi-3.5-mini-instruct"]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, *made, **more):
    listed = [
        {"id": f"call0000{at}", "type": "function", "function": {"name": name, "arguments": given}}
        for at, (name, given) in enumerate(made)
    ]
    return {"role": "assistant", "content": content, "tool_calls": listed, **more}


def result(content, at=0):
    return {"role": "tool", "tool_call_id": f"call0000{at}", "content": content}


def shown(name, chat, **options):
    tokenizer = tokenizer_of(name)
    with warnings.catch_warnings(action="ignore"):
        return tokenizer.decode(frame(tokenizer, chat, options).ids)


def as_written(name, made):
    """What the template writes for these calls, after the prompt that asks for them."""
    template = tokenizer_of(name).template
    prompt = template.render(ASK, tools=TOOLS).partition("Weather?")[2]
    variables = {"add_generation_prompt": False}
    whole = template.render([*ASK, assistant("", *made)], tools=TOOLS, template=variables)
    turn = whole.partition("Weather?")[2]
    tags = [re.findall(r"<[^<>]*>|.", text, re.DOTALL) for text in (prompt, turn)]
    while all(tags) and tags[0][0] == tags[1][0]:
        tags = [rest[1:] for rest in tags]
    marks = thinking_of(template.source) or THINK_TAGS
    # A real vocabulary has an end token for what closes any turn.
    answered = template.render([*ASK, assistant("Yes.")], tools=TOOLS, template=variables)
    reply = "".join(tags[1]).removesuffix(answered.rpartition("Yes.")[2])
    is_open = prompt.rstrip().endswith(marks.opener)
    return marks.closer + reply if is_open and marks.closer not in reply else reply


def in_pieces(name, text, size):
    tokenizer = tokenizer_of(name)
    tools = Tools.of(dialect_of(tokenizer), TOOLS, "auto", True)
    parser = ReplyParser(thinking_of(tokenizer.template_source), False, tools, lambda text: True)
    parts = [parser.push(text[at : at + size]) for at in range(0, len(text), size)]
    found = [call for part in parts for call in part.calls]
    for call in found:
        streamed = [d.arguments for part in parts for d in part.deltas if d.id == call.id]
        assert json.loads("".join(streamed)) == call.arguments
    return [(call.name, call.arguments) for call in found]


def test_a_call_is_read_back_as_nearly_every_template_writes_it():
    showing, unread = [], set()
    for name in llama_cpp_source.chat_template_names():
        made = [("order_again", ARGUMENTS)]
        try:
            text = as_written(name, made)
        except TruenoError:
            if "tool_calls" in tokenizer_of(name).template_source:
                showing.append(name)
                unread.add(name)
            continue
        if "1984" not in text:
            continue
        showing.append(name)
        if dialect_of(tokenizer_of(name)).is_guess:
            unread.add(name)
            continue
        if dialect_of(tokenizer_of(name)).forms[0].again:
            made += [("order", {}), ("order", {"copies": 2})]
            text = as_written(name, made)
        try:
            assert calls(said(name, text, tools=TOOLS, limit=2000)) == made, name
        except Forbidden:
            unread.add(name)
        for size in (1, 2, 7, len(text)):
            assert in_pieces(name, text, size) == made, (name, size)
    print(f"{len(showing) - len(unread)} of {len(showing)}; not {sorted(unread)}")
    assert unread <= NOT_READ and len(showing) >= 60 and len(unread) <= len(showing) // 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "vocabulary", "strict"), [("gemma4", "gemma-4", False), ("qwen3.5", "qwen35", True)]
)
def test_a_call_is_read_back_in_its_models_real_vocabulary(name, vocabulary, strict):
    metadata = GgufFile.open(llama_cpp_source.vocabulary(vocabulary)).metadata
    tokenizer = Tokenizer.from_metadata({**metadata, "tokenizer.chat_template": source_of(name)})
    made = [("order_again", ARGUMENTS), ("order", {})]
    tools = [tool(one, SCHEMA, strict=strict) for one, _ in made]
    script = [*tokenizer.encode(as_written(name, made), special=True), tokenizer.eos_id]

    def choose(allowed):
        assert script[0] in allowed, tokenizer.decode(script)
        return script.pop(0)

    done = Completion.of(pieces_of(tokenizer, choose, {"tools": tools}), 0, False)
    assert (calls(done), done.text) == (made, "")


@pytest.mark.parametrize("name", ["MiniMax-M3", "gemma2"])
def test_a_form_that_cannot_be_learned_is_warned_of_when_tools_are_given(name):
    with pytest.warns(RuntimeWarning, match="no form of tool call"):
        frame(tokenizer_of(name), ASK, {"tools": TOOLS})
    with warnings.catch_warnings(action="error"):
        frame(tokenizer_of(name), ASK, {})
        frame(tokenizer_of("granite3"), ASK, {"tools": TOOLS})


def system(content, role="system"):
    return {"role": role, "content": content}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


ORDER = ("order", {"title": "W1"})
#: Each word of a W and a digit must reach the model.
CHATS = {
    "two systems": [system("W1"), system("W2"), user("W3")],
    "a developer": [system("W1"), system("W2", "developer"), user("W3")],
    "a later system": [system("W1"), user("W2"), assistant("W3"), system("W4"), user("W5")],
    "a last system": [user("W1"), system("W2")],
    "two users": [user("W1"), user("W2")],
    "two assistants": [user("W1"), assistant("W2"), assistant("W3"), user("W4")],
    "a greeting": [system("W1"), assistant("W2"), user("W3")],
    "parts": [
        system(parts("W1", "W2")),
        *ASK,
        assistant(parts("W3", "W4")),
        user(parts("W5", "W6")),
    ],
    "a system and a result": [system("W2"), *ASK, assistant("", ORDER), result("W3")],
    "a user after a result": [*ASK, assistant("", ORDER), result(parts("W2", "W3")), user("W4")],
    "two calls": [
        *ASK,
        assistant("", ORDER, ("order", {"title": "W2"})),
        *(result("W4", 1), result("W3", 0)),
    ],
    "only a system": [system("W1")],
    "an empty reply": [user("W1"), assistant(""), user("W2")],
    "a call that was cut short": [*ASK, assistant("", ("order", '{"title": "W1')), result("W2")],
    "another server's ids": [
        *ASK,
        {
            "role": "assistant",
            "tool_calls": [assistant("", ORDER)["tool_calls"][0] | {"id": "t_1"}],
        },
        result("W2") | {"tool_call_id": "t_1"},
    ],
    "all of a reply": [*ASK, assistant("So.", ORDER, reasoning_content="Hm."), result("W2")],
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_sees_every_message_whatever_its_template_refuses(name):
    for title, chat in CHATS.items():
        has_calls = any(message.get("tool_calls") for message in chat)
        for tools in ([tool("order")], None) if has_calls else (None,):
            prompt = shown(name, chat, tools=tools)
            words = re.findall(r"W\d", json.dumps(chat))
            assert sorted(re.findall(r"W\d", prompt)) == sorted(words), (title, prompt)
            assert "'text'" not in prompt, (title, prompt)


def test_a_chat_that_a_template_shows_reaches_it_unchanged():
    assert shown("qwen3", CHATS["a later system"]).count("<|im_start|>system") == 2
    assert shown("qwen3.5", CHATS["two users"]).count("<|im_start|>user") == 2


def test_text_parts_are_the_templates_to_join_or_else_get_a_line_between_them():
    chat = [user(parts("12", "34"))]
    assert "\n12\n34<" in shown("qwen3", chat)
    lists = "{% for part in messages[0].content %}({{ part.text }}){% endfor %}"
    assert shown(lists, chat) == "(12)(34)"
    first_only = "{% set c = messages[0].content %}{{ c if c is string else c[0].text }}"
    assert shown(first_only, chat) == "12\n34"


@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_is_shown_tools_as_clients_really_write_them(name):
    choice = {"type": "integer", "enum": [1, 2], "default": 1}
    fields = {"a": {}, "b": choice, "c": {"oneOf": [choice], "default": None}}
    bare = {"type": "function", "function": {"name": "W1", "description": None}}
    prompt = shown(name, ASK, tools=[bare, tool("W2", {"properties": fields})])
    assert "W1" in prompt and "W2" in prompt


def test_gpt_oss_gets_its_own_reply_back_with_each_result_after_its_call():
    prompt = shown("gpt-oss", CHATS["all of a reply"], tools=[tool("order")])
    assert "analysis<|message|>Hm.\n\nSo.<|end|>" in prompt
    prompt = shown("gpt-oss", CHATS["two calls"], tools=[tool("order")])
    assert re.findall(r"W\d", prompt) == ["W1", "W3", "W2", "W4"]


@pytest.mark.parametrize(
    ("name", "effort", "variables"),
    [
        ("gpt-oss", "none", {"reasoning_effort": "low"}),
        ("gpt-oss", "minimal", {"reasoning_effort": "low"}),
        ("gpt-oss", "high", {"reasoning_effort": "high"}),
        ("gpt-oss", "xhigh", {"reasoning_effort": "high"}),
        ("qwen3.5", "none", {"enable_thinking": False}),
        ("qwen3.5", "minimal", {"enable_thinking": True}),
        ("tencent-Hy3", "none", {"reasoning_effort": "no_think"}),
        ("tencent-Hy3", "medium", {"reasoning_effort": "high"}),
        ("granite4", "high", {}),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_model_has(name, effort, variables):
    assert effort_variables(tokenizer_of(name).template_source, effort) == variables
    assert shown(name, ASK, template=variables)
