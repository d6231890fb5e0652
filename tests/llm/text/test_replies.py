"""Reasoning and tool calls in each family's form, from tokens and with no model."""

import json
import random
import re

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.llm.schemas import random_schema
from tests.llm.text.scripted import (
    ASK,
    Forbidden,
    allowed_by,
    calls,
    dictated,
    pieces_of,
    reader_of,
    said,
    tokenizer_of,
    tool,
)
from tests.llm.text.test_chat import TURNS
from trueno.core.errors import TruenoError
from trueno.llm.engine.requests import Pick
from trueno.llm.text.prompts import frame
from trueno.llm.text.reasoning import HARMONY, THINK_TAGS
from trueno.llm.text.replies import ReplyParser
from trueno.llm.text.results import Completion, ToolCall

pytestmark = pytest.mark.filterwarnings("ignore:the chat template shows no form")

ARGUMENTS = {"city": 'Zürich }") </b>', "zip": "8001", "days": 2, "metric": True}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
CALL = f'{{"name": "weather", "arguments": {JSON}}}'
QUOTE = '<|"|>'
GLM4 = "{# <|observation|> #}{{ tools | tojson }}" + TURNS


def tagged(**arguments):
    fields = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function=weather>\n{fields}</function>\n</tool_call>"


#: A call as such a model writes it, which is not always as its template does.
WRITTEN = {
    "qwen3": f"<tool_call>\n{CALL}\n</tool_call>",
    "qwen3.5": tagged(**ARGUMENTS),
    "granite4": f"<tool_call>{CALL}</tool_call>",
    "granite3": f"<|tool_call|>[{CALL}]",
    "llama3": "<|python_tag|>" + CALL.replace("arguments", "parameters"),
    "mistral": f'[TOOL_CALLS][{CALL[:-1]}, "id": "abcdefghi"}}]',
    "ministral3": f"[TOOL_CALLS]weather[ARGS]{JSON}",
    "gpt-oss": f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}",
    "gemma4": f"<|tool_call>call:weather{{city:{QUOTE}{ARGUMENTS['city']}{QUOTE},days:2,"
    f"metric:true,zip:{QUOTE}8001{QUOTE}}}<tool_call|>",
    "python": f"<|tool_call_start|>[weather({', '.join(f'{k}={v!r}' for k, v in ARGUMENTS.items())}"
    ")]<|tool_call_end|>",
    GLM4: f"weather\n{JSON}",
    TURNS: CALL,
}
THOUGHTS = {
    "qwen3": "<think>\nHm, so.\n</think>\n\n",
    "qwen3.5": "Hm, so.\n</think>\n\n",
    "ministral3": "[THINK]Hm, so.[/THINK]",
    "gemma4": "<|channel>thought\nHm, so.<channel|>",
    "gpt-oss": "<|channel|>analysis<|message|>Hm, so.<|end|><|start|>assistant",
}
ANSWER_MARKERS = {"gpt-oss": "<|channel|>final<|message|>"}
THINK = {"template": {"enable_thinking": True}}
NO_THOUGHT = {"template": {"enable_thinking": False}}


def families(names):
    return pytest.mark.parametrize("family", names, ids=lambda name: name[:12])


@families(WRITTEN)
def test_a_call_is_parsed_and_kept_out_of_the_text(family):
    preamble = "" if family == "gpt-oss" else "Let me see.\n\n"
    text = THOUGHTS.get(family, "") + preamble + WRITTEN[family]
    done = said(family, text, tools=[tool()], **THINK)
    assert calls(done) == [("weather", ARGUMENTS)]
    assert (done.text, done.finish_reason) == (preamble.strip(), "tool_calls")
    assert done.reasoning == ("Hm, so." if family in THOUGHTS else "")


@families(WRITTEN)
def test_arguments_stream_as_they_come(family):
    pieces = dictated(family, WRITTEN[family], tools=[tool()], **NO_THOUGHT)
    deltas = [delta for piece in pieces for delta in piece.tool_call_deltas]
    (call,) = [call for piece in pieces for call in piece.tool_calls]
    assert {(delta.id, delta.name) for delta in deltas} == {(call.id, "weather")}
    assert json.loads("".join(delta.arguments for delta in deltas)) == ARGUMENTS
    assert max(len(delta.arguments) for delta in deltas) < 16


@families(["qwen3", "qwen3.5", "granite4", "ministral3", "gemma4"])
def test_several_calls_are_all_given_unless_one_is_asked_for(family):
    twice = ("\n" if "qwen" in family else "").join([WRITTEN[family]] * 2)
    both = said(family, twice, tools=[tool()], **NO_THOUGHT)
    assert (len({call.id for call in both.tool_calls}), both.text) == (2, "")
    one = said(family, twice, tools=[tool()], parallel_tool_calls=False, **NO_THOUGHT)
    assert (calls(one), one.finish_reason) == ([("weather", ARGUMENTS)], "tool_calls")


