"""How each family of models marks its reasoning and its tool calls, known by its chat template."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

#: Each tool's name, and the JSON schema of its arguments.
Schemas: TypeAlias = Mapping[str, Mapping[str, Any]]
#: The name and arguments of each call, unchecked, and the text that follows them.
Parsed: TypeAlias = tuple[list[tuple[Any, Any]], str]

_GEMMA_QUOTE = '<|"|>'
_decode = json.JSONDecoder(strict=False).raw_decode


@dataclass(frozen=True)
class Thinking:
    opener: str
    closer: str
    #: What comes before an answer, the usual form first.
    answers: tuple[str, ...] = ()


@dataclass(frozen=True)
class CallFormat:
    """A grammar writes `opener` and then, inside `around`, a `call` or several with `between`."""

    opener: str
    #: With NAME, and ARGUMENTS as JSON.
    call: str
    #: Reads from an opener on. It raises `ValueError` for as long as the text is incomplete.
    parse: Callable[[str, Schemas], Parsed]
    #: None if a reply holds only one call.
    between: str | None = None
    around: tuple[str, str] = ("", "")
    #: Other ways in which a model may start a call.
    other_openers: tuple[str, ...] = ()
    #: Tokens around a call that belong to neither it nor the answer.
    framing: tuple[str, ...] = ()
    #: The role of a tool's result, in a template that doesn't write calls itself.
    result_role: str = "user"

    def written(self, name: str, arguments: object) -> str:
        before, after = self.call.split("ARGUMENTS")
        text = before.replace("NAME", name) + json.dumps(arguments, ensure_ascii=False) + after
        return self.opener + text.join(self.around)


def _json_calls(text: str, schemas: Schemas) -> Parsed:
    """`{"name": ..., "arguments": ...}`, or a list of those."""
    start = _found(r"(<[^>]*>|\[[A-Z_]+\])?\s*", text).end()
    if text[start : start + 1] not in ("", "[", "{"):
        return [], ""
    value, end = _decode(text, start)
    calls = [c if isinstance(c, dict) else {} for c in (value if type(value) is list else [value])]
    return [(c.get("name"), c.get("arguments", c.get("parameters"))) for c in calls], text[end:]


def _tagged_calls(text: str, schemas: Schemas) -> Parsed:
    """JSON, or Qwen's `<function=NAME>` with a `<parameter=KEY>` for each argument."""
    if not re.match(r"<tool_call>\s*<", text):
        return _json_calls(text, schemas)
    call = _found(r"^<tool_call>\s*<function=([^>]*)>(.*?</parameter>|)\s*</function>", text)
    fields = schemas.get(call[1], {}).get("properties", {})
    pairs = re.findall(r"<parameter=([^>]*)>\n?(.*?)\n?</parameter>", call[2], re.DOTALL)
    arguments = {key: _typed(value, fields.get(key)) for key, value in pairs}
    return [(call[1], arguments)], text[call.end() :]


def _typed(text: str, schema: object) -> object:
    """Qwen writes a string bare and other values as Python does, so the schema must decide."""
    kinds = _types(schema)
    with suppress(ValueError):
        value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        if "string" not in kinds or (value is None and "null" in kinds):
            return value
    return text


def _types(schema: object) -> list[object]:
    match schema:
        case {"type": kinds}:
            return kinds if isinstance(kinds, list) else [kinds]
        case {"anyOf": list(choices)} | {"oneOf": list(choices)}:
            return [kind for choice in choices for kind in _types(choice)]
        case {"enum": [str(), *_]}:
            return ["string"]
    return []


def _named_calls(heading: str) -> Callable[[str, Schemas], Parsed]:
    """A heading that holds the name, and then the arguments as JSON."""

    def parse(text: str, schemas: Schemas) -> Parsed:
        found = _found(heading + r"[^{]{0,80}", text)
        arguments, end = _decode(text, found.end())
        return [(found[1], arguments)], text[end:]

    return parse


