"""Reasoning and tool calls in each family's form, from tokens and with no model."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest
from gguf import TokenType
from hypothesis import given
from hypothesis import strategies as st

from tests.llm.schemas import random_schema
from tests.llm.text.test_chat import TURNS
from tests.llm.vocabularies import byte_pairs
from trueno.core.errors import TruenoError
from trueno.llm.engine.requests import Pick
from trueno.llm.text.dialects import THINK_TAGS
from trueno.llm.text.grammars import Grammars
from trueno.llm.text.prompts import frame, reader_for
from trueno.llm.text.replies import ReplyParser
from trueno.llm.text.results import Completion, ToolCall
from trueno.llm.text.tokenizer import Tokenizer
from trueno.llm.text.tools import Tools

ARGUMENTS = {"city": "Zürich }</tool_call>", "zip": "8001", "days": 2, "metric": True}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
CALL = f'{{"name": "weather", "arguments": {JSON}}}'
QUOTE = '<|"|>'
# What gives a template away, its control tokens, and a call as such a model writes it.
FAMILIES = {
    "qwen3": ("<tool_call></think>", "", f"<tool_call>\n{CALL}\n</tool_call>"),
    "qwen3.5": (
        "<tool_call><function=</think>",
        "",
        "<tool_call>\n<function=weather>\n"
        + "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in ARGUMENTS.items())
        + "</function>\n</tool_call>",
    ),
    "granite4": ("<tool_call>", "<tool_call> </tool_call>", f"<tool_call>{CALL}</tool_call>"),
    "granite3": ("<|tool_call|>", "<|tool_call|>", f"<|tool_call|>[{CALL}]"),
    "llama3": (
        "ipython",
        "<|python_tag|>",
        "<|python_tag|>" + CALL.replace("arguments", "parameters"),
    ),
    "mistral": ("[TOOL_CALLS]", "[TOOL_CALLS]", f"[TOOL_CALLS] [{CALL}]"),
    "ministral3": (
        "[TOOL_CALLS][ARGS][THINK]",
        "[TOOL_CALLS] [ARGS] [THINK] [/THINK]",
        f"[TOOL_CALLS]weather[ARGS]{JSON}",
    ),
    "gpt-oss": (
        "<|channel|>commentary<|channel|>analysis",
        "<|channel|> <|message|> <|start|> <|end|> <|constrain|> <|call|> <|return|>",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}",
    ),
    "gemma4": (
        "<|tool_call><|channel>",
        f"<|tool_call> <tool_call|> {QUOTE} <|channel> <channel|>",
        f"<|tool_call>call:weather{{city:{QUOTE}{ARGUMENTS['city']}{QUOTE},days:2,metric:true,"
        f"zip:{QUOTE}8001{QUOTE}}}<tool_call|>",
    ),
    "glm4": ("<|observation|>", "", f"weather\n{JSON}"),
    "unknown": ("", "", CALL),
}
THOUGHTS = {
    "qwen3": "<think>\nHm, so.\n</think>\n\n",
    "ministral3": "[THINK]Hm, so.[/THINK]",
    "gemma4": "<|channel>thought\nHm, so.<channel|>",
    "gpt-oss": "<|channel|>analysis<|message|>Hm, so.<|end|><|start|>assistant",
}
ANSWER_MARKERS = {"gpt-oss": "<|channel|>final<|message|>"}
ASK = [{"role": "user", "content": "Weather?"}]


def tool(name="weather", parameters=None, **more):
    types = {"city": "string", "zip": "string", "days": "integer", "metric": "boolean"}
    schema = parameters or {"properties": {key: {"type": kind} for key, kind in types.items()}}
    return {"type": "function", "function": {"name": name, "parameters": schema, **more}}


def tokenizer_of(family, ending=""):
    signs, controls, _ = FAMILIES[family]
    metadata, added = dict(byte_pairs()), controls.split()
    metadata["tokenizer.ggml.tokens"] = metadata["tokenizer.ggml.tokens"] + added
    kinds = [int(TokenType.CONTROL)] * len(added)
    metadata["tokenizer.ggml.token_type"] = metadata["tokenizer.ggml.token_type"] + kinds
    template = f"{{# {signs} tool_calls #}}{{{{ tools | tojson }}}}{TURNS}{ending}"
    return Tokenizer.from_metadata(metadata | {"tokenizer.chat_template": template})


def reply(tokenizer, choose, options, limit=400):
    """`choose` picks each token, given the ids that the mask allows."""
    reader = reader_for(tokenizer, Grammars(tokenizer), frame(tokenizer, ASK, options), options)
    pieces = []
    while not (pieces and pieces[-1].finish_reason):
        allowed = np.arange(tokenizer.vocab_size)
        if reader.constrained:
            bits = np.unpackbits(reader.mask().view(np.uint8), bitorder="little")
            allowed = np.flatnonzero(bits[: tokenizer.vocab_size])
        pieces.append(reader.push(Pick(int(choose(allowed)), None, {}), len(pieces) == limit))
    return Completion.of(pieces, 0, False)


def said(family, text, ending="", **options):
    tokenizer = tokenizer_of(family, ending)
    script = iter([*tokenizer.encode(text, special=True), tokenizer.eos_id])
    return reply(tokenizer, lambda allowed: next(script), options)


def calls(done):
    return [(call.name, call.arguments) for call in done.tool_calls]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_is_parsed_and_kept_out_of_the_text(family):
    preamble = "" if family == "gpt-oss" else "Let me see.\n\n"
    done = said(family, THOUGHTS.get(family, "") + preamble + FAMILIES[family][2], tools=[tool()])
    assert calls(done) == [("weather", ARGUMENTS)]
    assert (done.text, done.finish_reason) == (preamble.strip(), "tool_calls")
    assert done.reasoning == ("Hm, so." if family in THOUGHTS else "")


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "granite4", "ministral3", "gemma4"])
def test_several_calls_are_all_given_unless_one_is_asked_for(family):
    twice = "\n".join([FAMILIES[family][2]] * 2)
    both = said(family, twice, tools=[tool()])
    assert (len({call.id for call in both.tool_calls}), both.text) == (2, "")
    one = said(family, twice, tools=[tool()], parallel_tool_calls=False)
    assert (calls(one), one.finish_reason) == ([("weather", ARGUMENTS)], "tool_calls")


@pytest.mark.parametrize(
    "text",
    [
        " Use <tool_call> tags, or <think> ones.\n",
        'Here: {"name": "Bob", "age": 3}',
        '<tool_call>\n{"name": "other", "arguments": {}}\n</tool_call>',
        '<tool_call>\n{"name": "weather", "arguments": [1]}\n</tool_call>',
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Z',
        "<tool_",
        f"<tool_call> is followed by {json.dumps({'arguments': {}, 'name': 'weather'})}",
    ],
)
def test_what_is_no_call_stays_text(text):
    done = said("unknown", text, tools=[tool()])
    assert (done.text, done.tool_calls, done.finish_reason) == (text, [], "stop")


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", CALL, "X", " ", "\n", "{", "<"]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join), st.integers(1, 9))
def test_however_a_reply_is_cut_up_it_is_sorted_alike_and_no_word_is_lost(text, step):
    def parsed(pieces):
        parser = ReplyParser(THINK_TAGS, False, Tools.of("", [tool()], "auto", True))
        parts = [*map(parser.push, pieces), parser.push("", is_last=True)]
        return (
            "".join(p.text for p in parts),
            "".join(p.reasoning for p in parts),
            len(parser.calls),
        )

    answer, reasoning, count = parsed([text])
    assert (answer, reasoning, count) == parsed(re.findall(f"(?s).{{1,{step}}}", text))
    assert (answer + reasoning).count("X") == text.count("X")
    assert (answer + reasoning).count(CALL) + count == text.count(CALL)


@pytest.mark.parametrize("family", THOUGHTS)
def test_reasoning_is_kept_apart_and_leaves_the_text_only_when_asked(family):
    text = THOUGHTS[family] + ANSWER_MARKERS.get(family, "") + "Yes."
    split, whole = said(family, text, split_reasoning=True), said(family, text)
    assert (split.reasoning, split.text, whole.reasoning) == ("Hm, so.", "Yes.", "Hm, so.")
    assert whole.text == tokenizer_of(family).decode(whole.tokens, special=False)


def test_a_template_may_open_the_reasoning_itself():
    done = said("qwen3", "Hm.\n</think>\n\nYes.", "<think>\n", split_reasoning=True)
    assert (done.reasoning, done.text) == ("Hm.", "Yes.")


@pytest.mark.parametrize("family", THOUGHTS)
def test_a_schema_holds_the_answer_and_not_the_reasoning(family):
    text = THOUGHTS[family] + ANSWER_MARKERS.get(family, "") + "true"
    done = said(family, text, json_schema={"type": "boolean"}, split_reasoning=True)
    assert (done.reasoning, done.text, done.finish_reason) == ("Hm, so.", "true", "stop")
    with pytest.raises(TruenoError, match="grammar"):
        said(family, text, json_schema={"type": "boolean"})


@pytest.mark.parametrize("family", FAMILIES)
def test_a_required_call_fits_its_schema_whatever_the_model_picks(family):
    tokenizer, rng, finished = tokenizer_of(family), random.Random(0), 0
    for _ in range(8):
        schemas = {
            name: {
                "properties": {"x": random_schema(rng, 1)},
                "required": ["x"],
                "additionalProperties": False,
            }
            for name in ("f", "f.g")
        }
        choice = rng.choice(["required", "f.g", {"type": "function", "function": {"name": "f.g"}}])
        options = {"tools": [tool(*item) for item in schemas.items()], "tool_choice": choice}
        done = reply(tokenizer, rng.choice, options)
        if done.finish_reason != "length":
            finished += 1
            assert done.finish_reason == "tool_calls" and not done.text
            assert choice == "required" or [call.name for call in done.tool_calls] == ["f.g"]
            for call in done.tool_calls:
                jsonschema.validate(call.arguments, schemas[call.name])
    assert finished >= 3


@pytest.mark.parametrize("family", ["qwen3", "ministral3"])
def test_a_strict_tool_may_be_left_uncalled_but_not_called_wrongly(family):
    options, call = {"tools": [tool(strict=True)]}, FAMILIES[family][2]
    assert said(family, "No need.", **options).text == "No need."
    assert calls(said(family, "So:\n" + call, **options)) == [("weather", ARGUMENTS)]
    with pytest.raises(TruenoError, match="grammar"):
        said(family, call.replace('"days": 2', '"days": "2"'), **options)


def test_required_calls_end_where_they_start_to_repeat():
    call = FAMILIES["qwen3"][2]
    text = "\n".join([call, call.replace("8001", "8002"), call, call])
    done = said("qwen3", text, tools=[tool()], tool_choice="required")
    assert [call.arguments["zip"] for call in done.tool_calls] == ["8001", "8002"]
    assert (done.text, done.finish_reason) == ("", "tool_calls")
    assert said("qwen3", call[:-3], tools=[tool()]).text == ""


def test_with_a_schema_too_the_reply_is_a_call_or_an_answer():
    options = {"tools": [tool()], "json_schema": {"type": "boolean"}}
    assert said("qwen3", "false", **options).text == "false"
    assert calls(said("qwen3", FAMILIES["qwen3"][2], **options)) == [("weather", ARGUMENTS)]


def test_a_template_with_no_place_for_tools_gets_them_as_text():
    tokenizer = Tokenizer.from_metadata(byte_pairs() | {"tokenizer.chat_template": TURNS})
    called = {"role": "assistant", "tool_calls": [ToolCall("1", "weather", ARGUMENTS)]}
    chat = [*ASK, called, *({"role": "tool", "content": text} for text in ("Rain", "Wind"))]
    prompt = tokenizer.decode(frame(tokenizer, chat, {"tools": [tool()]}).ids)
    assert json.dumps(tool()) in prompt and f"assistant\n{FAMILIES['qwen3'][2]}<|im_end|>" in prompt
    assert "user\n<tool_response>\nRain\n</tool_response>\n<tool_response>\nWind" in prompt
    unoffered = frame(tokenizer, chat, {"tools": [tool()], "tool_choice": "none"})
    assert json.dumps(tool()) not in tokenizer.decode(unoffered.ids)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": tool()}, "must be a list"),
        ({"tools": [{"name": "f"}]}, "tool 0 must be"),
        ({"tools": [tool('a"b')]}, "name of tool 0"),
        ({"tools": [tool(), tool()]}, "same name"),
        ({"tools": [tool(parameters={"type": "string"})]}, "schema of an object"),
        ({"tools": [tool()], "tool_choice": "other"}, "tool_choice must be"),
        ({"tool_choice": "required"}, "with tools"),
        ({"template": {"messages": []}}, "not a template variable"),
        ({"template": "thinking"}, "dict of variables"),
        ({"split_reasoning": "no"}, "True or False"),
    ],
)
def test_a_bad_option_is_named(options, cause):
    with pytest.raises(TruenoError, match=cause):
        said("qwen3", "", **options)