@pytest.mark.parametrize(
    "text", [" Use <tool> tags, or <think> ones.\n", 'Here: {"name": "Bob", "age": 3}', "<tool_"]
)
def test_what_opens_no_call_stays_text(text):
    done = said(TURNS, text, tools=[tool()])
    assert (done.text, done.tool_calls, done.finish_reason) == (text, [], "stop")


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "other", "arguments": {}}\n</tool_call>',
        '<tool_call>\n{"name": "weather", "arguments": [1]}\n</tool_call>',
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Z}}\n</tool_call>',
        '<tool_call>\n{"name": "weather", "arguments": {"city": Z}}\n</tool_call>',
        "<tool_call> is a tag",
    ],
)
def test_a_call_that_is_opened_cannot_go_wrong(text):
    with pytest.raises(Forbidden):
        said("granite4", text, tools=[tool()])


@families([*WRITTEN, "deepseek"])
def test_whatever_a_model_picks_after_an_opener_is_a_call(family):
    tokenizer, rng, finished = tokenizer_of(family), random.Random(0), 0
    schema = {"properties": {"days": {"type": "integer"}, "a b": {"type": "array"}, "any": {}}}
    options = {"tools": [tool("weather", schema), tool("weather.now")], **NO_THOUGHT}
    opener = min(frame(tokenizer, ASK, options).tools.openers(False), key=len)
    # Short tokens and closers are favoured, or strings would not end.
    closers = [*tokenizer.encode("\"'}])", special=True), *tokenizer.control_ids]
    for _ in range(12):
        script = tokenizer.encode(opener, special=True)

        def choose(allowed, script=script):
            if not script and len(allowed) > 300 and rng.random() < 0.3:
                script += tokenizer.encode("</parameter>")
            if script and (token := script.pop(0)) in allowed:
                return token
            favoured = [token for token in closers if token in allowed]
            return rng.choice(favoured if favoured and rng.random() < 0.3 else allowed)

        pieces = pieces_of(tokenizer, choose, options, limit=300)
        done = Completion.of(pieces, 0, False)
        assert not done.text and (done.finish_reason == "tool_calls" or len(pieces) == 300)
        finished += done.finish_reason == "tool_calls"
    assert finished >= 3


def test_a_call_that_is_cut_short_is_no_answer():
    for options in ({"limit": 60}, {"stop": "8001"}):
        done = said("qwen3", "So.\n" + WRITTEN["qwen3"], tools=[tool()], **options)
        assert (done.text, done.tool_calls, done.finish_reason) == ("So.", [], "length")


STRINGS = {
    "ref": {"$ref": "#/$defs/Year"},
    "const": {"const": "2024"},
    "enum": {"enum": ["2023", "2024"]},
    "optional": {"anyOf": [{"$ref": "#/$defs/Year"}, {"type": "null"}]},
    "wrapped": {"allOf": [{"$ref": "#/$defs/Year"}]},
    "types": {"type": ["string", "null"]},
}


@pytest.mark.parametrize("strict", [False, True])
def test_a_bare_value_has_the_type_that_its_schema_gives_however_indirectly(strict):
    others = {"number": {"$ref": "#/$defs/Count"}, "loop": {"$ref": "#/$defs/Loop"}}
    definitions = {"Year": {"type": "string"}, "Count": {"type": "integer"}}
    definitions["Loop"] = {"anyOf": [{"type": "integer"}, {"items": {"$ref": "#/$defs/Loop"}}]}
    tools = [tool("weather", {"properties": STRINGS | others, "$defs": definitions}, strict=strict)]

    def read(**arguments):
        return calls(said("qwen3.5", tagged(**arguments), tools=tools, **NO_THOUGHT))[0][1]

    expected = dict.fromkeys(STRINGS, "2024") | dict.fromkeys(others, 2024)
    assert read(**dict.fromkeys(expected, 2024)) == expected
    nulls = {"ref": "None", "optional": None, "types": "nullable"}
    assert read(**nulls) == nulls


def test_a_call_may_come_before_the_reasoning_ends_but_talk_of_tags_is_none():
    for choice in ("auto", "required"):
        text = "Use <tool_call> now.\n" + WRITTEN["qwen3.5"]
        done = said("qwen3.5", text, tools=[tool()], tool_choice=choice)
        assert (calls(done), done.reasoning) == ([("weather", ARGUMENTS)], "Use <tool_call> now.")