def _gemma_calls(text: str, schemas: Schemas) -> Parsed:
    """JSON with bare keys, and a token of its own for quotes."""
    name = _found(r"^<\|tool_call>call:([\w.-]+)", text)
    with suppress(ValueError):
        arguments, end = _decode(text, name.end())
        return [(name[1], arguments)], text[end:]
    closer = _found(r"\}<tool_call\|>", text)
    parts = text[name.end() : closer.start() + 1].split(_GEMMA_QUOTE)
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = (re.sub(r"([{,]\s*)([^,:{}\[\]]+):", r'\1"\2":', part) for part in parts[::2])
    return [(name[1], json.loads("".join(parts)))], text[closer.end() :]


def _found(pattern: str, text: str) -> re.Match[str]:
    if found := re.search(pattern, text, re.DOTALL):
        return found
    raise ValueError("the call is incomplete")


_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'
_TAGGED = CallFormat(
    "<tool_call>",
    f"\n{_JSON_CALL}\n</tool_call>",
    _tagged_calls,
    between="\n<tool_call>",
    framing=("</tool_call>",),
)
_LISTED = CallFormat("[TOOL_CALLS]", _JSON_CALL, _json_calls, between=", ", around=("[", "]"))
#: For a template that shows no format. Such models often leave out the tags.
GENERIC = replace(_TAGGED, other_openers=('{"name":',))

#: By a piece of the template's source. The first that is found counts.
_CALL_FORMATS = {
    "<|channel|>commentary": CallFormat(  # gpt-oss
        "<|channel|>commentary to=functions.",
        "NAME <|constrain|>json<|message|>ARGUMENTS",
        _named_calls(r"to=functions\.([\w.-]+)"),
        other_openers=("to=functions.", "<|channel|>analysis to=functions."),
    ),
    "<|tool_call>": CallFormat(  # Gemma 4
        "<|tool_call>",
        "call:NAMEARGUMENTS<tool_call|>",
        _gemma_calls,
        between="<|tool_call>",
        framing=("<tool_call|>", _GEMMA_QUOTE),
    ),
    "[ARGS]": CallFormat(  # Ministral 3
        "[TOOL_CALLS]",
        "NAME[ARGS]ARGUMENTS",
        _named_calls(r"\[TOOL_CALLS\]\s*([\w.-]+)"),
        between="[TOOL_CALLS]",
        framing=("[CALL_ID]",),
    ),
    "[TOOL_CALLS]": _LISTED,  # Mistral, Mixtral
    "<|tool_call|>": replace(_LISTED, opener="<|tool_call|>"),  # Granite 3
    "<tool_call>": _TAGGED,  # Qwen, Granite 4, SmolLM3
    "ipython": CallFormat(  # Llama 3
        '{"name":',
        ' "NAME", "parameters": ARGUMENTS}',
        _json_calls,
        other_openers=('{"type": "function"',),
    ),
    "<|observation|>": CallFormat(  # GLM-4
        "",
        "NAME\nARGUMENTS",
        _named_calls(r"([\w.-]+)"),
        other_openers=("NAME\n{",),
        result_role="observation",
    ),
}

#: What most models use, also those whose template doesn't say so.
THINK_TAGS = Thinking("<think>", "</think>")
_THINKING = {
    "<|channel|>analysis": Thinking(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        (
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
            "<|end|><|start|>assistant",
        ),
    ),
    "<|channel>": Thinking("<|channel>thought", "<channel|>"),
    "[THINK]": Thinking("[THINK]", "[/THINK]"),
    "think>": THINK_TAGS,
}


def call_format(template: str) -> CallFormat:
    known = (form for sign, form in _CALL_FORMATS.items() if sign in template)
    return next(known, GENERIC) if reads(template, "tools") else GENERIC


def thinking(template: str) -> Thinking | None:
    return next((marks for sign, marks in _THINKING.items() if sign in template), None)


def reads(template: str, variable: str) -> bool:
    """Whether a Jinja tag names `variable`, other than as a key or an attribute."""
    tags = re.findall(r"\{[{%].*?[%}]\}", template, re.DOTALL)
    return any(re.search(rf"""(?<![\w.'"]){variable}\b""", tag) for tag in tags)