def harmony(*messages):
    written = (f"<|channel|>{header}<|message|>{text}" for header, text in messages)
    return "<|end|><|start|>assistant".join(written)


@pytest.mark.parametrize("options", [{}, {"tools": [tool()]}], ids=["no options", "tools"])
def test_no_channels_name_reaches_the_text(options):
    done = said("gpt-oss", harmony(("analysis", "Think."), ("final", "Hello")), **options)
    assert (done.reasoning, done.text) == ("Think.", "Hello")
    messages = ("commentary", "Wait."), ("analysis", "Think."), ("final <|constrain|>JSON", "{}")
    done = said("gpt-oss", harmony(*messages), **options)
    assert (done.reasoning, done.text) == ("Think.", "Wait.\n\n{}")
    done = said("gemma4", "Wait.<|channel>thought\nThink.<channel|>Hello", **options)
    assert (done.reasoning, done.text) == ("Think.", "Wait.\n\nHello")


FRAGMENTS = [
    "<think>",
    "</think>",
    "<|channel|>analysis<|message|>",
    "<|end|>",
    "X",
    " ",
    "\n",
    "<",
]


@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join),
    st.integers(1, 9),
    st.sampled_from([THINK_TAGS, HARMONY]),
)
def test_however_a_reply_is_cut_up_it_is_sorted_alike_and_no_word_is_lost(text, step, marks):
    def parsed(pieces):
        parser = ReplyParser(marks, False, None, lambda text: True)
        parts = [*map(parser.push, pieces), parser.push("", is_last=True)]
        return "".join(p.text for p in parts), "".join(p.reasoning for p in parts)

    answer, reasoning = parsed([text])
    assert (answer, reasoning) == parsed(re.findall(f"(?s).{{1,{step}}}", text))
    assert (answer + reasoning).count("X") == text.count("X")


@families(["qwen3", "qwen3.5", "ministral3"])
def test_reasoning_is_kept_apart_and_leaves_the_text_only_when_asked(family):
    text = THOUGHTS[family] + "Yes."
    split, whole = said(family, text, split_reasoning=True), said(family, text)
    assert (split.reasoning, split.text, whole.reasoning) == ("Hm, so.", "Yes.", "Hm, so.")
    assert whole.text == tokenizer_of(family).decode(whole.tokens, special=False)


@families(THOUGHTS)
def test_a_schema_holds_the_answer_and_not_the_reasoning(family):
    text = THOUGHTS[family] + ANSWER_MARKERS.get(family, "") + "true"
    options = {"json_schema": {"type": "boolean"}, **THINK}
    done = said(family, text, split_reasoning=True, **options)
    assert (done.reasoning, done.text, done.finish_reason) == ("Hm, so.", "true", "stop")
    if family != "qwen3.5":  # Its template opens the reasoning.
        with pytest.raises(Forbidden):
            said(family, text, **options)


@families(THOUGHTS)
@pytest.mark.parametrize("most", [0, 5])
@pytest.mark.parametrize("held", [{}, {"regex": "x+"}], ids=["free", "held"])
def test_at_the_limit_on_reasoning_the_answer_starts(family, most, held):
    tokenizer = tokenizer_of(family)
    script = tokenizer.encode(THOUGHTS[family].partition("Hm")[0].rstrip(), special=True)
    (x,) = tokenizer.encode("x")

    def choose(allowed):
        return script.pop(0) if script else x if x in allowed else allowed[0]

    options = {"max_reasoning_tokens": most, "split_reasoning": True, **THINK, **held}
    done = Completion.of(pieces_of(tokenizer, choose, options, limit=50), 0, False)
    assert done.reasoning == "x" * most and re.fullmatch("x{10,}", done.text)


@families([*WRITTEN, "deepseek"])
def test_a_required_call_fits_its_schema_whatever_the_model_picks(family):
    tokenizer, rng, finished = tokenizer_of(family), random.Random(0), 0
    for _ in range(8):
        schemas = {
            name: {
                "properties": {"y": random_schema(rng, 2), "x": random_schema(rng, 1)},
                "required": ["x"],
                "additionalProperties": False,
            }
            for name in ("f", "f.g")
        }
        choice = rng.choice(["required", "f.g", {"type": "function", "function": {"name": "f.g"}}])
        options = {"tools": [tool(*item) for item in schemas.items()], "tool_choice": choice}
        done = Completion.of(pieces_of(tokenizer, rng.choice, options | NO_THOUGHT, 300), 0, False)
        if done.finish_reason != "length":
            finished += 1
            assert done.finish_reason == "tool_calls" and not done.text
            assert choice == "required" or [call.name for call in done.tool_calls] == ["f.g"]
            for call in done.tool_calls:
                jsonschema.validate(call.arguments, schemas[call.name])
    assert finished >= 3


@families(["qwen3", "qwen3.5", "ministral3", "python", GLM4])
def test_a_strict_tool_may_be_left_uncalled_but_not_called_wrongly(family):
    options, call = {"tools": [tool(strict=True)], **NO_THOUGHT}, WRITTEN[family]
    assert said(family, "No need.", **options).text == "No need."
    assert calls(said(family, "So:\n" + call, **options)) == [("weather", ARGUMENTS)]
    wrong = call.replace("2", '"2"')
    with pytest.raises(Forbidden):
        said(family, wrong, **options)
    loose = said(family, wrong, **options | {"tools": [tool()]})
    assert calls(loose) == [("weather", ARGUMENTS | {"days": "2"})]


def many(count, schema):
    return {f"key{number}": schema for number in range(count)}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": many(257, {})}, "over 256 arguments"),
        ({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, "several objects"),
        ({"properties": {"a": {"anyOf": [{}] * 99, "oneOf": [{}] * 99}}}, "2,000 choices"),
        (
            {"properties": {f"k{n}": {"$ref": "#", "title": str(n)} for n in range(200)}}
            | {"title": "a" * 30_000},
            "too many references",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_schema_that_tagged_arguments_cannot_be_held_to_is_refused(schema, cause):
    with pytest.raises(TruenoError, match=cause):
        reader_of(tokenizer_of("qwen3.5"), {"tools": [tool("f", schema, strict=True)]})


def test_only_allowed_tools_can_be_called_though_all_are_shown():
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool("other")]}}
    options = {"tools": [tool(), tool("other")], "tool_choice": choice}
    tokenizer = tokenizer_of("qwen3")
    assert '"weather"' in tokenizer.decode(frame(tokenizer, ASK, options).ids)
    assert said("qwen3", WRITTEN["qwen3"].replace("weather", "other"), **options).tool_calls
    with pytest.raises(Forbidden):
        said("qwen3", WRITTEN["qwen3"], **options)


def test_required_calls_end_where_they_start_to_repeat():
    call = WRITTEN["qwen3"]
    text = "\n".join([call, call.replace("8001", "8002"), call, call])
    pieces = dictated("qwen3", text, tools=[tool()], tool_choice="required")
    done = Completion.of(pieces, 0, False)
    assert [call.arguments["zip"] for call in done.tool_calls] == ["8001", "8002"]
    assert (done.text, done.finish_reason) == ("", "tool_calls")
    assert len({delta.id for piece in pieces for delta in piece.tool_call_deltas}) == 2


def test_with_a_schema_too_the_reply_is_a_call_or_an_answer():
    options = {"tools": [tool()], "json_schema": {"type": "string"}}
    assert said("qwen3", '"a <tool_call>"', **options).text == '"a <tool_call>"'
    assert calls(said("qwen3", WRITTEN["qwen3"], **options)) == [("weather", ARGUMENTS)]


@families(["qwen3.5", "gpt-oss"])
def test_the_masks_after_guesses_are_those_that_the_tokens_would_get(family):
    tokenizer, options = tokenizer_of(family), {"tools": [tool()], "max_reasoning_tokens": 99}
    script = tokenizer.encode(THOUGHTS[family] + WRITTEN[family], special=True)
    reader, seen = reader_of(tokenizer, options), [set() for _ in range(len(script) + 1)]
    for at, token in enumerate(script):
        for ahead, mask in enumerate(reader.masks(script[at : at + 4])):
            seen[at + ahead].add((ahead > 0, allowed_by(mask, tokenizer.vocab_size).tobytes()))
        if reader.push(Pick(token, None, {}), False).finish_reason:
            break
    assert all(len({allowed for _, allowed in masks}) <= 1 for masks in seen)
    assert sum(len(masks) == 2 for masks in seen) > len(script) * 0.7


def test_a_template_with_no_place_for_tools_gets_them_as_text():
    tokenizer = tokenizer_of(TURNS)
    called = {"role": "assistant", "tool_calls": [ToolCall("1", "weather", ARGUMENTS)]}
    chat = [*ASK, called, *({"role": "tool", "content": text} for text in ("Rain", "Wind"))]
    prompt = tokenizer.decode(frame(tokenizer, chat, {"tools": [tool()]}).ids)
    assert json.dumps(tool()) in prompt and f"assistant\n{WRITTEN['qwen3']}<|im_end|>" in prompt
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
        ({"max_reasoning_tokens": -2}, "0 or more"),
        ({"suffix": "end"}, "needs a text"),
    ],
)
def test_a_bad_option_is_named(options, cause):
    with pytest.raises(TruenoError, match=cause):
        said("qwen3", "", **options)
